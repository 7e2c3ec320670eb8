"""The tier of `kvpeer serve`, which may learn its layout only once it is running."""

import fcntl
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from p2p import Layout, Reason, Settings, Status, open_transport
from p2p.interface import NO_MODEL, AdminReply, Fill, logger, printable
from tiering.moving.admin import refusal
from tiering.parts import Parts
from tiering.store.disk_files import DiskFiles, stored_layout
from tiering.store.pool import Pool
from tiering.store.shelf import KeysListener
from tiering.store.storage import disk_capacity
from tiering.tier import Tier


class SharedTier(Tier):
    """A tier whose pool is a file in memory, which other processes can be given."""

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        on_fill: Callable[[Fill], AdminReply] | None = None,
        touch_pool: bool = True,
        **settings: Any,
    ) -> None:
        parts = Parts(
            pool=self._open_pool, transport=partial(open_transport, touch_pool=touch_pool)
        )
        self.fd = os.memfd_create("kvpeer-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            super().__init__(layout, capacity, parts=parts, **settings)
        except BaseException:
            os.close(self.fd)
            raise
        self.pool, self.admit = self._pool, self._blocks.admit
        self._owner.engines = 0
        self.on_evicted: KeysListener = lambda keys: None
        self._storage.on_evicted = self._evicted
        if on_fill:
            self._blocks.take_on = on_fill

    def _evicted(self, keys: Sequence[bytes]) -> None:
        self._service.discovery.evicted(keys)
        self.on_evicted(keys)

    def _open_pool(self, num_slots: int, block_bytes: int) -> Pool:
        os.ftruncate(self.fd, num_slots * block_bytes)
        # An engine that shrank it would crash the node and its neighbours.
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        return Pool(num_slots, block_bytes, self.fd)

    def count_engines(self, count: int) -> None:
        self._owner.engines = count

    def close(self) -> None:
        super().close()
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1


class Keeper:
    """A blank node takes on the layout of its disk, its first engine, or the first blocks sent."""

    def __init__(
        self,
        capacity: int,
        layout: Layout | None,
        blank: Layout = NO_MODEL,
        touch_pool: bool = True,
        **settings: Any,
    ) -> None:
        """It answers under `blank` until it has a `layout`."""
        self._capacity, self._blank, self._settings = capacity, blank, settings
        self._touch_pool = touch_pool
        self._lock = threading.Lock()  # Held while the tier is replaced.
        self._is_closed, self._problem = False, ""
        parsed = Settings.parse(settings, also_known=["capacity"])
        if layout is None and disk_capacity(parsed) and parsed.disk:
            layout = stored_layout(parsed.disk)
            if layout is None:
                DiskFiles(parsed.disk, blank, 0).close()  # Refuse a bad folder now, and not later.
        self.tier = self._open(layout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def status(self) -> Status:
        with self._lock:
            return self.tier.status()

    def settle(self, layout: Layout) -> SharedTier:
        """Its tier for good, with this layout if it had none. Raises `ValueError`."""
        with self._lock:
            if self._is_blank() and not self._is_closed:
                self._require_room(layout)
                self._reopen(layout)
            return self.tier

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.tier.close()

    def _is_blank(self) -> bool:
        return self.tier.layout is self._blank

    def _open(self, layout: Layout | None) -> SharedTier:
        if layout:
            return SharedTier(layout, self._capacity, touch_pool=self._touch_pool, **self._settings)
        diskless: dict[str, Any] = {**self._settings, "disk": None, "disk_capacity": None}
        capacity = NO_MODEL.block_bytes if self._blank is NO_MODEL else self._capacity
        return SharedTier(self._blank, capacity, self._on_fill, **diskless)

    def _require_room(self, layout: Layout) -> None:
        if layout.block_bytes not in range(1, self._capacity + 1):
            raise ValueError(
                f"the node's --capacity of {self._capacity} bytes cannot hold a block of "
                f"{layout.block_bytes}"
            )

    def _reopen(self, layout: Layout) -> None:
        listen = self.tier.settings.listen
        if listen.endswith(":0"):  # Keep the port that it has told everyone.
            self._settings["listen"] = listen[:-1] + self.tier.address.rpartition(":")[2]
        self.tier.close()
        try:
            self.tier = self._open(layout)
        except BaseException:
            self.tier = self._open(None)
            raise

    def _on_fill(self, request: Fill) -> AdminReply:
        if request.evacuation and self._blank is NO_MODEL:
            # While a fleet changes its model, the nodes that leave have the old one.
            return refusal(Reason.INCOMPATIBLE, "it takes its model from its first engine")
        layout, problem, self._problem = request.layout, self._problem, ""
        try:
            self._require_room(layout)
        except ValueError as error:
            problem = str(error)
        if problem:
            return refusal(Reason.NO_SPACE, problem)
        threading.Thread(target=self._take_on, args=[layout], name="kvpeer-layout").start()
        return AdminReply("", Reason.OVERLOADED, "it is taking on the layout", again=True)

    def _take_on(self, layout: Layout) -> None:
        try:
            self.settle(layout)
        except (ValueError, OSError) as error:
            self._problem = str(error)
            logger.warning("cannot take on a layout: %s", printable(self._problem, 1000))
