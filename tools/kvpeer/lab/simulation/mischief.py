"""Random faults. A run draws a few kinds, so that rare kinds are not drowned out by the rest."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kvpeer.lab.simulation.engine import Engine
from kvpeer.lab.simulation.world import World
from transports.faults import Fault, Rule
from transports.faults.plan import FRAME_FAULTS

# Nothing but a checksum can find these, so they are left out when a node does not verify.
LIES = (Fault.LATE_DONE, Fault.FLIP_BIT, Fault.SWAP_BLOCKS, Fault.SKIP_WRITE)

_MESSAGE_TYPES = (
    *("connect", "connect_ack", "disconnect", "lookup", "lookup_resp", "fetch", "slice_done"),
    *("failing", "transfer_done", "abort_fetch", "abort_ack", "working", "release"),
)


class Mischief:
    def __init__(self, world: World, stall_timeout_s: float, may_lie: bool) -> None:
        self._world, self._dice = world, world.dice
        self._stall_timeout_s = stall_timeout_s
        self._specs = {name: engine.process.spec for name, engine in world.engines.items()}
        faults = [fault for fault in Fault if may_lie or fault not in LIES]
        self._faults = self._dice.sample(faults, self._dice.randint(1, 6))
        mishaps = [self._freeze, self._freeze, self._partition, self._cut, self._spoil_a_fence]
        mishaps += [self._kill, self._close, self._misconfigure]
        self._mishaps: list[Callable[[Engine], None]] = [self._inject, self._inject]
        self._mishaps += self._dice.sample(mishaps, self._dice.randint(0, 5))

    def do_something(self) -> None:
        engine = self._dice.choice(list(self._world.engines.values()))
        if engine.process.is_alive:
            self._dice.choice(self._mishaps)(engine)

    def stop(self) -> None:
        for a, b in itertools.combinations(self._world.engines, 2):
            self._world.network.heal(a, b)
        for engine in list(self._world.engines.values()):
            engine.process.resume()
            if engine.process.is_alive:
                engine.process.inject()
                engine.process.transport.fences_to_fail = 0

    def _while_s(self) -> float:
        """From far inside a stall timeout to past a drain timeout."""
        return self._stall_timeout_s * self._dice.choice([0.02, 0.5, 2, 8]) * self._dice.random()

    def _inject(self, engine: Engine) -> None:
        faults = self._dice.sample(self._faults, self._dice.randint(0, len(self._faults)))
        engine.process.inject(*map(self._rule, faults), seed=self._dice.getrandbits(32))

    def _rule(self, fault: Fault) -> Rule:
        dice, probability = self._dice, self._dice.choice([0.05, 0.2, 0.5, 1.0])
        is_aimed = fault in FRAME_FAULTS and dice.random() < 0.5
        block_bytes = next(iter(self._specs.values())).layout.block_bytes
        return Rule(
            fault,
            times=dice.choice([None, 1, 5]),
            probability=probability,
            message_type=dice.choice(_MESSAGE_TYPES) if is_aimed else None,
            delay_s=self._while_s(),
            bytes_per_s=block_bytes * dice.choice([3, 30, 300]) / self._stall_timeout_s,
        )

    def _freeze(self, engine: Engine) -> None:
        engine.process.freeze()
        self._world.timeline.after(self._while_s(), engine.process.resume)

    def _kill(self, engine: Engine) -> None:
        self._world.kill(engine.name)
        self._world.timeline.after(self._while_s(), partial(self._restart, engine))

    def _misconfigure(self, engine: Engine) -> None:
        """It comes back with another hash seed for a while, and then as it was."""
        spec = engine.process.spec
        self._world.kill(engine.name)
        self._world.launch(replace(spec, layout=replace(spec.layout, hash_seed="wrong")))
        self._world.timeline.after(self._while_s(), partial(self._reconfigure, engine.name))

    def _reconfigure(self, name: str) -> None:
        self._world.kill(name)
        self._world.launch(self._specs[name])

    def _spoil_a_fence(self, engine: Engine) -> None:
        engine.process.transport.fences_to_fail += 1

    def _close(self, engine: Engine) -> None:
        engine.process.later(0.0, engine.close)
        self._restart(engine)

    def _restart(self, engine: Engine) -> None:
        if engine.process.is_alive:
            self._world.timeline.after(self._while_s() + 0.01, partial(self._restart, engine))
        elif self._world.engines[engine.name] is engine:
            self._world.launch(self._specs[engine.name])

    def _partition(self, engine: Engine) -> None:
        network, other = self._world.network, self._other_than(engine)
        network.partition(engine.name, other)
        self._world.timeline.after(self._while_s(), partial(network.heal, engine.name, other))

    def _cut(self, engine: Engine) -> None:
        self._world.network.cut(engine.name, self._other_than(engine))

    def _other_than(self, engine: Engine) -> str:
        return self._dice.choice([name for name in self._world.engines if name != engine.name])
