"""What runs in most child processes: a stand-in for a serving engine, with one tier at a time.

It judges the tier by what an engine can see: the bytes in the pool, and the slots it can get.
"""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kvpeer.contents import block_for, put
from kvpeer.lab.chaos.blocks import BLOCK_BYTES, compare, wrong_bytes
from kvpeer.lab.chaos.rig import Rig
from kvpeer.lab.chaos.spy import Mishap, NixlSpy
from kvpeer.lab.chaos.tap import Fields
from kvpeer.lab.chaos.traffic import Totals, Traffic
from kvpeer.lab.chaos.watched import Watched
from tiering import (
    Blocks,
    Layout,
    Load,
    LoadResult,
    LookupResult,
    Offer,
    Ranks,
    Remote,
    Shard,
    Tier,
)
from transports.faults import Plan


@dataclass
class _Request:
    keys: list[bytes]
    load: Load
    started_at: float
    ended_at: list[float] = field(default_factory=list)  # One for each result.


@dataclass(frozen=True)
class CheckedLoad:
    result: LoadResult
    started_at: float  # On the monotonic clock, which all processes share.
    ended_at: float
    present: int  # The leading blocks that the pool really has.
    wrong: dict[bytes, int]


class Engine(Watched):
    def __init__(self) -> None:
        super().__init__()
        self._spy = NixlSpy()
        self._serials = itertools.count()

    def open(self, layout: Layout, slots: int, settings: dict[str, object]) -> str:
        """Returns the tier's address."""
        self._rig = rig = Rig()
        settings = {"evacuate_timeout_s": 0} | settings  # It may be closed beside frozen peers.
        self._tier = Tier(layout, (slots + 1) * layout.block_bytes, parts=rig.parts, **settings)
        rig.transport.add_spare_slots(self._tier.reserve([b"spare"]).slots)
        self._slots = slots
        self._known: set[bytes] = set()
        self._requests: dict[int, _Request] = {}
        self._offers: dict[str, Offer] = {}
        self._squatters: list[Blocks] = []
        self._spy.fired.clear()
        self._log.warnings, self._log.errors = [], []
        return self._tier.address

    def complaint_about(self, settings: dict[str, object]) -> str:
        """Why a tier will not start with these settings."""
        try:
            Tier(Layout(4096), 4096, parts=None, **settings).close()
        except ValueError as error:
            return str(error)
        return ""

    def close(self) -> None:
        """The engine then puts its memory to other use, here by zeroing it."""
        self._tier.close()
        self._tier.memory.fill(0)

    # What engines do

    def put(self, keys: list[bytes]) -> int:
        self._known.update(keys)
        return put(self._tier, keys)

    def clear(self) -> None:
        self._tier.clear()

    def load(self, keys: list[bytes], peers: Sequence[str] = (), at: float = 0.0) -> int:
        """Returns a number for the load. It starts no sooner than `at`."""
        time.sleep(max(0.0, at - time.monotonic()))
        return self._track(keys, time.monotonic(), self._tier.load(keys, peers))

    def lookup(self, keys: list[bytes], peer: str) -> LookupResult:
        return self._tier.lookup(keys, peer).result()

    def progress(self, load: int) -> int:
        return self._requests[load].load.progress

    def has_begun(self, load: int) -> bool:
        """Whether its first block is here, or never will be."""
        return bool(self._tier.match(self._requests[load].keys[:1])) or self.has_result(load)

    def has_result(self, load: int) -> bool:
        return bool(self._requests[load].ended_at)

    def is_retired(self, load: int) -> bool:
        return self._requests[load].load.wait_until_retired(0)

    def cancel(self, load: int) -> None:
        self._requests[load].load.cancel()

    def finish(self, load: int) -> CheckedLoad:
        """Check the blocks of a load that has its result, and then let go of them."""
        request, tier = self._requests[load], self._tier
        with request.load:
            found = tier.match(request.keys), wrong_bytes(tier, request.keys)
        tier.status()  # The tier's thread answers this only after it has taken the release.
        return CheckedLoad(request.load.result(), request.started_at, request.ended_at[0], *found)

    def offer(self, id: str, keys: list[bytes], cached: int = 0) -> Remote:
        """Begin an offer or add to it. The first `cached` blocks are in the pool already."""
        if id not in self._offers:
            self._offers[id] = self._tier.offer(id)
        self._known.update(keys)
        self._offers[id].add(keys, (block_for(key, BLOCK_BYTES) for key in keys[cached:]), cached)
        return self._offers[id].remote

    def seal(self, id: str) -> None:
        self._offers.pop(id).seal()

    def abort(self, id: str) -> None:
        self._offers.pop(id).abort()

    def claim(self, remote: Remote, keys: list[bytes]) -> int:
        return self._track(keys, time.monotonic(), self._tier.claim(remote, keys))

    def release(self, remote: Remote) -> None:
        self._tier.release(remote)

    def claim_replicated(self, producers: list[Remote], keys: list[bytes]) -> LoadResult | None:
        """Receive KV that every producer rank holds whole, as an engine of one rank."""
        self._known.update(Shard().keys(keys))
        with Ranks(self._tier, Shard()).claim(producers, keys) as load:
            return load.agree()

    def start_traffic(self, prompts: list[list[bytes]], seed: int, pause_s: float) -> None:
        self._known.update(*prompts)
        self._traffic = Traffic(self._tier, prompts, seed, pause_s)

    def stop_traffic(self) -> Totals:
        return self._traffic.stop()

    def squat(self) -> int:
        """Fill every slot that can be had with other prompts. Returns how many cannot be had."""
        wanted = self._slots - sum(map(len, self._squatters))
        keys = [b"squatter %d" % next(self._serials) for _ in range(wanted)]
        with self._tier.reserve(keys) as reservation:
            keys = keys[: len(reservation.slots)]
            for key, slot in zip(keys, reservation.slots, strict=True):
                self._tier.memory[slot] = block_for(key, self._tier.layout.block_bytes)
            reservation.commit()
            self._squatters.append(self._tier.get(keys))
        self._known.update(keys)
        return wanted - len(keys)

    def vacate(self) -> None:
        while self._squatters:
            self._squatters.pop().release()

    def _track(self, keys: list[bytes], started_at: float, load: Load) -> int:
        self._known.update(keys)
        request = _Request(keys, load, started_at)
        load.add_done_callback(lambda _: request.ended_at.append(time.monotonic()))
        self._requests[number := next(self._serials)] = request
        return number

    # Faults

    def inject(self, plan: Plan, mishaps: dict[Mishap, int]) -> None:
        """These replace the faults so far, and let stalled writes go unless they stall too."""
        self._spy.arm(mishaps)
        self._rig.link.set_plan(plan)
        self._rig.transport.set_plan(plan)

    def hold_lock(self, seconds: float) -> None:
        self._rig.lock_s = seconds

    def override(self, type: str, fields: Fields) -> None:
        self._rig.tap.overrides[type] = fields

    def withhold(self, type: str) -> None:
        self._rig.tap.withheld_types.add(type)

    def say(self, peer: str, message: Fields) -> None:
        self._rig.tap.say(peer, message)

    def replay(self) -> None:
        self._rig.tap.replay()

    def heal(self) -> None:
        self.inject(Plan(), {})
        self._rig.lock_s = 0.0
        self._rig.tap.overrides.pop("fetch", None)
        self._rig.tap.stop_withholding()

    # Evidence

    def audit(self) -> dict[bytes, int]:
        return wrong_bytes(self._tier, self._known)

    def compare(self, keys: list[bytes]) -> dict[bytes, int]:
        return compare(self._tier, keys)

    def nonzero_bytes(self) -> int:
        return int(np.count_nonzero(self._tier.memory))

    def said(self, type: str) -> list[Fields]:
        return self._rig.tap.said(type)

    def fired(self) -> Counter[str]:
        fired = self._spy.fired.copy()
        fired.update(self._rig.link.fired + self._rig.transport.fired)
        return fired

    def agents_opened(self) -> int:
        return self._spy.agents_opened

    def writes_posted(self) -> int:
        return self._spy.posts

    def paths(self) -> dict[str, str]:
        return {peer.address: peer.path for peer in self._tier.status().peers}

    def is_writing(self) -> bool:
        return bool(self._rig.transport.writes_under_way)

    def sessions(self) -> dict[str, str]:
        return {peer.address: peer.state for peer in self._tier.status().peers}

    def leftovers(self) -> dict[str, int]:
        """What an idle node must not have. The tier's own tables can only add to the charges."""
        tables = self._tier.status().tables
        del tables["taken_slots"]  # The spare slot is one.
        counts = tables | {"slots": self.squat(), "handles": self._spy.open_handles}
        return {name: count for name, count in counts.items() if count}

    def breaches(self) -> list[str]:
        found = super().breaches()
        if odd := [len(r.ended_at) for r in self._requests.values() if len(r.ended_at) != 1]:
            found.append(f"a load had {odd[0]} results")
        if count := self._rig.tap.rounds_ended_twice:
            found.append(f"{count} rounds were ended twice")
        return found
