"""Ten times the loads, claims, keys or gets should cost about ten times the CPU, in short steps.

A step is one turn of the driver's loop, during which the node answers nothing else. The longest of
all the repeats is given.
"""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

from kvpeer import contents
from kvpeer.child import Child
from kvpeer.console import Failure
from kvpeer.lab.bench.results import Options, Row, figure, timings
from p2p.threaded import ThreadedDriver
from tiering import Layout, Load, Parts, Reason, Remote, Tier

BLOCK_BYTES = 64  # So that the cost measured is not the copy's.
SHARED_BLOCKS, OWN_BLOCKS = 64, 8  # A system prompt, and a question.
LARGEST = {"loads": 4000, "claims": 1000, "keys": 1 << 20, "gets": 20_000}
FULL_SIZE_BYTES = 1 << 30  # With a smaller `--largest`, the counts shrink in proportion.
MOST_REPEATS = 3


class _TimedDriver(ThreadedDriver):
    """Python's collections run inside whichever thread allocates, so they are also timed apart."""

    longest_step_s = longest_work_s = _collecting_s = 0.0

    def step(self) -> float:
        began_at, self._collecting_s = time.thread_time(), 0.0
        step_at = super().step()
        took_s = time.thread_time() - began_at
        self.longest_step_s = max(self.longest_step_s, took_s)
        self.longest_work_s = max(self.longest_work_s, took_s - self._collecting_s)
        return step_at

    def on_collection(self, phase: str, _: object) -> None:
        if self.is_current_thread:
            self._collecting_s += time.thread_time() * (1 if phase == "stop" else -1)


def prompts_for(work: str, count: int) -> list[list[bytes]]:
    if work in ("keys", "gets"):
        return [contents.keys_of(count)]
    keys = contents.keys_of(SHARED_BLOCKS + count * OWN_BLOCKS)
    shared = keys[:SHARED_BLOCKS] if work == "loads" else []
    starts = range(SHARED_BLOCKS, len(keys), OWN_BLOCKS)
    return [shared + keys[start : start + OWN_BLOCKS] for start in starts]


class Side:
    """A node with default settings. Runs in a child."""

    def __init__(self, work: str, count: int) -> None:
        self._work, self._prompts = work, prompts_for(work, count)
        slots = count * (1 if len(self._prompts) == 1 else OWN_BLOCKS) + 2 * SHARED_BLOCKS
        self.tier = Tier(Layout(BLOCK_BYTES), slots * BLOCK_BYTES, parts=Parts(driver=self._open))
        self._loads: list[Load] = []
        self._began_at = 0.0

    def _open(self, *arguments: Any) -> _TimedDriver:
        self._driver = _TimedDriver(*arguments)
        return self._driver

    def address(self) -> str:
        return self.tier.address

    def fill(self) -> None:
        for keys in self._prompts:
            with self.tier.reserve(keys):
                pass

    def meet(self, peer: str) -> None:
        self.tier.lookup([], peer).result()

    def start_timing(self) -> None:
        gc.freeze()  # As `serve` and vLLM do after start-up. What the work itself makes is walked.
        gc.callbacks.append(self._driver.on_collection)
        self._driver.longest_step_s = self._driver.longest_work_s = 0.0
        self._began_at = time.process_time()

    def ask(self, peer: str, timeout_s: float | None = None) -> None:
        for number, keys in enumerate(self._prompts):
            if self._work == "claims":
                self._loads.append(self.tier.claim(Remote(peer, str(number)), keys))
            elif self._work == "gets":
                for key in keys:
                    self.tier.get([key]).release()
            else:
                self._loads.append(self.tier.load(keys, peer, timeout_s))

    def offer(self) -> None:
        """Once every claim is waiting."""
        while self.tier.status().tables["server_rounds"] < len(self._prompts):
            time.sleep(0.01)
        for number, keys in enumerate(self._prompts):
            with self.tier.offer(str(number)) as offer:
                offer.add(keys, [bytes(BLOCK_BYTES)] * len(keys))

    def finish(self) -> None:
        for load in self._loads:
            if (result := load.result()).reason is not Reason.COMPLETE:
                raise Failure(f"a load ended with {result.reason}: {result.detail}")
            load.release()

    def cost(self) -> tuple[float, float, float]:
        """Seconds of CPU: in all, and in the driver's longest step with and without collections."""
        driver = self._driver
        return time.process_time() - self._began_at, driver.longest_step_s, driver.longest_work_s


def exercise(work: str, server: Child, client: Child) -> dict[str, tuple[float, float, float]]:
    sides = {"client": client} if work == "gets" else {"client": client, "server": server}
    if work != "claims":
        (client if work == "gets" else server).call("fill")
    client.call("meet", address := server.call("address"))
    for side in sides.values():
        side.call("start_timing")
    client.call("ask", address)
    if work == "claims":
        server.call("offer")
    client.call("finish")
    return {name: side.call("cost") for name, side in sides.items()}


def index_bytes_per_key(count: int) -> float:
    """With the keys themselves, after the pool has turned over twice."""
    Tier(Layout(1), 1).close()  # Or its imports would be counted.
    tracemalloc.start()
    with Tier(Layout(1), count) as tier:
        for start in range(0, 3 * count, 100):
            with tier.reserve([n.to_bytes(36, "big") for n in range(start, start + 100)]):
                pass
        used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return used / count


def run(options: Options) -> Iterator[Row]:
    share = min(options.most_bytes / FULL_SIZE_BYTES, 1)
    for work, largest in LARGEST.items():
        most = max(int(largest * share), 10)
        costs: dict[int, list[dict[str, tuple[float, float, float]]]] = {most // 10: [], most: []}
        for _ in range(min(options.repeats, MOST_REPEATS)):
            for count, samples in costs.items():
                with Child(Side, work, count) as server, Child(Side, work, count) as client:
                    samples.append(exercise(work, server, client))
        for side in costs[most][0]:
            cpu = {f"{n:,}": [cost[side][0] for cost in samples] for n, samples in costs.items()}
            case = f"{work}: the {side}'s CPU"
            yield from timings("scale", case, cpu)
            few, many = map(statistics.median, cpu.values())
            yield figure("scale", case, "ten times as many", "x", many / few)
            for at, name in [(1, "longest step"), (2, "the same, less collections")]:
                longest_s = max(cost[side][at] for cost in costs[most])
                yield figure("scale", case, name, "ms", 1e3 * longest_s)
    count = max(int(200_000 * share), 2560)
    yield figure("scale", f"index of {count:,} keys", "each key", "B", index_bytes_per_key(count))
