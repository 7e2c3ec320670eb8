"""This engine's own loads and gain, on vLLM's `/metrics`. The node's figures are on the node's."""

from collections import deque

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.base import OffloadingGaugeMetadata, OffloadingMetricMetadata

from tiering.loading.gain import Tally
from tiering.loading.policy import PrefillRate
from tiering.results import LoadResult
from tiering.vllm import stats

_LOADS, _SECONDS, _BLOCKS = "kvpeer_loads_total", "kvpeer_load_seconds", "kvpeer_blocks_total"
_BLOCKS_ASKED, _BLOCKS_FOUND = "kvpeer_blocks_asked_total", "kvpeer_blocks_found_total"
_TOKENS_ASKED, _TOKENS_FOUND = "kvpeer_tokens_asked_total", "kvpeer_tokens_found_total"
_SAVED = "kvpeer_prefill_seconds_saved_total"
_PROMPTS = "kvpeer_prompts_total"
_ATTACHED = "kvpeer_attached"


def definitions() -> dict[str, OffloadingMetricMetadata]:
    everything = stats.definitions()
    attached = OffloadingGaugeMetadata("1 while this engine can use its host's node.")
    gain = _BLOCKS_ASKED, _BLOCKS_FOUND, _TOKENS_ASKED, _TOKENS_FOUND, _SAVED, _PROMPTS
    return {name: everything[name] for name in (_LOADS, _SECONDS, _BLOCKS, *gain)} | {
        _ATTACHED: attached
    }


class Metrics:
    def __init__(self, rate: PrefillRate) -> None:
        self._rate, self.tally = rate, Tally(rate)  # Since the last `changes`.
        self.results: deque[LoadResult] = deque(maxlen=4096)  # Nobody reads them if stats are off.
        self._was_attached: bool | None = None

    def changes(self, is_attached: bool) -> OffloadingConnectorStats | None:
        gain = self.tally.gain()
        if not (self.results or gain.prompts) and is_attached == self._was_attached:
            return None
        self._was_attached, changes = is_attached, OffloadingConnectorStats()
        changes.set_gauge(_ATTACHED, int(is_attached))
        while self.results:
            result = self.results.popleft()
            changes.increase_counter(_LOADS, 1, (result.reason.value,))
            changes.increase_counter(_BLOCKS, result.fetched, ("received",))
            changes.observe_histogram(_SECONDS, result.seconds)
        self.tally = Tally(self._rate)
        changes.increase_counter(_BLOCKS_ASKED, gain.blocks_asked)
        changes.increase_counter(_TOKENS_ASKED, gain.tokens_asked)
        changes.increase_counter(_SAVED, gain.seconds_saved)
        for outcome, count in gain.prompts.items():
            changes.increase_counter(_PROMPTS, count, (outcome,))
        for source, blocks in gain.blocks_found.items():
            changes.increase_counter(_BLOCKS_FOUND, blocks, (source,))
            changes.increase_counter(_TOKENS_FOUND, gain.tokens_found[source], (source,))
        return changes
