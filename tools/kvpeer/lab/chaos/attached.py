"""What runs in the processes of a host: its node, the engines that attach, and their workers."""

import ctypes
from pathlib import Path
from typing import Any

from kvpeer.contents import block_for, put
from kvpeer.lab.chaos.blocks import BLOCK_BYTES, LAYOUT, wrong_bytes
from kvpeer.lab.chaos.traffic import Totals, Traffic
from kvpeer.lab.chaos.watched import Watched
from p2p import Settings
from tiering import Layout, Reason, Tier
from tiering.host import messages
from tiering.host.attachment import Attachment, View
from tiering.host.client import SocketClient
from tiering.host.server import HostServer
from tiering.moving.mover import Moved
from tiering.node.local import LocalClient


class Node(Watched):
    def __init__(self, path: Path, slots: int, settings: dict[str, Any]) -> None:
        super().__init__()
        self._server = HostServer(path, slots * BLOCK_BYTES, Settings.parse(settings))
        self._node = self._server.node
        self._server.start()

    def address(self) -> str:
        return self._node.address

    def engines(self) -> int | None:
        return self._node.status().engines

    def stop_with(self, keys: list[bytes]) -> tuple[int, Moved]:
        """Store a prompt and stop, as on SIGTERM. Returns how much fitted, and what moved."""
        tier = Tier.over(LocalClient(self._node, LAYOUT))
        put(tier, keys)
        with self._server, tier.get(keys) as held:  # Or an engine's load might evict them.
            return len(held), self._node.evacuate()

    def leftovers(self) -> dict[str, int]:
        status = self._node.status()
        counts = {"pinned": status.pool.pinned, **status.tables}
        return {name: count for name, count in counts.items() if count}


class AttachedEngine(Watched):
    def __init__(self, path: Path, group: str, layout: Layout) -> None:
        super().__init__()
        self._client = SocketClient(layout, path, group)
        self._tier = Tier.over(self._client)

    def put(self, keys: list[bytes]) -> int:
        return put(self._tier, keys)

    def match(self, keys: list[bytes]) -> int:
        return self._tier.match(keys)

    def load(self, keys: list[bytes]) -> Reason:
        with self._tier.load(keys) as load:
            return load.result().reason

    def begin_load(self, keys: list[bytes], peer: str | None = None) -> None:
        self._load = self._tier.load(keys, peer)

    def has_begun(self) -> bool:
        return self._load.progress > 0

    def end_load(self) -> Reason:
        with self._load:
            self._load.cancel()
            return self._load.result().reason

    def begin_step(self, read: list[bytes], keys: list[bytes]) -> None:
        """Pin some blocks, and fill half of the slots for others."""
        self._blocks, self._reservation = self._tier.get(read), self._tier.reserve(keys)
        self._unwritten = list(zip(keys, self._reservation.slots, strict=False))
        self._write(len(self._unwritten) // 2)

    def finish_step(self) -> None:
        with self._blocks, self._reservation:
            self._write(len(self._unwritten))

    def start_traffic(self, prompts: list[list[bytes]], seed: int, pause_s: float) -> None:
        self._traffic = Traffic(self._tier, prompts, seed, pause_s)

    def stop_traffic(self) -> Totals:
        return self._traffic.stop()

    def talk_nonsense(self) -> None:
        assert self._client.attachment.connection
        self._client.attachment.connection.call(messages.Commit(0, 999, [b"key"], [None], [0]))

    def hold_the_gil(self, seconds: int) -> None:
        ctypes.PyDLL(None).sleep(seconds)

    def loads_from_disk(self) -> int:
        return self._traffic.totals.counts["loads_from_disk"]

    def slots_being_filled(self) -> list[int]:
        return self._reservation.slots

    def audit(self, keys: list[bytes]) -> dict[bytes, int]:
        return wrong_bytes(self._tier, keys)

    def _write(self, count: int) -> None:
        for key, slot in self._unwritten[:count]:
            self._tier.memory[slot] = block_for(key, BLOCK_BYTES)
        del self._unwritten[:count]


class Worker:
    """It holds nothing, but could write to any slot that its group's engine was given."""

    def __init__(self, path: Path, group: str) -> None:
        hello = messages.Attach(messages.VERSION, LAYOUT, group, is_worker=True)
        self._view = view = View(BLOCK_BYTES)
        self._attachment = Attachment(path, hello, view.map, view.unmap)

    def is_attached(self) -> bool:
        return self._attachment.connection is not None

    def scribble(self, slots: list[int]) -> None:
        self._view.memory[slots] = 0xEE
