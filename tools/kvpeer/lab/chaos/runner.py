"""Runs scenarios one after another, and gives each a verdict."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Self

from kvpeer.console import Failure
from kvpeer.lab.chaos.peer import Breach, Peer
from kvpeer.lab.chaos.scenario import Scenario
from kvpeer.lab.chaos.trial import LAYOUT, Trial
from kvpeer.lab.chaos.usage import Usage

# The allocator keeps memory and mappings, but a closed tier has no use for anything else.
_KEPT_AFTER_CLOSING = Usage(memory_mib=1 << 30, mappings=1 << 30, descriptors=0, threads=0)
SPARE_PROCESSES = 5


@dataclass(frozen=True)
class Report:
    name: str
    passed: bool
    seconds: float
    fallback_s: float | None
    slots_back_s: float | None
    blocks_kept: int | None
    blocks_requested: int | None
    wrong_bytes: int
    leaks: dict[str, int]
    problems: list[str]
    figures: dict[str, object]


class Runner:
    """Starting a process takes longer than most scenarios, so those that pass hand theirs on."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._spare: list[Peer] = []
        self._unused: dict[Peer, Usage] = {}  # What each live process uses with no tier open.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for peer in [*self._spare, *self._unused]:
            peer.kill()

    def run(self, scenario: Scenario) -> Report:
        started_at = time.monotonic()
        trial = Trial(self._take_peer, scenario.allow_cma, self._seed)
        found = trial.findings
        try:
            with trial.cleanup:
                scenario.play(trial)
                trial.conclude()
                self._close_tiers(trial)
        except (Breach, Failure) as error:
            found.problems.append(str(error))
        passed = not (found.problems or found.wrong or found.leaks)
        for peer in trial.peers:
            if passed and peer.is_alive and len(self._spare) < SPARE_PROCESSES:
                self._spare.append(peer)
            else:
                peer.kill()
                self._unused.pop(peer, None)
        return Report(
            scenario.name,
            passed,
            time.monotonic() - started_at,
            found.fallback_s,
            found.slots_back_s,
            found.blocks_kept,
            found.blocks_requested,
            sum(found.wrong.values()),
            dict(found.leaks),
            found.problems,
            found.figures,
        )

    def _take_peer(self) -> Peer:
        if not self._spare:
            self._spare.append(Peer())
        peer = self._spare[-1]
        if peer not in self._unused:
            peer.start(LAYOUT, 1, {"allow_cma": False}).stop()  # Libraries set themselves up once.
            self._unused[peer] = peer.usage()
        return self._spare.pop()

    def _close_tiers(self, trial: Trial) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(Peer.stop, [peer for peer in trial.peers if peer.is_open]))
        for peer in trial.peers:
            if peer.is_alive and peer in self._unused:
                trial.count_leaks(partial(peer.growth, self._unused[peer], _KEPT_AFTER_CLOSING))
