"""Where a node answers requests to list, fill, evict and pin. Each has a thread, and may wait."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from p2p import Reason, Status
from p2p.interface import (
    MAX_ENTRIES,
    AdminReply,
    AdminRequest,
    Caller,
    Entry,
    Evict,
    Fill,
    ListBlocks,
    Pin,
    Timer,
    Workers,
)
from tiering.node.peering import Peering
from tiering.store.ranking import of_models
from transports.address import Address, parse_ip

THREADS = 4  # So that a long list or a slow source holds up no other request.
MAX_LISTINGS = 8  # For nodes that warm at once. Each takes about 70 bytes a block.
LISTING_S = 60.0  # How long one is kept after a page. A slower reader starts again.
BUSY_S = 1.0  # A node that moved blocks for an engine this lately probably will again.


class AdminTarget(Protocol):
    """A node's blocks. These are called on the server's threads."""

    def describe(self) -> Status:
        """Only this is called on the driver's."""

    def ranked(self) -> list[Entry]: ...

    def fill(self, request: Fill) -> AdminReply: ...

    def evict(self, request: Evict) -> AdminReply: ...

    def pin(self, request: Pin) -> AdminReply: ...


def evict_some(
    request: Evict, chosen: list[bytes], forget: Callable[[list[bytes]], None]
) -> AdminReply:
    """Other members may have what extends a prompt, so no more of it goes than a reply can list."""
    gone = chosen[-MAX_ENTRIES:] if request.keys else chosen
    forget(gone[::-1])
    entries = [Entry(key, None, 0) for key in gone[:MAX_ENTRIES]]
    return AdminReply("", entries=entries, total=len(gone), again=len(gone) < len(chosen))


def refusal(reason: Reason, why: str) -> AdminReply:
    return AdminReply("", reason, why)


class AdminServer:
    def __init__(self, peering: Peering, holder: AdminTarget) -> None:
        self._peering, self._holder = peering, holder
        self._workers = Workers("admin", THREADS)
        self._listings: OrderedDict[str, list[Entry]] = OrderedDict()
        self._lock = threading.Lock()  # For the listings.
        self._expiry = Timer(peering.context.clock)

    def close(self) -> None:
        self._workers.close(wait_s=0)

    def describe(self) -> Status:
        return self._holder.describe()

    def administer(
        self, request: AdminRequest, caller: Caller, reply: Callable[[AdminReply], None]
    ) -> None:
        def serve() -> None:
            answer = refusal(Reason.TRANSFER_FAILED, "internal error")
            try:
                answer = self._serve(request, caller)
                answer.busy = is_busy(self._peering)
            finally:
                self._peering.driver.call(partial(reply, answer))

        if isinstance(request, ListBlocks):
            self._expiry.set_in(LISTING_S, self._forget_listings)
        self._workers.put(serve)

    def _serve(self, request: AdminRequest, caller: Caller) -> AdminReply:
        peering = self._peering
        if objection := self._objection(request, caller):
            return refusal(Reason.DENIED, objection)
        match request:
            case ListBlocks():
                return self._list(request)
            case Fill() if peering.is_evacuating:
                return refusal(Reason.ABORTED, "it is stopping")
            case Fill():
                return self._holder.fill(request)
            case Pin():
                return self._holder.pin(request)
        assert isinstance(request, Evict)
        return self._holder.evict(request)

    def _objection(self, request: AdminRequest, caller: Caller) -> str:
        admission, origin = self._peering.driver.link.admission, parse_ip(caller.origin)
        if isinstance(request, Fill) and request.evacuation and request.source == caller.name:
            return admission.objection_to_evacuating(origin, Address.parse(caller.name))
        return admission.objection_to_administering(origin)

    def _list(self, request: ListBlocks) -> AdminReply:
        with self._lock:
            listed = self._listings.pop(request.listing, None)
        if listed is None and request.start:
            return AdminReply("", Reason.OVERLOADED, "it has dropped this list", again=True)
        if listed is None:
            listed = of_models(request.models, self._holder.ranked())
        if (stop := request.start + request.count) < len(listed):
            with self._lock:
                self._listings[request.listing] = listed
                if len(self._listings) > MAX_LISTINGS:
                    self._listings.popitem(last=False)
        return AdminReply("", entries=listed[request.start : stop], total=len(listed))

    def _forget_listings(self) -> None:
        with self._lock:
            self._listings.clear()


def is_busy(peering: Peering) -> bool:
    return time.monotonic() < peering.context.foreground_at + BUSY_S
