"""Our metrics, on vLLM's own `/metrics`. It takes changes, where a `Status` has totals."""

from collections import deque

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.base import (
    OffloadingCounterMetadata,
    OffloadingGaugeMetadata,
    OffloadingHistogramMetadata,
    OffloadingMetricMetadata,
)

from p2p.core.status import LOAD_SECONDS_BOUNDS, Status
from tiering.metrics import METRICS, Histogram

MAX_SERIES = 512  # vLLM never drops a series, and peers come and go.


def definitions() -> dict[str, OffloadingMetricMetadata]:
    kinds = {"counter": OffloadingCounterMetadata, "gauge": OffloadingGaugeMetadata}
    return {
        metric.name: kinds[metric.kind](metric.help, metric.labels)
        if metric.kind in kinds
        else OffloadingHistogramMetadata(metric.help, metric.labels, LOAD_SECONDS_BOUNDS)
        for metric in METRICS
    }


class Stats:
    def __init__(self) -> None:
        self.load_seconds: deque[float] = deque(maxlen=4096)  # The driver's thread appends to it.
        self._told: dict[tuple[str, tuple[str, ...]], float] = {}
        self._status: Status | None = None

    def changes(self, status: Status | None) -> OffloadingConnectorStats | None:
        if status is None or status is self._status:
            return None
        self._status, stats = status, OffloadingConnectorStats()
        for metric in METRICS:
            for labels, value in metric.read(status).items():
                told = self._told.get((metric.name, labels))
                if isinstance(value, Histogram):
                    while self.load_seconds:
                        stats.observe_histogram(metric.name, self.load_seconds.popleft())
                elif value != told and (told is not None or len(self._told) < MAX_SERIES):
                    self._told[metric.name, labels] = value
                    if metric.kind == "counter":
                        stats.increase_counter(metric.name, value - (told or 0), labels)
                    else:
                        stats.set_gauge(metric.name, value, labels)
        return stats
