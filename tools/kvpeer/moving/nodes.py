"""The nodes that a command is to list, fill or evict."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvpeer.client.members import list_members
from kvpeer.client.peers import Deadline, ask_all
from kvpeer.flags import GivenSettings
from p2p import PeerError, PeerInfo, Reason


@dataclass
class Nodes:
    able: list[PeerInfo] = field(default_factory=list)  # One for each, however it was named.
    errors: list[PeerError] = field(default_factory=list)

    def require_one(self) -> None:
        if not self.able:
            raise summary(self.errors)


def meet_all(fleet: str, settings: GivenSettings, deadline: Deadline) -> Nodes:
    """Raises `PeerError` if the fleet has no members."""
    nodes = Nodes()
    for name, answer in ask_all(list_members(fleet), settings, deadline).items():
        if isinstance(answer, PeerError):
            nodes.errors.append(answer)
        elif answer.status is None:
            why = f"{name} runs vLLM's own tier, which cannot list, take or evict blocks"
            nodes.errors.append(PeerError(Reason.INCOMPATIBLE, why))
        elif all(answer.address != other.address for other in nodes.able):
            nodes.able.append(answer)
    return nodes


def summary(errors: Sequence[PeerError]) -> PeerError:
    return PeerError(errors[0].reason, "; ".join(map(str, errors)))
