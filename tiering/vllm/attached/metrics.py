"""This engine's own loads, on vLLM's `/metrics`. The node's figures are on the node's."""

from collections import deque

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.base import OffloadingGaugeMetadata, OffloadingMetricMetadata

from tiering.results import LoadResult
from tiering.vllm import stats

_LOADS, _SECONDS, _BLOCKS = "kvpeer_loads_total", "kvpeer_load_seconds", "kvpeer_blocks_total"
_ATTACHED = "kvpeer_attached"


def definitions() -> dict[str, OffloadingMetricMetadata]:
    everything = stats.definitions()
    attached = OffloadingGaugeMetadata("1 while this engine can use its host's node.")
    return {name: everything[name] for name in (_LOADS, _SECONDS, _BLOCKS)} | {_ATTACHED: attached}


class Metrics:
    def __init__(self) -> None:
        self.results: deque[LoadResult] = deque(maxlen=4096)  # Nobody reads them if stats are off.
        self._was_attached: bool | None = None

    def changes(self, is_attached: bool) -> OffloadingConnectorStats | None:
        if not self.results and is_attached == self._was_attached:
            return None
        self._was_attached, changes = is_attached, OffloadingConnectorStats()
        changes.set_gauge(_ATTACHED, int(is_attached))
        while self.results:
            result = self.results.popleft()
            changes.increase_counter(_LOADS, 1, (result.reason.value,))
            changes.increase_counter(_BLOCKS, result.fetched, ("received",))
            changes.observe_histogram(_SECONDS, result.seconds)
        return changes
