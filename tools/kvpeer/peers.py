"""From a PEER argument to a small `Tier` that can talk to those peers."""

import math
import time
from concurrent.futures import Future, as_completed
from threading import Thread

from kvpeer.console import BadInput, Status, cause, starting_node
from kvpeer.flags import GivenSettings, split_commas
from p2p import PeerError, PeerInfo, inquire
from p2p.core.settings import Settings
from p2p.discovery import open_discovery
from tiering import Reason, Tier
from transports.address import Address
from transports.zmq import local_address_towards


class Deadline:
    """What is left of `--timeout`."""

    def __init__(self, timeout_s: float | None) -> None:
        self._started_at = time.monotonic()
        self._timeout_s = timeout_s or math.inf

    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def left_s(self, at_most_s: float) -> float:
        return max(0, min(self._timeout_s - self.elapsed_s(), at_most_s))


def status_of(reason: Reason) -> Status:
    return {Reason.COMPLETE: Status.OK, Reason.MISS: Status.PARTIAL}.get(reason, Status.FAILED)


def parse_peers(text: str) -> str | tuple[str, ...]:
    """A value for the `peers` setting: addresses, or a URL that leads to some."""
    if text.strip().startswith(("dns://", "redis://", "rediss://", "redis+")):
        return text.strip()
    try:
        peers = tuple(dict.fromkeys(str(Address.parse(peer)) for peer in split_commas(text)))
    except ValueError as error:
        raise BadInput(f"bad peer: {error}") from None
    if not peers:
        raise BadInput("name a peer, as HOST:PORT")
    return peers


def meet(
    peers: str | tuple[str, ...], settings: GivenSettings, deadline: Deadline
) -> tuple[PeerInfo, list[str]]:
    """The first peer to state its layout, and every address to load from. Raises `PeerError`."""
    parsed = Settings.parse(settings)
    wait_s = deadline.left_s(parsed.peer_timeout_s)
    addresses = _members(peers, wait_s) if isinstance(peers, str) else list(peers)
    asked = {_inquire_soon(peer, settings): peer for peer in addresses[: parsed.max_peers]}
    errors = []
    try:
        for answer in as_completed(asked, deadline.left_s(2 * parsed.peer_timeout_s)):
            try:
                with starting_node():
                    first = answer.result()
            except PeerError as error:
                errors.append(error)
            else:
                others = [peer for peer in addresses if peer != asked[answer]]
                return first, [first.address, *others]
    except TimeoutError:
        raise PeerError(Reason.TIMEOUT, f"no answer in time from {', '.join(addresses)}") from None
    raise PeerError(errors[0].reason, "; ".join(map(str, errors)))


def open_tier(peer: PeerInfo, num_slots: int, settings: GivenSettings) -> Tier:
    """A tier with the peer's layout, listening where the peer can dial back."""
    with starting_node():
        capacity = num_slots * peer.layout.block_bytes
        return Tier(peer.layout, capacity, **_facing(peer.address, settings))


def _facing(peer: str, settings: GivenSettings) -> GivenSettings:
    if "listen" in settings:
        return settings
    try:
        host = local_address_towards(peer)
    except OSError as error:
        raise PeerError(Reason.UNREACHABLE, f"cannot reach {peer}: {cause(error)}") from None
    return {**settings, "listen": str(Address(host, 0))}


def _inquire_soon(peer: str, settings: GivenSettings) -> Future[PeerInfo]:
    """On a daemon thread, so that a silent peer delays neither the others nor the exit."""
    answer: Future[PeerInfo] = Future()

    def ask() -> None:
        try:
            answer.set_result(inquire(peer, Settings.parse(_facing(peer, settings))))
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, daemon=True).start()
    return answer


def _members(url: str, wait_s: float) -> list[str]:
    with starting_node():
        discovery = open_discovery(url, address="", namespace=str, held_keys=None)
    try:
        waiting = Deadline(wait_s)
        while not (members := discovery.members()) and waiting.left_s(wait_s):
            time.sleep(0.01)
    finally:
        discovery.close()
    if not members:
        raise PeerError(Reason.UNREACHABLE, f"found no peers at {url.rpartition('@')[2]}")
    return members
