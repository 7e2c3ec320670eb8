"""LMCache's two sides over TCP: a coordinator, and two servers that share peer to peer.

Each side is an engine, played by the client of LMCache's own benchmark. A load is timed until its
blocks are in the reader's server. A chunk is one block, and NIXL's thread is put to sleep.
"""

import sys
import time
import urllib.request
from importlib import import_module
from itertools import count as counter
from typing import Any

from kvpeer import contents
from kvpeer.console import Failure
from kvpeer.lab.bench.daemons import START_S, start_daemon
from kvpeer.lab.nixl_wrapper import set_sleeping

FORMS = {
    "LMCache, thread asleep": {
        "UCX_TLS": "tcp,self",
        "LMCACHE_LOG_LEVEL": "ERROR",
        "LMCACHE_DISABLE_BANNER": "1",
        "LMCACHE_TRACK_USAGE": "false",
    }
}
_TOKENS = 16  # In a block.
_HEAD_BYTES = 2 * _TOKENS * 128 * 2  # K and V, of 128 numbers of 2 bytes.
_COORDINATOR_PORT, _HOLDER_PORT, _PULLER_PORT = 20000, 20010, 20020
_LMCACHE = [sys.executable, "-m", __name__]
_BENCH = "lmcache.cli.commands.bench.server_bench"


class _Engine:
    def __init__(self, port: int, count: int, block_bytes: int) -> None:
        if block_bytes % _HEAD_BYTES:
            raise Failure(f"LMCache's blocks must be multiples of {_HEAD_BYTES} bytes")
        flags = f"""
            --host 127.0.0.1 --port {port} --http-port {port + 1} --prometheus-port {port + 2}
            --p2p-advertise-url 127.0.0.1:{port + 3} --chunk-size {_TOKENS} --null-block-id -1
            --l1-size-gb {(count * block_bytes * 1.2 // 2**26 + 1) / 16} --no-l1-use-lazy
            --l1-align-bytes {block_bytes} --eviction-policy LRU --eviction-trigger-watermark 0.99
            --coordinator-url http://127.0.0.1:{_COORDINATOR_PORT}
            --coordinator-advertise-ip 127.0.0.1 --coordinator-heartbeat-interval 2
        """
        start_daemon([*_LMCACHE, "server", *flags.split()], port + 1)
        shape = f"(2,{count},{_TOKENS},{block_bytes // _HEAD_BYTES},128):float16:1"
        config = import_module(f"{_BENCH}.config").BenchConfig(
            *(f"tcp://127.0.0.1:{port}", "", "cpu", "lmcache_driven", 1, False),
            *(count * _TOKENS, shape, count, _TOKENS),
            transfer_timeout_s=60,
        )
        client = import_module(f"{_BENCH}.client").ServerBenchClient
        self.client = client(config, lambda line: None, client_index=int(port == _HOLDER_PORT))
        self.client.start()
        self._count, self._numbers = count, counter(1)

    def request(self, count: int) -> Any:
        number, tokens = next(self._numbers), range(count * _TOKENS)
        return self.client.create_request(number, f"{id(self)}-{number}", "race", token_ids=tokens)

    def blocks(self, request: Any) -> list[Any]:
        [cache] = self.client._workers[0].buffers.kv_caches.values()
        halves = cache.numpy().view("uint8").reshape(2, self._count, -1)
        return [halves[:, slot] for slot in request.block_allocation.as_block_ids()[0]]


class Holder:
    def __init__(self, count: int, block_bytes: int) -> None:
        flags = f"--host 127.0.0.1 --port {_COORDINATOR_PORT} --chunk-size {_TOKENS}"
        start_daemon([*_LMCACHE, "coordinator", *flags.split()], _COORDINATOR_PORT)
        self._engine = engine = _Engine(_HOLDER_PORT, count, block_bytes)
        request = engine.request(count)
        for key, block in zip(contents.keys_of(count), engine.blocks(request), strict=True):
            block[:] = contents.block_for(key, block_bytes).reshape(block.shape)
        engine.client.lookup(request)
        if not engine.client.store(request, 0, count * _TOKENS).succeeded:
            raise Failure("LMCache did not store the blocks")
        engine.client.release_request(request)

    def address(self) -> str:
        return ""  # The coordinator knows it.


class Puller:
    def __init__(self, count: int, block_bytes: int) -> None:
        self._engine = _Engine(_PULLER_PORT, count, block_bytes)

    def pull(self, peer: str, count: int) -> float:
        give_up_at = time.monotonic() + START_S
        while (seconds := self._try_pull(count)) is None:  # The servers meet in their own time.
            if time.monotonic() > give_up_at:
                raise Failure("LMCache's servers did not share the blocks")
            time.sleep(0.5)
        return seconds

    def _try_pull(self, count: int) -> float | None:
        engine, client, tokens = self._engine, self._engine.client, count * _TOKENS
        request, make_key = engine.request(count), import_module(f"{_BENCH}.helpers")._make_key
        key = make_key(request.token_ids, request.request_id, start=0, end=tokens)
        started_at = time.perf_counter()
        client._req_client.lookup(key, 1).result(timeout=60)
        hits = client._req_client.wait_prefetch_status(request.request_id, 60.0).result(timeout=61)
        seconds = time.perf_counter() - started_at
        if hits == count:
            client.retrieve(request, 0, tokens)
            for key, block in zip(contents.keys_of(count), engine.blocks(request), strict=True):
                if block.tobytes() != contents.block_for(key, block.size).tobytes():
                    raise Failure("a block from LMCache has the wrong bytes")
                block[:] = 0
        client.release_request(request)
        url, kind = f"http://127.0.0.1:{_PULLER_PORT + 1}/cache/clear", "application/json"
        clear = urllib.request.Request(url, b'{"force": true}', {"Content-Type": kind})
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(clear).close()
        return seconds if hits == count else None


if __name__ == "__main__":
    main = import_module("lmcache.cli.main").main
    set_sleeping(True)
    sys.exit(main())
