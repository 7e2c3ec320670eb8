"""An engine's use of its host's node, over the socket."""

import os
from collections.abc import Callable, Mapping, Sequence

import msgspec

from p2p import Layout, Reason, Settings, Status
from p2p.interface import Cause, Promise
from tiering.host import messages as m
from tiering.host.attachment import Attachment, View
from tiering.host.connection import NO_NODE, Handle, NodeConnection
from tiering.loading.gain import Reuse
from tiering.loading.request import too_large
from tiering.node.client import Client
from tiering.node.load import Load, LoadOrder
from tiering.node.offer import Offer, Remote
from tiering.results import LoadResult, LookupResult
from tiering.store.index import Parents
from tiering.store.slots import turns

NOWHERE = "127.0.0.1:0"  # The address before any node has answered. Dialling it fails at once.


def refuse_node_settings(settings: Mapping[str, object], also_known: Sequence[str] = ()) -> None:
    for name in (name for name in settings if name not in also_known):
        if name not in (*Settings.__struct_fields__, "capacity"):
            Settings.parse({name: None}, ["capacity", *also_known])  # It names the nearest.
        flag = name.replace("_", "-")
        raise ValueError(f"{name!r} belongs to the node: give `kvpeer serve` --{flag} instead")


class SocketClient(Client[Handle]):
    """Only a method that needs an answer waits for the node, and never for one that is silent.

    With no node to answer, nothing is found and no slot is given.
    """

    def __init__(
        self,
        layout: Layout,
        path: str | os.PathLike[str],
        group: str = "",
        wants_evictions: bool = False,
    ) -> None:
        self.layout, self._view = layout, View(layout.block_bytes)
        self.memory, self.settings, self.address = self._view.memory, Settings(), NOWHERE
        hello = m.Attach(m.VERSION, layout, group, wants_evictions=wants_evictions)
        self.attachment = Attachment(path, hello, self._map, self._view.unmap)
        self.process = self.attachment.process

    def _map(self, fd: int, welcome: m.Welcome) -> None:
        self._view.map(fd, welcome)
        self.memory = self._view.memory
        self.settings, self.address = welcome.settings, welcome.address

    @property
    def is_on_own_thread(self) -> bool:
        return self.attachment.is_current_thread

    def lease(self) -> Handle:
        self.process.require_current()
        connection = self.attachment.connection
        return connection.new_handle(is_lease=True) if connection else Handle(None)

    def find(self, keys: Sequence[bytes]) -> list[int | None]:
        self.process.require_current()
        return self._each(self.attachment.connection, keys, lambda keys: m.FindSlots(0, keys))

    def pin(self, lease: Handle, keys: Sequence[bytes]) -> list[int | None]:
        return self._each(lease.connection, keys, lambda keys: m.PinSlots(0, lease.id, keys, False))

    def pin_leading(self, lease: Handle, keys: Sequence[bytes]) -> list[int]:
        slots: list[int] = []
        for turn in turns(len(keys)) if lease.connection else ():
            assert lease.connection is not None
            slots += lease.connection.call(m.PinSlots(0, lease.id, list(keys[turn]), True)) or ()
            if len(slots) < turn.stop:
                break
        return slots

    def take(self, lease: Handle, count: int) -> list[int]:
        slots: list[int] = []
        for turn in turns(count) if lease.connection else ():
            assert lease.connection is not None
            slots += lease.connection.call(m.Take(0, lease.id, len(range(count)[turn]))) or ()
        return slots

    def commit(
        self,
        lease: Handle,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        tenant: int,
    ) -> None:
        for turn in turns(len(keys)) if lease.connection else ():
            assert lease.connection is not None
            parts = list(keys[turn]), list(parents[turn]), list(slots[turn])
            lease.connection.call(m.Commit(0, lease.id, *parts, tenant))

    def release(self, lease: Handle) -> None:
        if lease.connection and self.process.is_current:
            lease.connection.release(lease)

    def load(self, order: LoadOrder, groups: int = 1) -> Load:
        handle, count = self._new_handle(), len(order.keys)
        load = RemoteLoad(self, groups, handle)
        is_fatal = order.remote is not None and self.settings.failure_policy == "fail"
        # The listener must not refer to the handle, or dropping the load would not release it.
        listener = _load_listener(load.ended, load.retired, count, is_fatal)
        if problem := too_large(count, None, self.settings):
            listener(Cause(Reason.TOO_LARGE, problem))
            if order.remote:
                self.release_offer(order.remote)
        else:
            self._request(handle, m.StartLoad(0, handle.id, order), listener)
        return load

    def look_up(
        self,
        keys: list[bytes],
        peer: str | None,
        fleet: bool,
        answer: Callable[[LookupResult], None],
    ) -> None:
        def hear(news: m.Event | Cause) -> bool:
            if isinstance(news, m.LookedUp):
                answer(news.result)
            elif isinstance(news, Cause):
                answer(LookupResult([False] * len(keys), *news))
            return True

        handle = self._new_handle()
        self._request(handle, m.StartLookup(0, handle.id, keys, peer, fleet), hear)

    def offer(self, id: str, will_end: bool) -> Offer:
        offer = RemoteOffer(self, Remote(self.address, id), handle := self._new_handle())
        if handle.connection:
            handle.connection.tell(m.OpenOffer(0, handle.id, id, will_end))
        return offer

    def release_offer(self, remote: Remote) -> None:
        self._tell(m.ReleaseRemote(0, remote))

    def record_prefill(self, tokens: int, seconds: float) -> None:
        self._tell(m.Prefilled(0, tokens, seconds))

    def record_reuse(self, reuse: Reuse) -> None:
        if connection := self.attachment.connection:
            connection.post(m.Reused(0, reuse))

    def name_weights(self, weights: str) -> None:
        self.layout = self.layout.with_weights(weights)
        self.attachment.restate(self.layout)

    def status(self) -> Status:
        return msgspec.convert(self._require(m.AskStatus(0)), Status)

    def clear(self) -> None:
        if problem := self._require(m.Clear(0)):
            raise OSError(problem)

    def close(self) -> None:
        """Detach. The node keeps the blocks."""
        self.is_closed = True
        self.attachment.close()

    def _require(self, request: m.Request) -> object:
        connection = self.attachment.connection
        if connection is None or (answer := connection.call(request)) is None:
            raise ConnectionError(self._trouble().detail)
        return answer

    def _trouble(self) -> Cause:
        latest, trouble = self.attachment.connection, self.attachment.mismatch
        return trouble or (latest and latest.trouble) or NO_NODE

    def _new_handle(self) -> Handle:
        connection = self.attachment.connection
        return connection.new_handle() if connection else Handle(None)

    def _request(
        self, handle: Handle, request: m.Request, listener: Callable[[m.Event | Cause], bool]
    ) -> None:
        if connection := handle.connection:
            connection.expect(handle, listener)
            if not connection.tell(request):
                connection.fail(handle)
        else:
            listener(self._trouble())

    def _tell(self, request: m.Request) -> None:
        if connection := self.attachment.connection:
            connection.tell(request)

    def _each(
        self,
        connection: NodeConnection | None,
        keys: Sequence[bytes],
        request: Callable[[list[bytes]], m.Request],
    ) -> list[int | None]:
        slots: list[int | None] = []
        for turn in turns(len(keys)):
            part = list(keys[turn])
            slots += (connection and connection.call(request(part))) or [None] * len(part)
        return slots


class RemoteLoad(Load):
    def __init__(self, client: SocketClient, groups: int, handle: Handle) -> None:
        super().__init__(client, groups, Promise(), Promise())
        self._handle = handle

    def _fetched(self) -> int:
        if self.ended.is_set:
            return self.ended.wait().fetched
        connection = self._handle.connection
        return (connection and connection.call(m.AskProgress(0, self._handle.id))) or 0

    def _cancel(self) -> None:
        if connection := self._handle.connection:
            connection.post(m.Cancel(0, self._handle.id))

    def _release(self) -> None:
        self.cancel()
        if connection := self._handle.connection:
            connection.release(self._handle)


def _load_listener(
    result: Promise[LoadResult], retired: Promise[None], requested: int, is_fatal: bool
) -> Callable[[m.Event | Cause], bool]:
    def hear(news: m.Event | Cause) -> bool:
        if isinstance(news, m.Loaded):
            result.set(news.result)
            return False
        if isinstance(news, Cause) and not result.is_set:
            result.set(LoadResult(requested, 0, 0, 0.0, *news, is_fatal))
        retired.set(None)
        return True

    return hear


class RemoteOffer(Offer):
    def __init__(self, client: SocketClient, remote: Remote, handle: Handle) -> None:
        super().__init__(client, remote)
        self._handle, self._connection = handle, handle.connection

    def _pin(self, keys: list[bytes]) -> int:
        connection, id = self._connection, self._handle.id
        requests = (m.AddToOffer(0, id, keys[turn]) for turn in turns(len(keys)))
        return sum(connection.call(request) or 0 for request in requests) if connection else 0

    def _end(self, aborted: bool) -> None:
        if self._connection:
            self._connection.post(m.EndOffer(0, self._handle.id, aborted))
