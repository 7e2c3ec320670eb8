"""Eight clients and three servers under churn and random faults, for as long as is asked."""

import time
from collections import Counter
from functools import partial
from statistics import median_low

from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.scenario import Scenario
from kvpeer.lab.chaos.trial import BLOCKS, SHORT_STALL_S, Trial, require
from kvpeer.lab.chaos.usage import Usage
from transports.faults import Fault, Rule

CLIENTS = 8
SERVERS = 3
PROMPTS = 12
PAUSE_BETWEEN_LOADS_S = 0.05
PAUSE_BETWEEN_FAULTS_S = 0.25

# Agents and connections come and go, so a flat line still wobbles by about this much.
# Mappings are left out: each fence keeps one, which `hundred-fences` bounds.
WOBBLE = Usage(memory_mib=24, mappings=1 << 30, descriptors=32, threads=4)


def soak(minutes: float) -> Scenario:
    return Scenario("soak", __doc__, lambda trial: _Soak(trial).run(60 * minutes))


class _Soak:
    """The last client and all servers but the first get killed. The rest must stay flat."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._random = trial, trial.random
        node = partial(trial.node, stall_timeout_s=SHORT_STALL_S, load_timeout_s=10)
        self._servers = [node() for _ in range(SERVERS)]
        self._prompts = [trial.prompt(blocks=BLOCKS // 4) for _ in range(PROMPTS)]
        peers = [server.address for server in self._servers]
        self._clients = [
            node(slots=BLOCKS, peers=peers, allow_cma=index % 2 == 0) for index in range(CLIENTS)
        ]
        self._events: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()
        self._blocks = 0

    def run(self, seconds: float) -> None:
        for index in range(SERVERS):
            self._stock(index)
        for client in self._clients:
            self._start_traffic(client)
        watched = {"server 0": self._servers[0]}
        watched |= {f"client {index}": peer for index, peer in enumerate(self._clients[:-1])}
        samples: dict[str, list[Usage]] = {name: [] for name in watched}
        odds = {self._inject: 10, self._heal: 6, self._freeze: 2, self._reset: 1}
        odds |= {self._replace_server: 1, self._replace_client: 1}

        end_at = time.monotonic() + seconds
        while time.monotonic() < end_at or self._events.total() < 4:
            [event] = self._random.choices(list(odds), list(odds.values()))
            event()
            self._events[event.__name__.lstrip("_")] += 1
            time.sleep(PAUSE_BETWEEN_FAULTS_S)
            for name, peer in watched.items():
                samples[name].append(peer.usage())

        for peer in (*self._servers, *self._clients):
            peer.heal()
        for client in self._clients:
            self._stop_traffic(client)
        figures = self._trial.findings.figures
        figures |= {
            "loads": dict(self._reasons),
            "events": dict(self._events),
            "blocks": self._blocks,
        }
        for name, history in samples.items():
            self._judge_flatness(name, history)
        require(self._blocks, "no block was ever loaded")
        for client in self._clients:
            self._trial.findings.wrong |= client.audit()
            self._trial.fetch_works(self._servers[0], client)

    def _judge_flatness(self, name: str, history: list[Usage]) -> None:
        """The first quarter is for warming up. The second is compared with the last."""
        quarter = len(history) // 4
        early, late = _typical(history[quarter : 2 * quarter]), _typical(history[-quarter:])
        self._trial.findings.figures[name] = {"before": early._asdict(), "after": late._asdict()}
        self._trial.findings.leaks.update(late.growth(early, WOBBLE))

    def _stock(self, index: int) -> None:
        """Each prompt has two holders."""
        for number, keys in enumerate(self._prompts):
            if number % SERVERS != index:
                self._servers[index].put(keys)

    def _start_traffic(self, client: Peer) -> None:
        client.start_traffic(self._prompts, self._random.getrandbits(32), PAUSE_BETWEEN_LOADS_S)

    def _stop_traffic(self, client: Peer) -> None:
        tally = client.stop_traffic()
        self._trial.findings.wrong |= tally.wrong
        self._reasons += tally.reasons
        self._blocks += tally.blocks

    def _anyone(self) -> Peer:
        return self._random.choice(self._random.choice([self._servers, self._clients]))

    def _inject(self) -> None:
        rules = [
            Rule(fault, times=20, probability=0.1, delay_s=self._random.random(), bytes_per_s=2e7)
            for fault in self._random.sample(list(Fault), 3)
        ]
        self._trial.inject(self._anyone(), *rules)

    def _heal(self) -> None:
        self._anyone().heal()

    def _freeze(self) -> None:
        (peer := self._anyone()).freeze()
        time.sleep(self._random.uniform(0, 2 * SHORT_STALL_S))
        peer.thaw()

    def _reset(self) -> None:
        (peer := self._anyone()).clear()
        if peer in self._servers:
            self._stock(self._servers.index(peer))

    def _replace_server(self) -> None:
        index = self._random.randrange(1, SERVERS)
        self._trial.findings.problems += self._servers[index].breaches()
        self._servers[index] = self._trial.restart(self._servers[index])
        self._stock(index)

    def _replace_client(self) -> None:
        client = self._clients[-1]
        self._stop_traffic(client)  # Or what it has seen would die with it.
        self._trial.findings.problems += client.breaches()
        client.load(self._random.choice(self._prompts))
        self._clients[-1] = self._trial.restart(client)
        self._start_traffic(self._clients[-1])


def _typical(samples: list[Usage]) -> Usage:
    return Usage(*map(median_low, zip(*samples, strict=True)))
