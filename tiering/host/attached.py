"""`attach`: a `Tier` whose pool, index and network are those of this host's node."""

import atexit
import os
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from p2p import Layout, Reason, Settings, Status
from p2p.interface import Cause, Promise
from tiering.handoff import Offer, Remote
from tiering.host import messages as m
from tiering.host.attachment import Attachment, View
from tiering.host.connection import NO_NODE, Connection, Handle
from tiering.keys import Model
from tiering.load import Order, Progress, refuse_to_wait
from tiering.loading.gain import Reuse
from tiering.loading.request import too_large
from tiering.moving.mover import Moved
from tiering.results import LoadResult, LookupResult
from tiering.store.index import Parents
from tiering.store.shelf import turns
from tiering.tier import Tier

NOWHERE = "127.0.0.1:0"  # The address before any node has answered. Dialling it fails at once.


def attach(model: Model | Layout, path: str | os.PathLike[str], **settings: object) -> Tier:
    """Use the node that `kvpeer serve --socket PATH` runs. It need not have started yet."""
    refuse_node_settings(settings)
    return AttachedTier(model.layout if isinstance(model, Model) else model, path)


def refuse_node_settings(settings: Mapping[str, object], also_known: Sequence[str] = ()) -> None:
    for name in (name for name in settings if name not in also_known):
        if name not in (*Settings.__struct_fields__, "capacity"):
            Settings.parse(
                {name: None}, also_known=["capacity", *also_known]
            )  # It names the nearest.
        flag = name.replace("_", "-")
        raise ValueError(f"{name!r} belongs to the node: give `kvpeer serve` --{flag} instead")


class RemotePool:
    """With no node to answer, nothing is found and no slot is given."""

    def __init__(self, attachment: Attachment, view: View, block_bytes: int) -> None:
        self._attachment, self._view = attachment, view
        self.home, self.block_bytes = attachment.home, block_bytes

    @property
    def memory(self) -> NDArray[np.uint8]:
        return self._view.memory

    def lease(self) -> Handle:
        self.home.require()
        connection = self._attachment.connection
        return connection.new_handle(is_lease=True) if connection else Handle(None)

    def find(self, keys: Sequence[bytes]) -> list[int | None]:
        self.home.require()
        return self._each(self._attachment.connection, keys, lambda keys: m.Find(0, keys))

    def pin(self, lease: Handle, keys: Sequence[bytes]) -> list[int | None]:
        return self._each(lease.connection, keys, lambda keys: m.Pin(0, lease.id, keys, False))

    def pin_leading(self, lease: Handle, keys: Sequence[bytes]) -> list[int]:
        slots: list[int] = []
        for turn in turns(len(keys)) if lease.connection else ():
            assert lease.connection is not None
            slots += lease.connection.call(m.Pin(0, lease.id, list(keys[turn]), True)) or ()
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
        self, lease: Handle, keys: Sequence[bytes], parents: Parents, slots: Sequence[int]
    ) -> None:
        for turn in turns(len(keys)) if lease.connection else ():
            assert lease.connection is not None
            parts = list(keys[turn]), list(parents[turn]), list(slots[turn])
            lease.connection.call(m.Commit(0, lease.id, *parts))

    def release(self, lease: Handle) -> None:
        if lease.connection and self.home.is_here:
            lease.connection.release(lease)

    def _each(
        self,
        connection: Connection | None,
        keys: Sequence[bytes],
        request: Callable[[list[bytes]], m.Request],
    ) -> list[int | None]:
        slots: list[int | None] = []
        for turn in turns(len(keys)):
            part = list(keys[turn])
            slots += (connection and connection.call(request(part))) or [None] * len(part)
        return slots


class RemoteLoad:
    def __init__(
        self, attachment: Attachment, handle: Handle, requested: int, is_fatal: bool
    ) -> None:
        self._attachment, self._handle, self.home = attachment, handle, attachment.home
        self.result: Promise[LoadResult] = Promise()
        self.retired: Promise[None] = Promise()
        # The listener must not refer to the handle, or dropping the load would not release it.
        self.listener = _load_listener(self.result, self.retired, requested, is_fatal)

    @property
    def fetched(self) -> int:
        if self.result.is_kept:
            return self.result.wait().fetched
        connection = self._handle.connection
        return (connection and connection.call(m.AskProgress(0, self._handle.id))) or 0

    @property
    def is_on_own_thread(self) -> bool:
        return self._attachment.is_current_thread

    def cancel(self) -> None:
        if connection := self._handle.connection:
            connection.post(m.Cancel(0, self._handle.id))

    def release(self) -> None:
        if not self.result.is_kept:
            self.cancel()
        if connection := self._handle.connection:
            connection.release(self._handle)


def _load_listener(
    result: Promise[LoadResult], retired: Promise[None], requested: int, is_fatal: bool
) -> Callable[[m.Event | Cause], bool]:
    def hear(news: m.Event | Cause) -> bool:
        if isinstance(news, m.Loaded):
            result.keep(news.result)
            return False
        if isinstance(news, Cause) and not result.is_kept:
            result.keep(LoadResult(requested, 0, 0, 0.0, *news, is_fatal))
        retired.keep(None)
        return True

    return hear


class RemoteOffer:
    def __init__(self, handle: Handle) -> None:
        self._handle, self._connection = handle, handle.connection

    def pin(self, keys: list[bytes]) -> int:
        connection, id = self._connection, self._handle.id
        requests = (m.AddToOffer(0, id, keys[turn]) for turn in turns(len(keys)))
        return sum(connection.call(request) or 0 for request in requests) if connection else 0

    def end(self, aborted: bool) -> None:
        if self._connection:
            self._connection.post(m.EndOffer(0, self._handle.id, aborted))

    def push(self, peer: str) -> None:
        raise ValueError("only an ordered transport can push: a NIXL write needs its slots")


class AttachedTier(Tier):
    """Only a method that needs an answer waits for the node, and never for one that is silent."""

    def __init__(
        self,
        layout: Layout,
        path: str | os.PathLike[str],
        group: str = "",
        wants_evictions: bool = False,
    ) -> None:
        self._layout, view = layout, View(layout.block_bytes)
        hello = m.Hello(m.VERSION, layout, group, wants_evictions=wants_evictions)
        self.attachment = Attachment(path, hello, view.map, view.unmap)
        self._slots = self.pool = RemotePool(self.attachment, view, layout.block_bytes)
        self._is_closed = False
        atexit.register(self.close)

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def settings(self) -> Settings:
        connection = self.attachment.connection
        return connection.welcome.settings if connection else Settings()

    @property
    def address(self) -> str:
        self._slots.home.require()
        connection = self.attachment.connection
        return connection.welcome.address if connection else NOWHERE

    def record_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= 0:
            self._tell(m.Prefilled(0, int(tokens), float(seconds)))

    def record_reuse(self, reuse: Reuse) -> None:
        self._slots.home.require()
        if connection := self.attachment.connection:
            connection.post(m.Reused(0, reuse))

    def name_weights(self, weights: str) -> None:
        self._layout = self.attachment.hello.layout = self._layout.with_weights(weights)
        self._tell(m.NameWeights(0, self._layout))

    def release(self, remote: Remote) -> None:
        self._tell(m.ReleaseRemote(0, remote))

    def status(self) -> Status:
        """Raises `ConnectionError` while the node is away."""
        connection = self._open_connection()
        if status := connection and connection.call(m.AskStatus(0)):
            return msgspec.convert(status, Status)
        raise ConnectionError(((connection and connection.trouble) or NO_NODE).detail)

    def clear(self) -> None:
        """Cancel this engine's loads and offers. The blocks go only if no other is attached."""
        refuse_to_wait(self._is_on_own_thread, "clear it")
        if connection := self._open_connection():
            connection.call(m.Clear(0))

    def evacuate(self, timeout_s: float | None = None) -> Moved:
        """The node outlives this engine, so no block needs to move."""
        self._open_connection()
        return Moved()

    def close(self) -> None:
        """Detach. The node keeps the blocks."""
        if self._slots.home.is_here:
            refuse_to_wait(self._is_on_own_thread, "close it")
            self._is_closed = True
            self.attachment.close()
            atexit.unregister(self.close)

    @property
    def _is_on_own_thread(self) -> bool:
        return self.attachment.is_current_thread

    def _start(self, order: Order, remote: Remote | None = None, in_turn: bool = False) -> Progress:
        keys, timeout_s, hints = order.keys, order.timeout_s, order.hints
        handle = self._new_handle()
        is_fatal = remote is not None and self.settings.failure_policy == "fail"
        load = RemoteLoad(self.attachment, handle, len(keys), is_fatal)
        if problem := too_large(len(keys), None, self.settings):
            load.listener(Cause(Reason.TOO_LARGE, problem))
            if remote:
                self.release(remote)
        else:
            request = m.StartLoad(
                0,
                handle.id,
                keys,
                timeout_s,
                hints,
                remote,
                in_turn,
                order.skip_missing,
                order.counted,
                order.after,
            )
            self._request(handle, request, load.listener)
        return load

    def _look_up(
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
        self._request(handle, m.LookUp(0, handle.id, keys, peer, fleet), hear)

    def _open_offer(self, id: str, will_end: bool) -> Offer:
        remote, handle = Remote(self.address, id), self._new_handle()
        if handle.connection:
            handle.connection.tell(m.OpenOffer(0, handle.id, id, will_end))
        return Offer(self._slots, remote, RemoteOffer(handle))

    def _open_connection(self) -> Connection | None:
        self._require_open()
        return self.attachment.connection

    def _new_handle(self) -> Handle:
        connection = self._open_connection()
        return connection.new_handle() if connection else Handle(None)

    def _request(
        self, handle: Handle, request: m.Request, listener: Callable[[m.Event | Cause], bool]
    ) -> None:
        if connection := handle.connection:
            connection.expect(handle, listener)
            if not connection.tell(request):
                connection.fail(handle)
        else:
            latest = self.attachment.connection
            listener((latest and latest.trouble) or NO_NODE)

    def _tell(self, request: m.Request) -> None:
        self._slots.home.require()
        if connection := self.attachment.connection:
            connection.tell(request)
