"""Runs scenarios one after another, and gives each a verdict."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Self

from kvpeer.console import Failure
from kvpeer.lab.chaos.blocks import LAYOUT
from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.scenario import Scenario
from kvpeer.lab.chaos.trial import Trial
from kvpeer.lab.chaos.usage import ANY, Usage

# The allocator keeps memory and mappings, but a closed tier has no use for anything else.
_KEPT_AFTER_CLOSING = Usage(memory_mib=ANY, mappings=ANY, descriptors=0, threads=0)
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for peer in self._spare:
            peer.kill()

    def run(self, scenario: Scenario) -> Report:
        started_at = time.monotonic()
        trial = Trial(self._take_peer, scenario.path, self._seed)
        found, passed = trial.findings, False
        try:
            with trial.cleanup:
                scenario.play(trial)
                trial.conclude()
                self._close_tiers(trial)
            passed = not (found.problems or found.wrong or found.leaks)
        except Failure as error:
            found.problems.append(str(error))
        finally:
            for peer in trial.peers:
                if passed and peer.is_alive and len(self._spare) < SPARE_PROCESSES:
                    self._spare.append(peer)
                else:
                    peer.kill()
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
        if peer.usage_when_closed is None:
            peer.start(LAYOUT, 1, {}).stop()  # Libraries set themselves up once.
            peer.usage_when_closed = peer.usage()
        return self._spare.pop()

    def _close_tiers(self, trial: Trial) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(Peer.stop, [peer for peer in trial.peers if peer.is_open]))
        for peer in trial.peers:
            if peer.is_alive and (before := peer.usage_when_closed):
                trial.count_leaks(partial(peer.growth, before, _KEPT_AFTER_CLOSING))
