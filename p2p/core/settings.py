"""Settings, under the same names for `Tier`, vLLM's `PeerTier` and the command."""

import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Literal

import msgspec

from p2p.core.sizes import parse_size

Seconds = Annotated[float, msgspec.Meta(gt=0, le=86_400)]
Count = Annotated[int, msgspec.Meta(ge=1)]

_LISTS = ("peers", "allow", "backends")
_PATHS = ("disk", "secret_file")
_SIZES = ("disk_capacity", "max_queued_bytes")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """docs/settings.md explains each of these."""

    listen: str = "127.0.0.1:0"
    advertise: str | None = None
    peers: str | tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    secret_file: str | Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] | None = None
    encrypt: bool = True
    stock_peers: bool = False
    data_port_offset: Annotated[int, msgspec.Meta(ge=1, le=32_000)] = 1000

    stall_timeout_s: Seconds = 0.75
    load_timeout_s: Seconds = 10.0
    handoff_timeout_s: Seconds = 30.0
    hold_timeout_s: Seconds = 60.0
    drain_timeout_s: Seconds = 5.0
    peer_timeout_s: Seconds = 10.0
    idle_timeout_s: Seconds = 300.0
    evacuate_timeout_s: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 20.0

    disk: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    disk_capacity: Count | None = None
    max_age_s: Annotated[float, msgspec.Meta(ge=1, le=1e9)] | None = None

    verify: bool = True
    allow_cma: bool = True
    backends: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] = ("UCX",)
    num_threads: Annotated[int, msgspec.Meta(ge=1, le=64)] = 2

    max_peers: Count = 128
    max_load_blocks: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 1 << 20
    max_queued_bytes: Count = 64 << 30

    prefill_tokens_per_s: Annotated[float, msgspec.Meta(gt=0)] | None = None
    failure_policy: Literal["recompute", "fail"] = "recompute"

    @classmethod
    def parse(cls, values: Mapping[str, object], also_known: Iterable[str] = ()) -> "Settings":
        """Check names and values. `also_known` are names that the caller handles itself."""
        for name in values:
            if name not in cls.__struct_fields__:
                known = [*cls.__struct_fields__, *also_known]
                nearest = get_close_matches(name, known, n=1, cutoff=0)[0]
                raise ValueError(f"unknown setting {name!r}; did you mean {nearest!r}?")
        values = {name: _from_text(name, _paths_as_text(name, v)) for name, v in values.items()}
        try:
            return msgspec.convert(values, cls, strict=False)
        except msgspec.ValidationError as error:
            problem, _, name = str(error).partition(" - at `$.")
            raise ValueError(f"bad setting {name.rstrip('`')!r}: {problem}") from None


def split_commas(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _from_text(name: str, value: object) -> object:
    """Lists and sizes as a flag has them, so that Python and JSON can have them so too."""
    if not isinstance(value, str):
        return value
    if name in _LISTS and "://" not in value:  # A URL's password may hold a comma.
        return split_commas(value)
    try:
        return parse_size(value) if name in _SIZES else value
    except ValueError as error:
        raise ValueError(f"bad setting {name!r}: {error}") from None


def _paths_as_text(name: str, value: object) -> object:
    """No shell has expanded a ~ that comes in JSON, in a unit file or after an equals sign."""
    if name in _PATHS and isinstance(value, list | tuple):
        return [_paths_as_text(name, each) for each in value]
    if name in _PATHS and isinstance(value, str | os.PathLike):
        return os.path.expanduser(value)  # noqa: PTH111  A `Path` would make "" into ".".
    return value
