"""A client that keeps loading prompts, and checks every block that it gets."""

import random
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvpeer.lab.chaos.blocks import compare, only_wrong
from tiering import Tier

CANCELLED_SHARE = 0.05
RESULT_GRACE_S = 30.0  # Past a load's deadline. A freeze or a busy machine takes far less.


@dataclass
class Totals:
    reasons: Counter[str] = field(default_factory=Counter)  # Of loads.
    counts: Counter[str] = field(default_factory=Counter)
    wrong: dict[bytes, int] = field(default_factory=dict)


class Traffic:
    def __init__(self, tier: Tier, prompts: list[list[bytes]], seed: int, pause_s: float) -> None:
        self.totals = Totals()
        self._tier, self._prompts, self._pause_s = tier, prompts, pause_s
        self._random = random.Random(seed)
        self._stopping = threading.Event()
        self._stopped: Future[Totals] = Future()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> Totals:
        self._stopping.set()
        return self._stopped.result()

    def _run(self) -> None:
        try:
            while not self._stopping.wait(self._pause_s):
                self._check(self._random.choice(self._prompts))  # For late writes.
                self._load(self._random.choice(self._prompts))
        except Exception as error:
            self._stopped.set_exception(error)
        else:
            self._stopped.set_result(self.totals)

    def _load(self, keys: list[bytes]) -> None:
        with self._tier.load(keys) as load:
            if self._random.random() < CANCELLED_SHARE:
                self._stopping.wait(self._random.uniform(0, 0.005))
                load.cancel()
            result = load.result(self._tier.settings.load_timeout_s + RESULT_GRACE_S)
            self._check(keys)
        self.totals.reasons[result.reason.value] += 1
        self.totals.counts.update(
            blocks=result.fetched,
            blocks_from_disk=result.from_disk,
            loads_from_disk=int(result.from_disk > 0),
        )

    def _check(self, keys: list[bytes]) -> None:
        compared = compare(self._tier, keys)
        self.totals.counts["blocks_checked"] += len(compared)
        self.totals.wrong |= only_wrong(compared)
