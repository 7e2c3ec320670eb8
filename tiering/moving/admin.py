"""Where a node answers requests to list, fill and evict. Each has a thread, and may wait."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from p2p import Reason
from p2p.interface import (
    AdminReply,
    AdminRequest,
    Caller,
    Entry,
    Evict,
    Fill,
    ListBlocks,
    Timer,
    Workers,
)
from tiering.service import Service
from transports.address import Address, parse_ip

THREADS = 4  # So that a long list or a slow source holds up no other request.
MAX_LISTINGS = 8  # For nodes that warm at once. Each takes about 70 bytes a block.
LISTING_S = 60.0  # How long one is kept after a page. A slower reader starts again.
BUSY_S = 1.0  # A node that moved blocks for an engine this lately probably will again.


class AdminTarget(Protocol):
    """A node's blocks. These are called on the server's threads."""

    def ranked(self) -> list[Entry]: ...

    def fill(self, request: Fill) -> AdminReply: ...

    def evict(self, request: Evict) -> AdminReply: ...


def refusal(reason: Reason, why: str) -> AdminReply:
    return AdminReply("", reason, why)


class AdminServer:
    def __init__(self, service: Service, holder: AdminTarget) -> None:
        self._service, self._holder = service, holder
        self._workers = Workers("admin", THREADS)
        self._listings: OrderedDict[str, list[Entry]] = OrderedDict()
        self._lock = threading.Lock()  # For the listings.
        self._expiry = Timer(service.context.clock)
        service.node.admin.serve = self._accept

    def close(self) -> None:
        self._workers.close(wait_s=0)

    def _accept(
        self, request: AdminRequest, caller: Caller, reply: Callable[[AdminReply], None]
    ) -> None:
        def serve() -> None:
            answer = refusal(Reason.TRANSFER_FAILED, "internal error")
            try:
                answer = self._serve(request, caller)
                answer.busy = is_busy(self._service)
            finally:
                self._service.driver.call(partial(reply, answer))

        if isinstance(request, ListBlocks):
            self._expiry.set_in(LISTING_S, self._forget_listings)
        self._workers.put(serve)

    def _serve(self, request: AdminRequest, caller: Caller) -> AdminReply:
        service = self._service
        if objection := self._objection(request, caller):
            return refusal(Reason.DENIED, objection)
        match request:
            case ListBlocks():
                return self._list(request)
            case Fill() if service.is_evacuating:
                return refusal(Reason.ABORTED, "it is stopping")
            case Fill():
                return self._holder.fill(request)
        assert isinstance(request, Evict)
        return self._holder.evict(request)

    def _objection(self, request: AdminRequest, caller: Caller) -> str:
        admission, origin = self._service.driver.link.admission, parse_ip(caller.origin)
        if isinstance(request, Fill) and request.evacuation and request.source == caller.name:
            return admission.objection_to_evacuating(origin, Address.parse(caller.name))
        return admission.objection_to_administering(origin)

    def _list(self, request: ListBlocks) -> AdminReply:
        with self._lock:
            listed = self._listings.pop(request.listing, None)
        if listed is None and request.start:
            return AdminReply("", Reason.OVERLOADED, "it has dropped this list", again=True)
        listed = self._holder.ranked() if listed is None else listed
        if (stop := request.start + request.count) < len(listed):
            with self._lock:
                self._listings[request.listing] = listed
                if len(self._listings) > MAX_LISTINGS:
                    self._listings.popitem(last=False)
        return AdminReply("", entries=listed[request.start : stop], total=len(listed))

    def _forget_listings(self) -> None:
        with self._lock:
            self._listings.clear()


def is_busy(service: Service) -> bool:
    return time.monotonic() < service.context.foreground_at + BUSY_S
