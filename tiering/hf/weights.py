"""Which weights a transformers model has now. Training, loading and PEFT all change them in place.

Reading them all takes a pass, so that is done only when a cheap look shows a change.
"""

import secrets
import threading
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from p2p.interface import digest, table
from tiering.identity.config import entries, plain
from tiering.identity.tensors import sum_tensors

# Torch does not count a write through `.data`, so this many values of each tensor are compared too.
SAMPLES = 64

_WRAPPED = ("base_layer", "original_module")  # What PEFT calls a layer that it has wrapped.


def config_digest(model: PreTrainedModel) -> str:
    # `model.half()` rounds the RoPE tables too, which loading in float16 does not.
    tables = {str(buffer.dtype) for buffer in model.buffers() if buffer.is_floating_point()}
    return digest(table({**dict(entries(model.config.to_dict())), "(tables)": sorted(tables)}))


class ModelWeights:
    """Thread-safe."""

    def __init__(self, model: torch.nn.Module, revision: str | None) -> None:
        self._model, self._revision = model, revision
        self._base = next(m for m in model.modules() if isinstance(m, PreTrainedModel))
        self._lock = threading.Lock()
        self._adapted: list[Any] = []
        self._tensors: list[torch.Tensor] = []
        self._seen: tuple[object, ...] = ()
        self._pulse: object = None
        self._unread: list[int] = []  # The first versions of tensors that cannot be read.
        self._name = ""

    def name(self, closely: bool = True) -> str:
        """Without `closely`, it sees only what torch has counted, and changes of adapter."""
        with self._lock:
            if closely or self._take_pulse() != self._pulse:
                self._look()
            return self._name

    def _take_pulse(self) -> object:
        versions = [0 if tensor.is_inference() else tensor._version for tensor in self._tensors]
        return versions, list(map(_adapter_state, self._adapted))

    def _look(self) -> None:
        modules = list(_walk(self._model))
        self._adapted = [module for module in modules if _is_adapted(module)]
        owned = (t for m in modules for t in (*m._parameters.values(), *_kept_buffers(m).values()))
        self._tensors = [tensor for tensor in owned if tensor is not None and not tensor.is_meta]
        self._pulse = self._take_pulse()
        readable = [t.detach() for t in self._tensors if _is_plain(t)]
        places = [(id(tensor), tensor.dtype, tensor.shape) for tensor in self._tensors]
        addresses = [tensor.data_ptr() for tensor in readable]
        seen = self._pulse, places, addresses, _sample(readable), repr(vars(self._base.config))
        if seen != self._seen:
            self._name = self._read()
            self._seen = seen

    def _read(self) -> str:
        in_use = dict(_in_use(self._base, "")), config_digest(self._base)
        live = sum_tensors(in_use, on_device=False)
        if not live.unread:
            return live.digest
        if not self._revision:
            raise ValueError(f"kvpeer {live.unread}; name the weights with revision=")
        unread = [
            tensor._version for tensor in self._tensors if type(tensor.data) is not torch.Tensor
        ]
        self._unread = self._unread or unread
        changes = "" if unread == self._unread else secrets.token_hex()  # The revision is past.
        return digest(f"{live.digest} {self._revision} {changes}")


def _walk(root: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Several times faster than `modules`, which names each one."""
    stack = [root]
    while stack:
        yield (module := stack.pop())
        stack += [child for child in module._modules.values() if child is not None]


def _kept_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The others follow from the config, and a model may grow them as it runs."""
    unkept = module._non_persistent_buffers_set - {"inv_freq"}  # People edit it to stretch RoPE.
    return {name: buffer for name, buffer in module._buffers.items() if name not in unkept}


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor.data) is torch.Tensor and tensor.is_contiguous()


def _sample(tensors: list[torch.Tensor]) -> list[bytes]:
    """One copy for each device and dtype."""
    alike: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        step = tensor.numel() // SAMPLES | 1
        alike.setdefault((tensor.device, tensor.dtype), []).append(tensor.view(-1)[::step])
    return [torch.cat(parts).view(torch.uint8).cpu().numpy().tobytes() for parts in alike.values()]


def _in_use(module: Any, path: str) -> Iterator[tuple[str, object]]:
    """All that computes KV, under names that an adapter's own name makes no difference to."""
    own = {**module._parameters, **_kept_buffers(module)}
    yield from ((path + name, tensor) for name, tensor in own.items() if tensor is not None)
    by_adapter = getattr(type(module), "adapter_layer_names", ())
    if _is_adapted(module):
        by_adapter = (*by_adapter, "lora_dropout")
        applied, settings = _adapter_state(module)
        if settings:
            yield f"{path}(adapters)", repr(settings)
    for name, child in module._modules.items():
        if name in by_adapter:
            for index, adapter in enumerate(a for a in applied if a in child):
                part = child[adapter]
                is_module = isinstance(part, torch.nn.Module)
                yield f"{path}{name}.{index}", part.state_dict() if is_module else part
        elif child is not None:
            yield from _in_use(child, path if name in _WRAPPED else f"{path}{name}.")


def _adapter_state(layer: Any) -> tuple[list[str], list[object]]:
    """The adapters that a PEFT layer adds to its weights, and all else that it computes by."""
    merged, is_off = getattr(layer, "merged_adapters", ()), layer.disable_adapters
    applied = [] if is_off or merged else list(layer.active_adapters)
    tables = [(n, v) for n, v in vars(layer).items() if type(v) is dict and n[0] != "_"]
    settings: list[object] = [
        {name: plain(values[adapter]) for name, values in tables if adapter in values}
        for adapter in applied
    ]
    if is_off and merged:
        settings.append("it will unmerge")
    if layer._forward_pre_hooks:
        settings.append("this call names its own adapters")
    return applied, settings


def _is_adapted(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")
