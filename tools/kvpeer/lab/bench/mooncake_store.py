"""Mooncake Store's two sides over TCP: a master, a client that lends memory, and a reader."""

import mmap
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from kvpeer import contents
from kvpeer.console import Failure
from kvpeer.lab.bench.daemons import start_daemon

_QUIET = {"GLOG_minloglevel": "2", "MC_LOG_LEVEL": "ERROR", "MC_YLT_LOG_LEVEL": "error"}
FORMS = {
    "Mooncake": _QUIET,
    "Mooncake, tuned": {
        **_QUIET,
        "MC_TCP_SLICE_SIZE": str(2 << 20),
        "MC_NUM_TCP_IO_THREADS": "2",
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
        "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    },
}
_MASTER_PORT = 20000
_SLAB_BYTES = 16 << 20


class Holder:
    def __init__(self, count: int, block_bytes: int) -> None:
        master = Path(str(import_module("mooncake").__file__)).with_name("mooncake_master")
        flags = [f"--rpc_port={_MASTER_PORT}", "--enable_metric_reporting=false"]
        start_daemon([str(master), *flags], _MASTER_PORT)
        # It evicts when it is nearly full.
        self._store = _open(1, (count * block_bytes * 5 // 4 // _SLAB_BYTES + 1) * _SLAB_BYTES)
        keys = contents.keys_of(count)
        for key in map(keys.__getitem__, contents.scattered(count)):
            _check(self._store.put(key.hex(), contents.block_for(key, block_bytes).tobytes()))

    def address(self) -> str:
        return ""  # The master knows it.


class Puller:
    def __init__(self, count: int, block_bytes: int) -> None:
        self._store = _open(2, lent_bytes=0)
        memory = mmap.mmap(-1, count * block_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        self._memory = np.frombuffer(memory, np.uint8).reshape(count, block_bytes)
        _check(self._store.register_buffer(self._memory.ctypes.data, len(memory)))

    def pull(self, peer: str, count: int) -> float:
        keys = [key.hex() for key in contents.keys_of(count)]
        places = [row.ctypes.data for row in self._memory[:count]]
        sizes = [self._memory.shape[1]] * count
        started_at = time.perf_counter()
        results = self._store.batch_get_into(keys, places, sizes)
        seconds = time.perf_counter() - started_at
        _check(min(0, *results))
        contents.check_and_spoil(self._memory, range(count))
        return seconds


def _open(number: int, lent_bytes: int) -> Any:
    store = import_module("mooncake.store").MooncakeDistributedStore()
    own, master = f"127.0.0.1:{_MASTER_PORT + number}", f"127.0.0.1:{_MASTER_PORT}"
    _check(store.setup(own, "P2PHANDSHAKE", lent_bytes, _SLAB_BYTES, "tcp", "", master))
    return store


def _check(status: int) -> None:
    if status:
        raise Failure(f"Mooncake failed with status {status}")
