"""Our metrics, on vLLM's own `/metrics`. It takes changes, where a `Status` has totals."""

import math
import time
from collections import deque
from collections.abc import Callable

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.base import (
    OffloadingCounterMetadata,
    OffloadingGaugeMetadata,
    OffloadingHistogramMetadata,
    OffloadingMetricMetadata,
)

from p2p import Status
from p2p.interface import LOAD_SECONDS_BOUNDS, Timer
from tiering.metrics import METRICS, Histogram
from tiering.node.peering import Peering
from tiering.results import LoadResult

MAX_SERIES = 512  # vLLM never drops a series, and peers come and go.
# An engine has one model, whose id changes with its weights.
_SHOWN = [metric for metric in METRICS if "model" not in metric.labels]
FRESH_S = 0.02  # About one engine step. A status is taken no more often.


def definitions() -> dict[str, OffloadingMetricMetadata]:
    kinds = {"counter": OffloadingCounterMetadata, "gauge": OffloadingGaugeMetadata}
    return {
        metric.name: kinds[metric.kind](metric.help, metric.labels)
        if metric.kind in kinds
        else OffloadingHistogramMetadata(metric.help, metric.labels, LOAD_SECONDS_BOUNDS)
        for metric in _SHOWN
    }


class Stats:
    """The engine must not wait for a status, so the driver leaves one for its next step."""

    def __init__(self, peering: Peering, status: Callable[[], Status]) -> None:
        self._call, self._status = peering.driver.call, status
        self._timer = Timer(peering.context.clock)
        self._load_seconds: deque[float] = deque(maxlen=4096)
        self._latest: deque[Status] = deque(maxlen=1)
        self._asked_at = -math.inf
        self._told: dict[tuple[str, tuple[str, ...]], float] = {}
        peering.loader.on_result = self._load_ended

    def _load_ended(self, result: LoadResult) -> None:
        self._load_seconds.append(result.seconds)
        if not self._timer.is_set:
            self._timer.set_in(FRESH_S, self._refresh)

    def _refresh(self) -> None:
        self._latest.append(self._status())

    def changes(self) -> OffloadingConnectorStats | None:
        if (now := time.monotonic()) > self._asked_at + FRESH_S:
            self._asked_at = now
            self._call(self._refresh)
        if not self._latest:
            return None
        status, stats = self._latest.pop(), OffloadingConnectorStats()
        for metric in _SHOWN:
            for labels, value in metric.read(status).items():
                told = self._told.get((metric.name, labels))
                if isinstance(value, Histogram):
                    while self._load_seconds:
                        stats.observe_histogram(metric.name, self._load_seconds.popleft())
                elif value != told and (told is not None or len(self._told) < MAX_SERIES):
                    self._told[metric.name, labels] = value
                    if metric.kind == "counter":
                        stats.increase_counter(metric.name, value - (told or 0), labels)
                    else:
                        stats.set_gauge(metric.name, value, labels)
        return stats
