"""A client that keeps loading prompts, and checks every block that it gets."""

import random
import threading
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvpeer.lab.chaos.blocks import wrong_bytes
from tiering import Tier

CANCELLED_SHARE = 0.05
RESULT_GRACE_S = 30.0


@dataclass
class Tally:
    reasons: Counter[str] = field(default_factory=Counter)
    blocks: int = 0
    wrong: dict[bytes, int] = field(default_factory=dict)


class Traffic:
    def __init__(self, tier: Tier, prompts: list[list[bytes]], seed: int, pause_s: float) -> None:
        self._tier, self._prompts, self._pause_s = tier, prompts, pause_s
        self._random = random.Random(seed)
        self._stopping = threading.Event()
        self._tally: Future[Tally] = Future()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> Tally:
        self._stopping.set()
        return self._tally.result()

    def _run(self) -> None:
        tally = Tally()
        try:
            while not self._stopping.wait(self._pause_s):
                self._load(self._random.choice(self._prompts), tally)
        except Exception as error:
            self._tally.set_exception(error)
        else:
            self._tally.set_result(tally)

    def _load(self, keys: list[bytes], tally: Tally) -> None:
        tally.wrong |= wrong_bytes(self._tier, self._random.choice(self._prompts))  # Late writes.
        with self._tier.load(keys) as load:
            if self._random.random() < CANCELLED_SHARE:
                self._stopping.wait(self._random.uniform(0, 0.005))
                load.cancel()
            result = load.result(self._tier.settings.load_timeout_s + RESULT_GRACE_S)
            tally.wrong |= wrong_bytes(self._tier, keys)
        tally.reasons[result.reason.value] += 1
        tally.blocks += result.fetched
