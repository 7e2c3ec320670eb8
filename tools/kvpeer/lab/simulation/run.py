"""One seed: random work under random faults, then calm, in which everything must recover."""

import itertools
import random
import traceback
from dataclasses import dataclass, replace

from kvpeer.lab.simulation import burst
from kvpeer.lab.simulation.engine import Engine
from kvpeer.lab.simulation.mischief import Mischief
from kvpeer.lab.simulation.network import Wires, address_of
from kvpeer.lab.simulation.timeline import Timeline, Violation
from kvpeer.lab.simulation.work import Work
from kvpeer.lab.simulation.world import World
from p2p.core.health import LAST_RETRY_S
from tiering import Layout, LoadResult, Reason

ACTIONS = 24
MISHAPS = 12
FAULT_FREE_SHARE = 0.1
ORDERED_SHARE = 0.2
GRANTING_SHARE = 0.35  # Of nodes, whose engines own their pools.
MANY_MODELS_SHARE = 0.4
BURST_EVERY = 100  # One seed in so many is a burst, which takes as long as twenty others.

# Slices and shares are sized in bytes, so only large blocks make a fetch take several of them.
_BLOCK_BYTES = (64, 64, 64 << 10, 64 << 10, 256 << 10)
_ONLY_AFTER_FAULTS = (Reason.STALLED, Reason.PEER_DOWN, Reason.TRANSFER_FAILED, Reason.CORRUPT)


@dataclass(frozen=True)
class SeedResult:
    seed: int
    violation: str | None
    timeline: Timeline


def run_seed(seed: int) -> SeedResult:
    dice = random.Random(seed)
    wires = Wires(
        frame_s=dice.choice([0.0002, 0.002, 0.008]),
        block_s=dice.choice([0.0001, 0.001, 0.004]),
        jitter=0.9,
        writes_need_target=dice.random() < 0.5,
        is_ordered=dice.random() < ORDERED_SHARE,
        hosts=seed % 4,
    )
    is_burst = seed % BURST_EVERY == BURST_EVERY - 1
    with World(burst.WIRES if is_burst else wires, dice.getrandbits(64)) as world:
        world.timeline.note("-", f"seed {seed}:", world.network.wires)
        try:
            if is_burst:
                burst.play(world)
            else:
                _Run(world).play()
        except Violation as violation:
            return SeedResult(seed, str(violation), world.timeline)
        except Exception as error:  # From a call that is made between steps.
            world.timeline.note("", "traceback", traceback.format_exc())
            return SeedResult(seed, f"an exception: {error!r}", world.timeline)
        return SeedResult(seed, None, world.timeline)


class _Run:
    def __init__(self, world: World) -> None:
        self._world, self._timeline = world, world.timeline
        self._dice = dice = world.dice
        # A peer that went silent has a tenth of this to show that it is back: two round trips.
        self._stall_s = max(dice.choice([0.25, 0.75]), 90 * world.network.wires.frame_s)
        self._names = "abcd"[: dice.randint(2, 4)]
        self._layout = Layout(dice.choice(_BLOCK_BYTES), "first", fields={"block_tokens": "16"})
        self._others: tuple[Layout, ...] = ()
        if dice.random() < MANY_MODELS_SHARE and not world.network.wires.is_ordered:
            sizes = [self._layout.block_bytes * eighths // 8 for eighths in (3, 5, 8)]
            self._others = tuple(
                replace(self._layout, block_bytes=size, fingerprint=str(size))
                for size in dice.sample(sizes, dice.randint(1, 2))
            )
        self._longest = dice.choice([6, 12, 20])
        self._max_peers = dice.choice([[128], [128], [128], [128, 2], [2, 1]])
        self._all_verify = dice.random() < 0.6

    def play(self) -> None:
        for name in self._names:
            slots = self._dice.choice(
                [self._longest * 2 // 3, self._longest * 3 // 2, self._longest * 3]
            )
            settings = self._settings()
            self._timeline.note(
                name, f"has {slots} slots of {self._layout.block_bytes} B", settings
            )
            grants_slots = self._dice.random() < GRANTING_SHARE
            self._world.start(name, slots, self._layout, grants_slots, self._others, **settings)
        if self._dice.random() < FAULT_FREE_SHARE:
            self._work(mischief=None)
            self._world.drain()
            self._check_nobody_was_blamed()
        else:
            self._work(Mischief(self._world, self._stall_s, may_lie=self._all_verify))
            self._world.drain()
            if self._world.network.wires.is_ordered:
                self._regroup()
        self._recover()

    def _settings(self) -> dict[str, object]:
        dice, stall_s = self._dice, self._stall_s
        return {
            "verify": self._all_verify or dice.random() < 0.3,
            "peers": dice.choice([(), tuple(map(address_of, self._names))]),
            "failure_policy": dice.choice(["recompute", "recompute", "fail"]),
            "max_peers": dice.choice(self._max_peers),
            "max_queued_bytes": self._layout.block_bytes * dice.choice([8, 1024, 1024, 1024]),
            "stall_timeout_s": stall_s,
            "load_timeout_s": stall_s * dice.choice([4, 12]),
            "handoff_timeout_s": stall_s * dice.choice([3, 8]),
            "hold_timeout_s": stall_s * dice.choice([2, 8]),
            "drain_timeout_s": stall_s * dice.choice([0.5, 2, 6]),
            "peer_timeout_s": stall_s * dice.choice([2, 12]),
            "idle_timeout_s": stall_s * dice.choice([4, 400, 400]),
        }

    def _work(self, mischief: Mischief | None) -> None:
        """Things happen in bursts, so that faults find transfers under way."""
        dice, span_s = self._dice, self._stall_s * self._dice.choice([1, 4, 12])
        terms = self._longest, self._stall_s / 2, dice.random() < 0.3
        works = [Work(self._world, *terms, model) for model in range(1 + len(self._others))]
        bursts = [span_s * dice.random() for _ in range(dice.randint(2, 10))]

        def moment() -> float:
            return dice.choice(bursts) + dice.choice([0.0, 0.005, 0.05]) * dice.random()

        for _ in range(ACTIONS):
            self._timeline.after(moment(), dice.choice(works).do_something)
        if mischief:
            for _ in range(MISHAPS):
                self._timeline.after(dice.choice([0.0, moment(), moment()]), mischief.do_something)
        self._timeline.run(span_s + self._stall_s * dice.choice([0.5, 4]))
        if mischief:
            self._timeline.note("-", "the faults stop")
            mischief.stop()
        self._timeline.run(self._stall_s * 20)  # For delayed faults and restarts, and late work.

    def _check_nobody_was_blamed(self) -> None:
        for engine in self._world.living():
            for load in engine.loads:
                result = load.result()
                is_stuck = result.reason is Reason.TIMEOUT and load in engine.patient_pulls
                if is_stuck or result.reason in _ONLY_AFTER_FAULTS:
                    raise Violation(f"{engine.name}: with no faults, a load ended with {result}")

    def _regroup(self) -> None:
        """A fault ends an ordered link for good, so its nodes start again as a new group."""
        for name, engine in list(self._world.engines.items()):
            self._world.kill(name)
            self._world.launch(engine.process.spec)

    def _recover(self) -> None:
        world = self._world
        # A peer that kept failing is skipped for a while, but no longer than this.
        forgiven_at = self._timeline.now + LAST_RETRY_S
        if self._dice.random() < 0.3:
            self._timeline.run(LAST_RETRY_S)
        model = self._dice.randint(0, len(self._others))
        engines = [engine.neighbours[model] for engine in world.engines.values()]
        for holder, client in itertools.permutations(engines, 2):
            result = self._fresh_load(holder, client)
            if result.reason is Reason.PEER_DOWN and self._timeline.now < forgiven_at:
                self._timeline.run(LAST_RETRY_S)
                result = self._fresh_load(holder, client)
            if result.reason is not Reason.COMPLETE:
                raise Violation(f"{client.name}: after the faults, a load ended with {result}")
        world.settle()

    def _fresh_load(self, holder: Engine, client: Engine) -> LoadResult:
        keys = [f"fresh-{holder.name}{client.name}.{at}".encode() for at in range(2)]
        holder.put(keys)
        client.tier.record_prefill(1, 1e6)  # So that it does not prefer to recompute.
        load = client.load(keys, holder.address)
        self._world.wait_for("a fresh load", load.done)
        self._world.drain()
        return load.result()
