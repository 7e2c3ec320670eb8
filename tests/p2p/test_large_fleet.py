"""A request costs the same in a fleet of any size. `pytest -s` prints the directory's figures."""

import random
from functools import partial
from statistics import mean

import pytest

from kvpeer.lab.simulation.process import Spec
from kvpeer.lab.simulation.world import SMALL_BLOCKS, World
from p2p.discovery.directory.directory import BATCH_EVERY_S, Directory
from tests.support.memory_database import MemoryDatabase

SYSTEM_PROMPT = [b"system.%d" % n for n in range(2)]
BLOCKS_PER_TURN = 3
TURNS = 3
ROUND_S = 0.5


class SimulatedDiscovery:
    """The production `Directory`, on the timeline in place of `RedisDiscovery`'s threads."""

    def __init__(self, timeline, store, peers, *, address, held_keys):
        self._timeline = timeline
        self._directory = Directory(store, address, held_keys)
        self._due_at = 0.0
        timeline.after(0.0, self._keep)

    def candidates(self, keys, reply):
        self._timeline.after(0.001, partial(reply, self._directory.candidates(keys, self._now)))

    def members(self):
        return []  # Or the simulator's look at each status would dial them.

    def stored(self, keys):
        self._note(keys, held=True)

    def evicted(self, keys):
        self._note(keys, held=False)

    def close(self):
        """Nodes here run to the end of the test."""

    @property
    def _now(self):
        return self._timeline.now

    def _note(self, keys, held):
        self._directory.note(keys, held, self._now)
        self._due_at = self._now

    def _keep(self):
        if self._now >= self._due_at:
            self._due_at = self._directory.tick(self._now)
        self._timeline.after(BATCH_EVERY_S, self._keep)


def serve_conversations(nodes):
    """As many conversations as nodes, behind a load balancer that picks a node at random."""
    with World() as world:
        timeline, dice = world.timeline, random.Random(0)
        store = MemoryDatabase(lambda: timeline.now)
        discovery = partial(SimulatedDiscovery, timeline, store)
        fleet = [
            world.launch(Spec(f"n{n}", 128, SMALL_BLOCKS, {}, discovery)) for n in range(nodes)
        ]
        prompts = [SYSTEM_PROMPT] * nodes
        fleet[0].put(SYSTEM_PROMPT)
        timeline.run(1.1)
        commands_before = store.commands

        def serve(engine, known, prompt):
            load = engine.load(prompt)

            def compute_the_rest(result):
                found.append(result.usable >= len(known))
                engine.put(prompt)
                load.release()

            load.add_done_callback(compute_the_rest)

        found = []
        for turn in range(TURNS):
            for n, known in enumerate(prompts):
                prompts[n] = known + [b"c%d.%d.%d" % (n, turn, b) for b in range(BLOCKS_PER_TURN)]
                request = partial(serve, dice.choice(fleet), known, prompts[n])
                timeline.after(dice.random() * ROUND_S / 2, request)
            timeline.run(ROUND_S)
        commands = store.commands - commands_before
        world.drain()

        requests = nodes * TURNS
        assert found == [True] * requests
        sessions = [len(engine.process.core.sessions.all()) for engine in fleet]
        figures = {
            "messages": sum(entry.verb.startswith("sends") for entry in timeline.entries)
            / requests,
            "commands": commands / requests,
            "sessions": mean(sessions),
            "most sessions": max(sessions),
        }
        print(nodes, "nodes:", {name: round(figure, 1) for name, figure in figures.items()})
        return figures


@pytest.mark.slow
def test_messages_and_sessions_do_not_grow_with_the_fleet():
    small, large = serve_conversations(32), serve_conversations(256)
    # A small fleet meets the same peers again a little more often, which saves some handshakes.
    for name in ("messages", "commands", "sessions"):
        assert large[name] < 1.25 * small[name], name
