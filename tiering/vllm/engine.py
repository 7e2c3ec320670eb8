"""How a tier reaches the rest of vLLM, which hands it only a small part of the configuration.

vLLM keeps neither its configuration nor its engine in a global. But the engine's constructor
builds the tier, so both are among the callers' variables. They are found by type, not by name,
and only ever read.
"""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.base import OffloadingManager

from p2p.interface import logger
from tiering.vllm.weights import DEFAULT_VERSION, EngineState


def find_config() -> VllmConfig | None:
    config = _held_by_a_caller(VllmConfig)
    if config is None:
        logger.warning(
            "cannot reach vLLM's configuration: this node does not check that its peers have the "
            "same checkpoint, model config and quantization"
        )
    return config


def find_engine() -> "Engine":
    core = _held_by_a_caller(EngineCore)
    if core is None:
        logger.warning(
            "cannot reach vLLM's engine core: this node sees no weight version, and cannot tell a "
            "sleep from another reset"
        )
    return Engine(None if core is None else weakref.ref(core))


@dataclass(frozen=True)
class Engine:
    core: weakref.ref[Any] | None  # Weak, so that a tier never keeps a model in memory.

    def state(self) -> EngineState:
        """Call under the tiering manager's lock."""
        core = self.core() if self.core else None
        scheduler = getattr(core, "scheduler", None)  # Tiers are polled before it is assigned.
        if core is None or scheduler is None:
            return EngineState(DEFAULT_VERSION)
        return EngineState(
            core.get_weight_version(),
            is_working=scheduler.has_unfinished_requests(),
            holds_blocks=scheduler.kv_cache_manager.usage > 0,
            is_paused=core.is_scheduler_paused(),
            is_asleep=core.model_executor.is_sleeping,
        )

    def delay_drain(self, manager: OffloadingManager, is_needed: Callable[[], bool]) -> None:
        """Keep a draining engine alive for as long as `is_needed`.

        A drain ends when the manager has no work, and the manager never asks a tier that its own
        thread polls. So we add to its answer, but only in a drain: an engine with work never rests.
        """
        has_work = manager.has_pending_work
        manager.has_pending_work = lambda: has_work() or (self._is_draining() and is_needed())

    def _is_draining(self) -> bool:
        core = self.core() if self.core else None
        if core is None or not hasattr(core, "is_running"):  # One inside a program never drains.
            return False
        return not core.is_running() and core.vllm_config.shutdown_timeout > 0


def _held_by_a_caller(kind: type) -> Any:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), kind):  # `isinstance` would wake lazy proxies.
                return value
    return None
