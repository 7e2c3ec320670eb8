"""From the `kvpeer` entry of SGLang's extra config to one rank's tier."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE

from p2p import Layout, Settings
from p2p.interface import is_directory, parse_size
from tiering.host.client import refuse_node_settings
from tiering.node.parts import Parts
from tiering.sglang.ranks import Rank
from tiering.tier import DEFAULT_CAPACITY, Tier, attach
from transports.address import Address, nth_listener

DEFAULTS = {
    "listen": "127.0.0.1:5710",  # As in vLLM. Ranks could not find each other on free ports.
    "evacuate_timeout_s": 10,  # SGLang kills a scheduler 15 s after telling it to stop.
}
OWN_KEYS = ("attach", "capacity", "revision")
STAGED_BATCHES = 4  # Half of a pool is loaded ahead: one batch to copy out, and one on its way.


@dataclass(frozen=True)
class StorageConfig:
    attach: str | None
    revision: str | None
    capacity: int
    settings: Mapping[str, Any]

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> Self:
        if not extra_config.get("interface_v1"):
            raise ValueError('kvpeer needs "interface_v1": 1 in the extra config')
        for name in (*OWN_KEYS, *Settings.__struct_fields__):
            if name in extra_config:
                raise ValueError(f"{name!r} belongs inside the extra config's 'kvpeer' entry")
        entry = extra_config.get("kvpeer", {})
        if not isinstance(entry, Mapping):
            raise ValueError(f"the 'kvpeer' entry must be an object, not {entry!r}")
        given = {name: value for name, value in entry.items() if value is not None}
        path, revision = (_take_text(given, name) for name in ("attach", "revision"))
        if path:
            refuse_node_settings(given, also_known=["attach", "revision"])
        capacity = parse_size(given.pop("capacity", DEFAULT_CAPACITY))
        Settings.parse(given, also_known=OWN_KEYS)
        return cls(path, revision, capacity, DEFAULTS | given)

    def open_tier(self, layout: Layout, rank: Rank) -> Tier:
        if self.attach:
            return attach(layout, self.attach)
        if rank.count == 1:
            return Tier(layout, self.capacity, **self.settings)

        settings, capacity, parts = dict(self.settings), self.capacity, Parts()
        if not is_directory(Settings.parse(settings).peers):
            if not Address.parse(settings["listen"], default_port=0).port:
                raise ValueError("bad setting 'listen': several ranks need a port other than 0")
            parts = Parts(discovery=rank.open_discovery)
        for name in settings.keys() & {"listen", "advertise"}:
            settings[name] = nth_listener(settings[name], rank.index)
        if not rank.is_writer:  # Its pool only stages pages on their way from a writer's.
            capacity = min(capacity, STAGED_BATCHES * STORAGE_BATCH_SIZE * layout.block_bytes)
            settings["evacuate_timeout_s"] = 0
            settings.pop("disk", None)
            settings.pop("disk_capacity", None)
        elif "disk" in settings:
            settings["disk"] = str(Path(settings["disk"]) / f"rank-{rank.index}")
        return Tier(layout, capacity, parts=parts, **settings)


def _take_text(entry: dict[str, Any], name: str) -> str | None:
    value = entry.pop(name, None)
    if value == "" or not isinstance(value, str | None):
        raise ValueError(f"bad setting {name!r}: expected some text, not {value!r}")
    return value
