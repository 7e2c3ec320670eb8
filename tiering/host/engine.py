"""One attached engine, as its node sees it. It does no I/O, so it runs in the simulator too.

An engine is a writer. What it holds comes back when it says so, or when every process that could
write for it is known to have gone. Silence and bad messages free nothing.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from p2p.interface import MAX_KEYS
from tiering.host import messages as m
from tiering.node.load import Load
from tiering.node.local import LocalClient
from tiering.node.offer import Offer
from tiering.store.slots import Lease
from transports.address import Address

T = TypeVar("T", Lease, Load, Offer)

MAX_HANDLES = 65_536  # Sixteen for each load that a node runs at once.
MAX_PINS = 2 * MAX_KEYS  # Under one handle.


class AttachedEngine:
    def __init__(self, client: LocalClient, tell: Callable[[m.Event], None]) -> None:
        """`tell` is called from any thread, and must not wait."""
        self.client, self._tell = client, tell
        self._held: dict[int, Lease | Load | Offer] = {}

    def handle(self, request: m.Request) -> object:
        """The value to reply with. Raises `ValueError` for a request that no engine would make."""
        client = self.client
        if type(request) is m.PinSlots:  # Every hit is one of each of these, and `match` is slow.
            pin = client.pin_leading if request.leading else client.pin
            return pin(self._lease(request.handle), request.keys)
        if type(request) is m.ReleaseHandle:
            self._release(self._held.pop(request.handle, None))
            return None
        match request:
            case m.FindSlots(_, keys):
                return client.find(keys)
            case m.Take(_, handle, count):
                return client.take(self._lease(handle), count)
            case m.Commit(_, handle, keys, parents, slots, tenant):
                lease = self._lease(handle)
                own = lease.taken.intersection(slots)
                if not len(keys) == len(parents) == len(slots) == len(own):
                    raise ValueError("it stored into slots that it had not taken")
                client.commit(lease, keys, parents, slots, tenant)
                return True
            case m.Unpin(_, handle) if held := self._find(handle, Lease):
                client.pool.unpin(held)
            case m.Forget(_, keys):
                client.forget(keys)
            case m.NameWeights(_, weights):
                client.name_weights(weights)
            case m.StartLoad(_, handle, order):
                order.hints = [str(Address.parse(hint)) for hint in order.hints]
                started = self._keep(handle, partial(client.load, order))
                started.ended.then(lambda result: self._tell(m.Loaded(handle, result)))
                started.retired.then(lambda _: self._tell(m.Retired(handle)))
            case m.AskProgress(_, handle):
                return load.progress if (load := self._find(handle, Load)) else 0
            case m.Cancel(_, handle) if load := self._find(handle, Load):
                load.cancel()
            case m.StartLookup(_, handle, keys, peer, fleet):
                peer = None if peer is None else str(Address.parse(peer))
                client.look_up(
                    keys, peer, fleet, lambda found: self._tell(m.LookedUp(handle, found))
                )
            case m.OpenOffer(_, handle, id, will_end):
                self._keep(handle, partial(client.offer, id, will_end))
            case m.AddToOffer(_, handle, keys) if offer := self._find(handle, Offer):
                return offer.add(keys)
            case m.EndOffer(_, handle, aborted) if offer := self._find(handle, Offer):
                offer.abort() if aborted else offer.seal()
            case m.ReleaseRemote(_, remote):
                client.release_offer(remote)
            case m.Prefilled(_, tokens, seconds) if 0 < seconds < math.inf:
                client.record_prefill(tokens, seconds)
            case m.Reused(_, reuse):
                client.record_reuse(reuse)
            case m.AskStatus():
                return client.status()
            case m.Clear():
                return self._clear()
        return None

    def stop_work(self) -> None:
        """Cancel its loads and abort its unfinished offers. Its pins and slots stay."""
        for held in self._held.values():
            if isinstance(held, Load):
                held.cancel()
            elif isinstance(held, Offer) and held.is_open:
                held.abort()

    def release_all(self) -> None:
        """Only once nothing can read or write for it. What it had not stored is never served."""
        self.stop_work()
        while self._held:
            self._release(self._held.popitem()[1])

    def _clear(self) -> str:
        """What went wrong, if anything did. That is the disk's fault, and not the engine's."""
        self.stop_work()
        try:
            self.client.clear()
        except OSError as error:
            return str(error)
        return ""

    def _lease(self, handle: int) -> Lease:
        lease = self._find(handle, Lease) or self._keep(handle, self.client.lease)
        if len(lease.pinned) > MAX_PINS:
            raise ValueError(f"it has more than {MAX_PINS} pins under one handle")
        return lease

    def _find(self, handle: int, kind: type[T]) -> T | None:
        held = self._held.get(handle)
        return held if isinstance(held, kind) else None

    def _keep(self, handle: int, make: Callable[[], T]) -> T:
        if handle in self._held:
            raise ValueError(f"it used the handle {handle} twice")
        if len(self._held) >= MAX_HANDLES:
            raise ValueError(f"it holds more than {MAX_HANDLES} leases, loads and offers")
        self._held[handle] = made = make()
        return made

    def _release(self, held: Lease | Load | Offer | None) -> None:
        """A load that is only dropped runs on, and an offer waits for its consumer."""
        if isinstance(held, Lease):
            self.client.release(held)
        elif isinstance(held, Load) and held.done():
            held.release()
