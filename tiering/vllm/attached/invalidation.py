"""The `cpu.invalidate` hint, which vLLM's own pool would apply if this engine used it.

It names either the blocks that its request stores, or a lease that `cpu.retain` gave to the blocks
of earlier requests. Leases are noted only for this: the node alone decides what it keeps.
"""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm.v1.kv_offload.base import ReqContext
from vllm.v1.kv_offload.cpu.hints import CPUActions, parse_cpu_actions

from p2p.interface import MAX_KEYS


@dataclass
class _Lease:
    expires_at: float = 0.0
    keys: set[bytes] = field(default_factory=set)


class Leases:
    def __init__(self) -> None:
        self._leases: dict[str, _Lease] = {}  # The one renewed longest ago comes first.
        self._holders: Counter[bytes] = Counter()
        self._size = 0

    def invalidated(self, actions: CPUActions) -> list[bytes]:
        """Apply a new request's actions. Returns the keys to evict now."""
        if not (actions.invalidations or actions.releases or actions.invalidate_request):
            return []
        now = time.monotonic()
        for id in [id for id, lease in self._leases.items() if lease.expires_at <= now]:
            self._end(id)
        keys = [key for id in actions.invalidations for key in self._end(id)]
        for id in actions.releases:
            self._end(id)
        return self.unretained(keys)

    def unretained(self, keys: Iterable[bytes]) -> list[bytes]:
        return [key for key in keys if key not in self._holders]

    def retain(self, id: str, ttl_s: float, keys: Iterable[bytes]) -> None:
        if not (keys := set(keys)):
            return
        self._leases[id] = lease = self._leases.pop(id, _Lease())
        lease.expires_at = max(lease.expires_at, time.monotonic() + ttl_s)
        self._holders.update(new := keys - lease.keys)
        lease.keys |= new
        self._size += len(new)
        while self._size > MAX_KEYS:
            self._end(next(iter(self._leases)))

    def _end(self, id: str) -> set[bytes]:
        keys = self._leases.pop(id, _Lease()).keys
        self._size -= len(keys)
        for key in keys:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
        return keys


def actions_of(context: ReqContext) -> CPUActions:
    hints = context.kv_hints
    return CPUActions() if hints is None else parse_cpu_actions(hints, context.session_id)
