"""Under vLLM's scheduler, against its stock tier, with idle engines and with busy ones.

A tier runs under vLLM's real pool, manager and polling thread, and is timed from the first `lookup`
to its job's result. `PeerConnector` has each node in a process of its own, and is timed until its
blocks are pinned. Nothing is copied to a device. The peer holds every block, so `PeerTier` trusts
the hint and does not ask first.

The baseline is stock with NIXL's progress thread asleep, since spinning costs it far more on a few
cores than on a large host. A busy engine runs 10 ms of Python in each step, on both sides.

The scheduler's CPU is what a load costs both engines on that thread or under its lock, from
`on_new_request` to `on_request_finished`. The longest call is CPU time too, in turns of its own.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from kvpeer.child import Child
from kvpeer.lab.bench.connector import STEP_TOKENS, AttachedHost, Node
from kvpeer.lab.bench.results import Headline, Options, Row, describe, take_turns, timings
from kvpeer.lab.bench.scheduler import BLOCK_TOKENS
from kvpeer.lab.vllm_host import PEER_TIER, STOCK, VllmHost

COUNTS = {32 << 10: (64, 1024, 8192), 2 << 20: (512,)}
VARIABLES: dict[str, dict[str, str]] = {"CMA": {}, "TCP": {"UCX_TLS": "tcp"}}
MOST_TIMED_TURNS = 3  # CPU time varies little.

BASELINE, CONNECTOR = "stock, thread asleep", "PeerConnector"
# A tier's entry in `secondary_tiers`, and whether stock's progress thread is put to sleep.
TIERS: dict[str, tuple[Mapping[str, object], bool]] = {
    "stock": (STOCK, False),
    BASELINE: (STOCK, True),
    "kvpeer": (PEER_TIER, False),
    "kvpeer, unverified": ({**PEER_TIER, "verify": False}, False),
}
HEADLINES = {CONNECTOR: "PeerConnector", "kvpeer": "PeerTier"}
# Whether the engines are busy, and whether they look every key up in each step of a load.
MANNERS = {"idle": (False, False), "busy": (True, False), "busy and rescanning": (True, True)}


class Cost(NamedTuple):
    seconds: float
    cpu_s: float  # On both schedulers' threads and under their locks.


class Pair:
    """A server and a client. Those that poll even when idle are stopped between turns."""

    def __init__(self, server: Child, client: Child, count: int, polls: bool) -> None:
        self._client, self._hosts = client, (server, client)
        self._pollers = self._hosts if polls else ()
        server.call("fill", count)
        self._peer = server.call("address")
        with self._turn():
            pass

    def pull(self, count: int, is_busy: bool, rescans: bool) -> Cost:
        with self._turn():
            self._each("set_busy", is_busy)
            self._each("take_cpu")
            seconds = self._client.call("load", self._peer, count, rescans)
            cpu_s = sum(self._each("take_cpu"))
            self._each("set_busy", False)
            self._client.call("check")
        return Cost(seconds, cpu_s)

    def longest_call(self, count: int) -> float:
        with self._turn():
            self._each("time_calls")
            self._client.call("load", self._peer, count, False)
            seconds = max(self._each("take_longest_call"))
            self._client.call("check")
        return seconds

    @contextmanager
    def _turn(self) -> Iterator[None]:
        for host in self._pollers:
            host.thaw()
        self._client.call("connect", self._peer)  # A stopped session may have timed out.
        yield
        for host in self._pollers:
            host.freeze()

    def _each(self, method: str, *arguments: object) -> list[float]:
        for host in self._hosts:
            host.begin(method, *arguments)
        return [host.finish() for host in self._hosts]


def run(options: Options) -> Iterator[Row | Headline]:
    names = [name for name in (*TIERS, CONNECTOR) if name == BASELINE or options.wants(name)]
    for block_bytes, counts in options.counts(COUNTS).items():
        for path in options.paths:
            with ExitStack() as stack:
                pairs = {}
                for name in names:
                    start = partial(_start_host, stack, name, path, counts[-1], block_bytes)
                    pairs[name] = Pair(start(), start(), counts[-1], polls=name in TIERS)
                for count in counts:
                    is_headline = (path, count) == (options.paths[0], counts[-1])
                    yield from _race(options, pairs, path, count, block_bytes, is_headline)


def _start_host(stack: ExitStack, name: str, path: str, count: int, block_bytes: int) -> Child:
    start = partial(Child, environment=VARIABLES[path])
    if name in TIERS:
        entry, sleeps = TIERS[name]
        return stack.enter_context(start(VllmHost, entry, count, block_bytes, sleeps))
    socket = Path(stack.enter_context(TemporaryDirectory())) / "node"
    # An engine takes a step's worth of slots ahead, but never as many as an eighth of the pool.
    slots = count + min(STEP_TOKENS // BLOCK_TOKENS, count // 8) + 1
    stack.enter_context(start(Node, socket, slots * block_bytes, {})).call("address")
    return stack.enter_context(start(AttachedHost, socket, block_bytes))


def _race(
    options: Options,
    pairs: dict[str, Pair],
    path: str,
    count: int,
    block_bytes: int,
    is_headline: bool,
) -> Iterator[Row | Headline]:
    shape = describe(count, block_bytes)
    headlined = HEADLINES if is_headline else {}
    for manner in MANNERS if is_headline else ["idle"]:
        pulls = {name: partial(pair.pull, count, *MANNERS[manner]) for name, pair in pairs.items()}
        costs = take_turns(pulls, options.repeats, warm_ups=int(manner == "idle"))
        case = f"{path}, {shape}, {manner}"
        seconds = {name: [cost.seconds for cost in costs[name]] for name in costs}
        for row in timings("vllm", case, seconds, BASELINE, count * block_bytes):
            yield row
            if row.contestant in headlined:
                yield Headline.speed(f"{headlined[row.contestant]}, {manner}", row, shape)
        cpu_s = {name: [cost.cpu_s for cost in costs[name]] for name in costs}
        for row in timings("vllm", f"{case}, scheduler's CPU", cpu_s, BASELINE):
            yield row
            if is_headline and row.contestant == CONNECTOR:
                yield Headline.cost(f"{CONNECTOR}'s scheduler, {manner}", row, "the CPU", shape)

    calls = {name: partial(pair.longest_call, count) for name, pair in pairs.items()}
    cpu_s = take_turns(calls, min(options.repeats, MOST_TIMED_TURNS), warm_ups=0)
    for row in timings("vllm", f"{path}, {shape}, idle, longest call", cpu_s, BASELINE):
        yield row
        if row.contestant in headlined:
            yield Headline.amount(f"{headlined[row.contestant]}'s longest call", row, shape)
