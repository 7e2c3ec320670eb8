"""A fleet under churn and random faults, for as long as is asked.

Eight clients load from three servers and two hosts' nodes. Each of those nodes has a disk, and
engines attached to it that load too. Writes and messages fail, and processes are frozen, reset or
killed and replaced. One of the nodes also stops gracefully, gives its blocks to the servers, and
starts again from its disk. `kvpeer chaos --help` says what it takes to pass.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from kvpeer.lab.chaos.blocks import only_wrong
from kvpeer.lab.chaos.flatness import History
from kvpeer.lab.chaos.machine import EngineProcess, Machine, NodeProcess
from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.process import Process
from kvpeer.lab.chaos.scenario import Scenario
from kvpeer.lab.chaos.trial import SHORT_STALL_S, TRIES, UNHURRIED, Trial
from kvpeer.lab.checks import PATIENCE_S, require, wait_for
from tiering import Reason
from transports.faults import Fault, Rule

SUMMARY = "Clients, attached engines, disks and evacuations, under churn and random faults."
CLIENTS, SERVERS = 8, 3
PROMPTS, PROMPT_BLOCKS = 12, 32
# A pool holds a third of the prompts and a disk two thirds, so both keep evicting.
POOL_SLOTS, DISK_SLOTS = 4 * PROMPT_BLOCKS, 8 * PROMPT_BLOCKS
TIMEOUTS: dict[str, Any] = {
    "stall_timeout_s": SHORT_STALL_S,
    "load_timeout_s": 10,
    "evacuate_timeout_s": 5,
}
PAUSE_BETWEEN_LOADS_S = 0.05
PAUSE_BETWEEN_FAULTS_S = 0.25

# Only a checksum shows that a write which was called done has yet to land. None is taken if the
# load is cancelled, and one passes if the slot last held that very block. Then no receiver
# could keep the bytes out. `write-lands-late/done` has the case that can be caught.
FAULTS = [fault for fault in Fault if fault is not Fault.LATE_DONE]


def soak(minutes: float) -> Scenario:
    return Scenario("soak", SUMMARY, lambda trial: _Soak(trial).run(60 * minutes))


class _Soak:
    """The last client, node and engine, and all servers but the first, come and go."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._random, self._findings = trial, trial.random, trial.findings
        self._prompts = [trial.prompt(blocks=PROMPT_BLOCKS) for _ in range(PROMPTS)]
        self._events: Counter[str] = Counter()
        self._loads: Counter[str] = Counter()
        self._attached_loads: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()

        self._machines = [
            trial.cleanup.enter_context(Machine(POOL_SLOTS, DISK_SLOTS)) for _ in range(2)
        ]
        # Servers take evacuations only from their peers, and each side needs the other's address.
        forerunner = self._machines[-1].start_node()
        peer = partial(trial.node, **TIMEOUTS)
        self._servers = [peer(peers=[forerunner.address()]) for _ in range(SERVERS)]
        forerunner.kill()
        holders = [server.address for server in self._servers]
        settings = UNHURRIED | TIMEOUTS | {"peers": tuple(holders)}
        self._nodes = [machine.start_node(**settings) for machine in self._machines]
        # The first and the last share the node that stays.
        self._engines = [self._machines[index].start_engine() for index in (0, 1, 0)]
        holders += [node.address() for node in self._nodes]
        self._clients = [
            peer(slots=POOL_SLOTS, peers=holders, allow_cma=index % 2 == 0)
            for index in range(CLIENTS)
        ]

    def run(self, seconds: float) -> None:
        for index in range(SERVERS):
            self._stock(index)
        for loader in self._loaders():
            self._start_traffic(loader)
        end_at = time.monotonic() + seconds
        odds: dict[Callable[[], None], int] = {
            self._inject: 20,
            self._heal: 12,
            self._freeze: 5,
            self._reset: 2,
            self._replace_server: 2,
            self._replace_client: 2,
            self._replace_engine: 2,
            self._replace_node: 1,
            self._evacuate: 2,
        }
        histories = {name: History() for name in self._long_lived()}

        def play(event: Callable[[], None]) -> None:
            event()
            self._events[event.__name__.lstrip("_")] += 1
            time.sleep(PAUSE_BETWEEN_FAULTS_S)
            for name, process in self._long_lived().items():
                histories[name].add(process.usage(), process.heap())

        # However short the run is, and whatever the dice say, everything happens once.
        wait_for("a load from a disk", self._engines[0].loads_from_disk)
        while not self._counts["evacuated_blocks"]:
            require(self._events["evacuate"] < TRIES, "no evacuation moved a block")
            play(self._evacuate)
        for event in odds:
            if event != self._evacuate:
                play(event)
        while time.monotonic() < end_at:
            play(*self._random.choices(list(odds), list(odds.values())))

        self._conclude(histories)

    def _loaders(self) -> list[Peer | EngineProcess]:
        return [*self._clients, *self._engines]

    def _long_lived(self) -> dict[str, Peer | NodeProcess | EngineProcess]:
        return {
            "server 0": self._servers[0],
            **{f"client {n}": client for n, client in enumerate(self._clients[:-1])},
            "node 0": self._nodes[0],
            **{f"attached engine {n}": engine for n, engine in enumerate(self._engines[:-1])},
        }

    def _stock(self, index: int) -> None:
        """Each prompt is on two servers."""
        for number, keys in enumerate(self._prompts):
            if number % SERVERS != index:
                self._servers[index].put(keys)

    def _start_traffic(self, loader: Peer | EngineProcess) -> None:
        loader.start_traffic(self._prompts, self._random.getrandbits(32), PAUSE_BETWEEN_LOADS_S)

    def _stop_traffic(self, loader: Peer | EngineProcess) -> None:
        totals = loader.stop_traffic()
        self._findings.wrong |= totals.wrong
        self._loads += totals.reasons
        self._counts += totals.counts
        if is_attached := isinstance(loader, EngineProcess):
            self._attached_loads += totals.reasons
        if totals.wrong:
            who = "an attached engine" if is_attached else "a client"
            self._findings.problems.append(f"{who} read wrong bytes in {sorted(totals.wrong)}")

    # Events

    def _any_peer(self) -> Peer:
        return self._random.choice(self._random.choice([self._servers, self._clients]))

    def _inject(self) -> None:
        rules = [
            Rule(fault, times=20, probability=0.1, delay_s=self._random.random(), bytes_per_s=2e7)
            for fault in self._random.sample(FAULTS, 3)
        ]
        self._trial.inject(self._any_peer(), *rules)

    def _heal(self) -> None:
        self._any_peer().heal()

    def _freeze(self) -> None:
        kinds: list[list[Process]] = [
            [*self._servers],
            [*self._clients],
            [*self._nodes, *self._engines],
        ]
        (process := self._random.choice(self._random.choice(kinds))).freeze()
        time.sleep(self._random.uniform(0, 2 * SHORT_STALL_S))
        process.thaw()

    def _reset(self) -> None:
        (peer := self._any_peer()).clear()
        if peer in self._servers:
            self._stock(self._servers.index(peer))

    def _replace_server(self) -> None:
        index = self._random.randrange(1, SERVERS)
        self._findings.problems += self._servers[index].breaches()
        self._servers[index] = self._trial.restart(self._servers[index])
        self._stock(index)

    def _replace_client(self) -> None:
        client = self._clients[-1]
        self._stop_traffic(client)  # Or what it has seen would die with it.
        self._findings.problems += client.breaches()
        client.load(self._random.choice(self._prompts))
        self._clients[-1] = self._trial.restart(client)
        self._start_traffic(self._clients[-1])

    def _replace_engine(self) -> None:
        """It dies with a load under way, blocks pinned and slots half filled."""
        engine, unfinished = self._engines[-1], self._trial.prompt(blocks=PROMPT_BLOCKS)
        self._stop_traffic(engine)
        self._findings.problems += engine.breaches()
        engine.begin_step(self._random.choice(self._prompts), unfinished)
        engine.begin_load(self._random.choice(self._prompts))
        engine.kill()
        self._engines[-1] = successor = self._machines[0].start_engine()
        self._start_traffic(successor)
        require(not self._engines[0].match(unfinished), "a half-filled block is served")

    def _replace_node(self) -> None:
        self._findings.problems += self._nodes[-1].breaches()
        self._nodes[-1].kill()
        self._nodes[-1] = self._machines[-1].start_node()

    def _evacuate(self) -> None:
        """The node stops with a prompt that nobody else has, which the servers must then hold."""
        keys = self._trial.prompt(blocks=PROMPT_BLOCKS)
        held, moved = self._nodes[-1].stop_with(keys)
        arrived: set[bytes] = set()
        for server in self._servers:
            compared = server.compare(keys)
            self._findings.wrong |= only_wrong(compared)
            arrived.update(compared)
        # Faults may cut an evacuation short, but then it must say so.
        require(moved.left or len(arrived) == held, f"{len(arrived)} of {held} arrived: {moved}")
        self._counts.update(evacuated_blocks=moved.copied, evacuated_blocks_checked=len(arrived))
        self._replace_node()

    # The verdict

    def _conclude(self, histories: dict[str, History]) -> None:
        for peer in (*self._servers, *self._clients):
            peer.heal()
        for loader in self._loaders():
            self._stop_traffic(loader)
        self._findings.figures |= {
            "loads": dict(self._loads),
            "attached_loads": dict(self._attached_loads),
            "events": dict(self._events),
            **dict(sorted(self._counts.items())),
        }
        for name, history in histories.items():
            self._findings.figures[name] = history.figures()
            self._findings.leaks.update(history.growth())
        for client in self._clients:
            self._findings.wrong |= client.audit()
            self._trial.fetch_works(self._servers[0], client)
        for engine in self._engines:
            self._attached_fetch_works(engine)
            self._findings.problems += engine.breaches()
        for node in self._nodes:
            self._trial.count_leaks(node.leftovers)
            self._findings.problems += node.breaches()

    def _attached_fetch_works(self, engine: EngineProcess) -> None:
        self._findings.wrong |= engine.audit([key for keys in self._prompts for key in keys])
        keys = self._trial.prompt(self._servers[0], blocks=POOL_SLOTS)  # It needs every slot.
        wait_for("a load to work", lambda: engine.load(keys) is Reason.COMPLETE, 2 * PATIENCE_S)
        self._findings.wrong |= engine.audit(keys)
