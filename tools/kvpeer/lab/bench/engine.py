"""Through vLLM's tier interface, against its stock tier, with idle engines and with busy ones."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial

from kvpeer.child import Child
from kvpeer.lab.bench.results import Options, Row, describe, take_turns, timings
from kvpeer.lab.vllm_host import PEER_TIER, STOCK, VllmHost

COUNTS = {32 << 10: (64, 1024, 8192), 2 << 20: (512,)}
BUSY_FROM_BYTES = 256 << 20
PATHS: dict[str, dict[str, str]] = {"CMA": {}, "TCP": {"UCX_TLS": "tcp"}}

# A tier's entry in `secondary_tiers`, and whether stock's progress thread is put to sleep.
CONTESTANTS: dict[str, tuple[Mapping[str, object], bool]] = {
    "stock": (STOCK, False),
    "stock, thread asleep": (STOCK, True),
    "kvpeer": (PEER_TIER, False),
    "kvpeer, unverified": ({**PEER_TIER, "verify": False}, False),
}


class Pair:
    """A server and a client. They are stopped between turns, since even idle ones poll."""

    def __init__(self, server: Child, client: Child, count: int) -> None:
        self._client, self._hosts = client, (server, client)
        server.call("fill", count)
        self._peer = server.call("address")
        client.call("connect", self._peer)
        self.longest_calls: list[float] = []
        self._stop()

    def pull(self, count: int, is_busy: bool, rescans: bool) -> float:
        for host in self._hosts:
            host.thaw()
        self._client.call("connect", self._peer)  # A stopped session may have timed out.
        for host in self._hosts:
            host.call("set_busy", is_busy)
            host.call("take_longest_call")
        seconds: float = self._client.call("pull", self._peer, count, rescans)
        for host in self._hosts:
            host.call("set_busy", False)
        self.longest_calls.append(max(host.call("take_longest_call")[0] for host in self._hosts))
        self._stop()
        return seconds

    def _stop(self) -> None:
        for host in self._hosts:
            host.freeze()


def run(options: Options) -> Iterator[Row]:
    for block_bytes, counts in COUNTS.items():
        fitting = [count for count in counts if count * block_bytes <= options.most_bytes]
        for path in PATHS if fitting else ():
            with ExitStack() as stack:
                pairs = {}
                for name, (entry, sleeps) in CONTESTANTS.items():
                    host = (VllmHost, entry, max(fitting), block_bytes, sleeps)
                    server = stack.enter_context(Child(*host, environment=PATHS[path]))
                    client = stack.enter_context(Child(*host, environment=PATHS[path]))
                    pairs[name] = Pair(server, client, max(fitting))
                for count in fitting:
                    yield from _race(options, pairs, path, count, block_bytes)


def _race(
    options: Options, pairs: dict[str, Pair], path: str, count: int, block_bytes: int
) -> Iterator[Row]:
    engines = {"idle": (False, False)}
    if path == "CMA" and count * block_bytes >= min(BUSY_FROM_BYTES, options.most_bytes):
        engines |= {"busy": (True, False), "busy and rescanning": (True, True)}
    for engine, manner in engines.items():
        pulls = {name: partial(pair.pull, count, *manner) for name, pair in pairs.items()}
        seconds = take_turns(pulls, options.repeats, warm_ups=1)
        case = f"{path}, {describe(count, block_bytes)}, {engine}"
        yield from timings("vllm", case, seconds, "stock", count * block_bytes)
        if engine == "idle":
            calls = {name: pair.longest_calls[-options.repeats :] for name, pair in pairs.items()}
            yield from timings("vllm", f"{case}, longest call", calls)
