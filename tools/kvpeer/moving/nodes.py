"""The nodes that a command is to list, fill or evict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kvpeer.flags import GivenSettings
from kvpeer.members import list_members
from kvpeer.peers import Deadline, ask_each
from p2p import PeerError, PeerInfo, Reason


@dataclass
class Nodes:
    able: list[PeerInfo] = field(default_factory=list)  # One for each, however it was named.
    errors: list[PeerError] = field(default_factory=list)

    def require_one(self) -> None:
        if not self.able:
            raise summary(self.errors)


def meet_all(
    fleet: str, namespace: str | None, settings: GivenSettings, deadline: Deadline
) -> Nodes:
    """Raises `PeerError` if the fleet has no members."""
    names, nodes = list_members(fleet, namespace), Nodes()
    answers: dict[str, PeerInfo | PeerError] = {
        name: PeerError(Reason.TIMEOUT, f"no answer in time from {name}") for name in names
    }
    with suppress(TimeoutError):
        answers.update(ask_each(names, settings, deadline))
    for name, answer in answers.items():
        if isinstance(answer, PeerError):
            nodes.errors.append(answer)
        elif answer.status is None or answer.status.evacuating is None:
            kind = "vLLM's own tier" if answer.is_stock else "an older kvpeer"
            why = f"{name} runs {kind}, which cannot list, take or evict blocks"
            nodes.errors.append(PeerError(Reason.INCOMPATIBLE, why))
        elif all(answer.address != other.address for other in nodes.able):
            nodes.able.append(answer)
    return nodes


def summary(errors: Sequence[PeerError]) -> PeerError:
    return PeerError(errors[0].reason, "; ".join(map(str, errors)))
