"""Random work: what engines ask of their tiers."""

import itertools
from collections.abc import Callable
from functools import partial

from kvpeer.lab.simulation.attached import PassingEngine
from kvpeer.lab.simulation.engine import Engine
from kvpeer.lab.simulation.network import address_of, alias_of
from kvpeer.lab.simulation.world import World
from tiering import Load, Offer, Remote

PROMPTS = 5


class Work:
    def __init__(
        self, world: World, longest: int, pace_s: float, use_aliases: bool, model: int
    ) -> None:
        """Prompts have up to `longest` blocks. An engine's pauses last about `pace_s`."""
        self._world, self._dice, self._model = world, world.dice, model
        self._longest, self._pace_s, self._use_aliases = longest, pace_s, use_aliases
        self._serials = itertools.count()
        self._prompts: list[list[bytes]] = []
        for _ in range(PROMPTS):
            self._prompts.append(self._new_prompt())
        self._weights: dict[Callable[[Engine], None], float] = {
            self._put: 3,
            self._put_and_pull: 8,
            self._pull: 4,
            self._pull_twice: 2,
            self._hand_off: 5,
            self._look_up: 1,
            self._hold_blocks: 1,
            self._attach: 2,
            self._forget_a_prompt: 2,
            self._time_a_prefill: 0.2,
            Engine.clear: 0.7,
        }

    def do_something(self) -> None:
        [action] = self._dice.choices(list(self._weights), list(self._weights.values()))
        engine = self._engine()
        engine.process.later(0.0, partial(action, engine))

    # Choices

    def _engine(self, other_than: Engine | None = None) -> Engine:
        return self._dice.choice(
            [
                e.neighbours[self._model]
                for e in self._world.engines.values()
                if not _same(e, other_than)
            ]
        )

    def _dial(self, engine: Engine) -> str:
        by_alias = self._use_aliases and self._dice.random() < 0.3
        return alias_of(engine.name) if by_alias else address_of(engine.name)

    def _pause_s(self) -> float:
        """Often none at all, since that is where races are."""
        return self._dice.choice([0.0, 0.01, 0.1, 1.0, 3.0]) * self._pace_s * self._dice.random()

    def _new_prompt(self) -> list[bytes]:
        shared = self._prefix() if self._prompts and self._dice.random() < 0.4 else []
        serial, length = next(self._serials), self._dice.randint(1, self._longest)
        return shared + [b"p%d.%d" % (serial, at) for at in range(len(shared), length)]

    def _prefix(self, prompt: list[bytes] | None = None) -> list[bytes]:
        prompt = prompt or self._dice.choice(self._prompts)
        return prompt[: self._dice.choice([len(prompt), self._dice.randint(1, len(prompt))])]

    # Local work and pulls

    def _put(self, engine: Engine) -> None:
        engine.put(self._prefix())

    def _forget_a_prompt(self, engine: Engine) -> None:
        self._prompts[self._dice.randrange(PROMPTS)] = self._new_prompt()

    def _hold_blocks(self, engine: Engine) -> None:
        blocks = engine.tier.get(self._prefix())
        self._world.timeline.after(self._pause_s(), blocks.release)

    def _attach(self, engine: Engine) -> None:
        PassingEngine(engine, self._dice, self._pause_s, self._prefix())

    def _time_a_prefill(self, engine: Engine) -> None:
        engine.tier.record_prefill(1000, self._dice.choice([0.05, 5.0]))

    def _look_up(self, engine: Engine) -> None:
        engine.lookup(self._prefix(), self._dial(self._engine()))

    def _pull(self, engine: Engine, keys: list[bytes] | None = None) -> None:
        peers = [self._dial(self._engine()) for _ in range(self._dice.randrange(4))]
        self._load(engine, keys or self._prefix(), peers)

    def _put_and_pull(self, engine: Engine, keys: list[bytes] | None = None) -> None:
        keys = keys or self._new_prompt()
        holders = [self._engine(other_than=engine) for _ in range(self._dice.choice([1, 1, 2, 3]))]
        for holder in holders:
            holder.process.later(0.0, partial(holder.put, self._prefix(keys)))
        engine.process.later(0.0, partial(self._load, engine, keys, list(map(self._dial, holders))))

    def _pull_twice(self, engine: Engine) -> None:
        keys = self._new_prompt()
        self._put_and_pull(engine, keys)
        engine.process.later(self._pause_s() / 10, partial(self._pull, engine, self._prefix(keys)))

    def _load(self, engine: Engine, keys: list[bytes], peers: list[str]) -> None:
        timeout_s = self._pause_s() if self._dice.random() < 0.1 else None
        self._use(engine, engine.load(keys, *peers, timeout_s=timeout_s))

    def _use(self, engine: Engine, load: Load) -> None:
        process, name = engine.process, f"load {len(engine.loads)}"

        def give_up(verb: str, action: Callable[[], None]) -> None:
            process.note(verb, name)
            action()

        release: Callable[[], None] = partial(engine.release, load)
        if self._dice.random() < 0.2:
            verb, action = self._dice.choice([("cancels", load.cancel), ("drops", release)])
            process.later(self._pause_s() / 3, partial(give_up, verb, action))
        hold_s = self._pause_s()
        load.add_done_callback(lambda _: process.later(hold_s, release))

    # Hand-offs

    def _hand_off(self, producer: Engine) -> None:
        id, readers = f"h{self._model}.{next(self._serials)}", self._dice.choice([1, 1, 1, 2])
        keys = self._new_prompt() if self._dice.random() < 0.7 else self._prefix()
        if self._dice.random() < 0.95:
            producer.process.later(self._pause_s(), partial(self._offer, producer, id, keys))
        for reader in range(readers):
            consumer = self._engine(other_than=producer)
            remote = Remote(self._dial(producer), id, reader, readers)
            for _ in range(self._dice.choice([0, 1, 1, 1, 1, 2])):
                consume = partial(self._consume, consumer, remote, keys)
                consumer.process.later(self._pause_s(), consume)

    def _offer(self, producer: Engine, id: str, keys: list[bytes]) -> None:
        producer.process.note("offers", id)
        self._produce(producer, producer.tier.offer(id), keys, added=0)

    def _produce(self, producer: Engine, offer: Offer, keys: list[bytes], added: int) -> None:
        process, luck = producer.process, self._dice.random()
        if luck < 0.05:
            process.note("aborts", offer.remote.id)
            offer.abort()
        elif luck < 0.07:
            process.note("forgets", offer.remote.id)
        elif luck < 0.1 or added == len(keys):
            process.note("seals", offer.remote.id)
            offer.seal()
        else:
            added = self._dice.randint(added + 1, len(keys))
            producer.add(offer, keys[:added])
            consumer = self._engine(other_than=producer)
            if self._world.network.wires.is_ordered and self._dice.random() < 0.4:
                process.note(f"pushes {offer.remote.id} to", consumer.name)
                offer.push(self._dial(consumer))
            process.later(self._pause_s() / 3, partial(self._produce, producer, offer, keys, added))

    def _consume(self, consumer: Engine, remote: Remote, keys: list[bytes]) -> None:
        if self._dice.random() < 0.15:
            consumer.process.note("releases", remote.id)
            consumer.tier.release(remote)
        else:
            self._use(consumer, consumer.claim(remote, keys))


def _same(engine: Engine, other: Engine | None) -> bool:
    return other is not None and engine.name == other.name
