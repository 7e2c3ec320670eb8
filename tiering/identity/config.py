"""Configs and flags as the fields of a layout, the same in every process."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from tiering.identity.files import digest_small, find_model

# Inference never reads these entries of a model's config, or engines replace them with their own.
# Any other might change the KV.
_INERT_ENTRIES = {
    *("transformers_version", "name_or_path", "dtype", "torch_dtype", "use_cache", "return_dict"),
    *("initializer_range", "id2label", "label2id", "problem_type", "chunk_size_feed_forward"),
    *("output_attentions", "output_hidden_states", "bos_token_id", "eos_token_id", "architectures"),
}


def entries(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """A config with its sub-configs flattened, so that a refusal can name one entry."""
    for name, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            yield from entries(value, f"{prefix}{name}.")
        elif not name.startswith("_") and name not in _INERT_ENTRIES and value is not None:
            yield prefix + name, plain(value)


def pick(source: object, *names: str) -> dict[str, object]:
    return {name: plain(getattr(source, name)) for name in names}


def plain(value: Any) -> object:
    """As JSON."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return pick(value, *(field.name for field in dataclasses.fields(value)))
    if hasattr(value, "to_dict"):
        return dict(entries(value.to_dict()))
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return str(value).partition(" at 0x")[0].removeprefix("torch.")


def files_beside(model: str, revision: str | None, pattern: str) -> str | None:
    """The digest of a model's own code or processors, or None if it has none on this machine."""
    try:
        files = list(find_model(model, revision).glob(pattern))
    except OSError:
        return None
    return digest_small(files) if files else None


def contents(path: str | None) -> str | None:
    """For a flag that names a small file, such as one of scales."""
    return digest_small([Path(path)]) if path else None
