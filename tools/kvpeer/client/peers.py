"""From a PEER argument to a small `Tier` that can talk to those peers."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from kvpeer.client.choice import Choice
from kvpeer.client.members import UnlistedDiscovery, list_members
from kvpeer.console import BadInput, Status, cause, starting_node
from kvpeer.flags import GivenSettings
from p2p import PeerError, PeerInfo, Settings, inquire
from p2p.core.settings import split_commas
from p2p.parts import admission_for, open_link
from tiering import Layout, Parts, Reason, Tier
from tiering.node.node import Node
from transports.address import Address
from transports.background import in_background
from transports.zmq import local_address_towards
from transports.zmq.knock import Forbidden, Greeting, knock

GIVE_PORT = "give the port of its `listen` setting, not an HTTP or metrics port"

_OF_A_COMMAND = Parts(link=partial(open_link, is_command=True), discovery=UnlistedDiscovery)
_MAX_INQUIRIES = 32
_KNOCK_S = 0.25  # A live service greets within a round trip, and a frozen one never does.
_INQUIRY_GRACE_S = 0.25  # So that the deadline, which names every peer, is reported first.


class Deadline:
    """What is left of `--timeout`."""

    def __init__(self, timeout_s: float | None) -> None:
        self._started_at = time.monotonic()
        self._timeout_s = timeout_s or math.inf

    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def left_s(self, at_most_s: float = 86_400) -> float:
        return max(0, min(self._timeout_s - self.elapsed_s(), at_most_s))


def status_of(reason: Reason) -> Status:
    return {Reason.COMPLETE: Status.OK, Reason.MISS: Status.PARTIAL}.get(reason, Status.FAILED)


def parse_peers(text: str) -> list[str]:
    try:
        peers = list(dict.fromkeys(str(Address.parse(peer)) for peer in split_commas(text)))
    except ValueError as error:
        raise BadInput(str(error)) from None
    if not peers:
        raise BadInput("name a peer, as HOST:PORT")
    return peers


def meet(
    peers: Sequence[str], settings: GivenSettings, deadline: Deadline, choice: Choice | None = None
) -> tuple[PeerInfo, list[str]]:
    """The first peer to answer, and the addresses to load from, with its own first.

    One that has a chosen model is preferred. With no `peers`, members of the `peers` setting are
    asked. Raises `PeerError`.
    """
    asked, errors, met = list(peers), [], []
    try:
        if not peers:
            members = in_background(partial(list_members, settings["peers"], alive_only=True))
            asked = members.result(deadline.left_s())
        for peer, answer in ask_each(asked, settings, deadline):
            if isinstance(answer, PeerError):
                errors.append(answer)
                continue
            # A stock peer only knows the name that it calls itself.
            name = answer.address if answer.is_stock else peer
            met.append((answer, [name, *(other for other in peers if other != peer)]))
            if choice is None or any(layout in choice for layout in answer.layouts):
                return met[-1]
    except TimeoutError:
        who = ", ".join(asked) or "the fleet"
        raise PeerError(Reason.TIMEOUT, f"no answer in time from {who}") from None
    if met and not errors:
        return met[0]
    raise PeerError(errors[0].reason, "; ".join(map(str, errors)))


def ask_all(
    peers: Sequence[str], settings: GivenSettings, deadline: Deadline
) -> dict[str, PeerInfo | PeerError]:
    """What each says of itself, or why it does not, in the order given."""
    answers: dict[str, PeerInfo | PeerError] = {
        peer: PeerError(Reason.TIMEOUT, f"no answer in time from {peer}") for peer in peers
    }
    with suppress(TimeoutError):
        answers.update(ask_each(peers, settings, deadline))
    return answers


def ask_each(
    peers: Sequence[str], settings: GivenSettings, deadline: Deadline
) -> Iterator[tuple[str, PeerInfo | PeerError]]:
    """What each says of itself, as the answers come. Raises `TimeoutError` at the deadline."""
    # Each inquiry listens for its answer, so with a fixed port they take turns.
    step = _MAX_INQUIRIES if settings.get("listen", ":0").endswith(":0") else 1
    for start in range(0, len(peers), step):
        group = peers[start : start + step]
        asked = {in_background(partial(_inquire, peer, settings, deadline)): peer for peer in group}
        for answer in as_completed(asked, deadline.left_s()):
            try:
                yield asked[answer], answer.result()
            except PeerError as error:
                yield asked[answer], error


def open_tier(
    peer: PeerInfo, layout: Layout, address: str, num_slots: int, settings: GivenSettings
) -> Tier:
    """It listens where the peer at `address` can dial back."""
    # Blocks from a stock peer keep its layout, so they are not taken for those of known weights.
    settings = _facing(address, {"stock_peers": peer.is_stock, "evacuate_timeout_s": 0, **settings})
    with starting_node():
        return Tier(layout, num_slots * layout.block_bytes, parts=_OF_A_COMMAND, **settings)


def open_node(address: str, capacity: int, settings: GivenSettings) -> Node:
    """The same, for any number of models."""
    with starting_node():
        node = Node(capacity, Settings.parse(_facing(address, settings)), _OF_A_COMMAND)
    node.start()
    return node


def _facing(peer: str, settings: GivenSettings) -> GivenSettings:
    """With no host in `listen`, it is the one that faces the peer."""
    if not (listen := settings.get("listen", ":0")).startswith(":"):
        return settings
    try:
        host = local_address_towards(peer)
    except OSError as error:
        raise PeerError(Reason.UNREACHABLE, f"cannot reach {peer}: {cause(error)}") from None
    return {**settings, "listen": str(Address(host, 0)).removesuffix(":0") + listen}


def _inquire(peer: str, settings: GivenSettings, deadline: Deadline) -> PeerInfo:
    """Ends soon after `deadline`, since the next inquiry may need the same port."""
    with starting_node():
        parsed = Settings.parse(_facing(peer, settings))
        _refuse_other_services(peer, parsed)
        timeout_s = min(parsed.peer_timeout_s, deadline.left_s() + _INQUIRY_GRACE_S)
        return inquire(peer, replace(parsed, peer_timeout_s=timeout_s))


def _refuse_other_services(peer: str, settings: Settings) -> None:
    """ZMQ would wait on one until its timeout. Any other trouble is the inquiry's to report."""
    with suppress(OSError, Forbidden):
        if knock(peer, admission_for(settings, is_command=True), _KNOCK_S) is Greeting.FOREIGN:
            raise PeerError(
                Reason.UNREACHABLE, f"what listens at {peer} is not a KV peer; {GIVE_PORT}"
            )
