"""What two nodes must agree on for their blocks to be interchangeable."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec
from xxhash import xxh3_64_intdigest

from transports.log import printable

# A field with a name like "config.*" is a `table`, and a mismatch names the entry that differs.
TABLE_SUFFIX = ".*"
# A field with such a name is left out of fingerprints and of keys.
LABEL_PREFIX = "label."
MODEL_LABEL = "label.model"  # The name that its engine was given.
WEIGHTS_LABEL = "label.weights"  # The digest that its keys are `masked` with. It is compared.
STOCK_LABEL = "label.stock_fingerprint"  # It holds that name, so it is for stock peers alone.
HASH_LABEL = "label.hash"  # The kind that vLLM makes its keys with.

ROOT_SUFFIX = b"root"  # After the first hash of a vLLM prompt, it makes the parent of its blocks.
ID_BYTES = 8
MAX_FIELDS, MAX_FIELD_CHARS = 64, 4096  # What a hello can carry.
MAX_READABLE_CHARS = 160  # Two such values fit one line of the log.


@dataclass(frozen=True)
class Layout:
    """An empty fingerprint, or a field that only one side states, matches anything."""

    block_bytes: int
    fingerprint: str = ""
    hash_seed: str = ""
    fields: Mapping[str, str] = field(default_factory=dict)  # Model, dtype and so on.

    def __post_init__(self) -> None:
        """A peer would drop a hello that it cannot read, and look frozen."""
        if len(self.fields) > MAX_FIELDS:
            raise ValueError(f"a layout has at most {MAX_FIELDS} fields, not {len(self.fields)}")
        own = {"fingerprint": self.fingerprint, "hash_seed": self.hash_seed}
        for name, value in [*self.fields.items(), *own.items()]:
            for text in (name, value):
                if not isinstance(text, str) or len(text) > MAX_FIELD_CHARS or _is_broken(text):
                    raise ValueError(
                        f"the field {name!r:.80} must be text of at most {MAX_FIELD_CHARS} "
                        "characters; give a digest of anything longer"
                    )

    @cached_property
    def id(self) -> bytes:
        """Names the model. Disks hold it, so what is hashed here must never change."""
        parts = self.block_bytes, self.fingerprint, self.hash_seed, self.weights
        return bytes.fromhex(digest(_as_json([*parts, self.compared_fields])))

    @property
    def short_id(self) -> str:
        return self.id[: ID_BYTES // 2].hex()

    @property
    def namespace(self) -> str:
        """What `--namespace` calls this model, whatever its weights."""
        return f"{self.fingerprint}-{self.block_bytes}"

    @property
    def compared_fields(self) -> dict[str, str]:
        return {
            name: value for name, value in self.fields.items() if not name.startswith(LABEL_PREFIX)
        }

    @property
    def block_tokens(self) -> int | None:
        stated = self.fields.get("block_tokens") or self.fields.get("tokens_per_key", "")
        return int(stated) if stated.isdecimal() else None

    @property
    def model_name(self) -> str:
        return self.fields.get(MODEL_LABEL) or self.fields.get("model", "")

    @property
    def title(self) -> str:
        """For the log."""
        return f"the model {self.short_id} {printable(self.model_name)}".rstrip()

    @property
    def weights(self) -> str:
        return self.fields.get(WEIGHTS_LABEL, "")

    def with_weights(self, weights: str) -> "Layout":
        return replace(self, fields={**self.fields, WEIGHTS_LABEL: weights})

    def for_stock(self) -> "Layout":
        """All that a stock peer can be told, or compared with."""
        fingerprint = self.fields.get(STOCK_LABEL, self.fingerprint)
        return Layout(self.block_bytes, fingerprint, self.hash_seed)

    def differences(self, other: "Layout") -> dict[str, tuple[object, object]]:
        """Our value and theirs for each thing that differs, the most telling first."""
        pairs: dict[str, tuple[object, object]] = {}
        for name, value in self.compared_fields.items():
            if (theirs := other.fields.get(name, value)) != value:
                pairs |= _differing_entries(name, value, theirs) or {name: (value, theirs)}
        pairs["block_bytes"] = (self.block_bytes, other.block_bytes)
        pairs["hash_seed"] = (self.hash_seed, other.hash_seed)
        if self.fingerprint and other.fingerprint:
            pairs["fingerprint"] = (self.fingerprint, other.fingerprint)
        if WEIGHTS_LABEL in self.fields and WEIGHTS_LABEL in other.fields:
            pairs["weights"] = (self.weights, other.weights)
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def nearest(self, others: Iterable["Layout"]) -> "Layout":
        """The first of those that differ from this one in the least."""
        return min(others, key=lambda other: len(self.differences(other)), default=NO_MODEL)


def masked(keys: Sequence[bytes], weights: str) -> list[bytes]:
    """Keys that only these weights have, from keys of tokens alone. Doing it again undoes it.

    That lets a stock peer, which knows only tokens, be served. Only the first 8 bytes change, since
    vLLM's KV events name a block by its last 8, which a router may compute for itself.
    """
    if not weights:
        return list(keys)
    mask = xxh3_64_intdigest(weights.encode())
    return [(int.from_bytes(key[:8]) ^ mask).to_bytes(8) + key[8:] for key in keys]


def in_words(differences: Mapping[str, tuple[object, object]]) -> str:
    pairs = differences.items()
    return "; ".join(f"{name} is {ours!r} here and {its!r} there" for name, (ours, its) in pairs)


def table(entries: Mapping[str, object]) -> str:
    """Many values as one field: a JSON object, with digests for what does not fit."""
    shown: dict[str, object] = {}
    for name, value in entries.items():
        if value is not None:
            text = _as_json(value)
            shown[name] = value if len(text) <= MAX_READABLE_CHARS else f"#{digest(text)}"
    if len(whole := _as_json(shown)) <= MAX_FIELD_CHARS:
        return whole
    rest, room = {}, MAX_FIELD_CHARS - 64  # Less what the entry for the rest needs.
    for name in sorted(shown):
        room -= len(_as_json({name: shown[name]}))
        if room < 0:
            rest[name] = shown.pop(name)
    return _as_json({**shown, "(the rest)": f"#{digest(_as_json(rest))}"})


def abridged(text: str) -> str:
    """Text of any length as a field's value."""
    if len(text) <= MAX_READABLE_CHARS:
        return text
    return f"{text[: MAX_READABLE_CHARS // 2]}...#{digest(text)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _is_broken(text: str) -> bool:
    return not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text)


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _differing_entries(name: str, *texts: str) -> dict[str, tuple[object, object]]:
    if name.endswith(TABLE_SUFFIX):
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            ours, theirs = (msgspec.json.decode(text, type=dict[str, object]) for text in texts)
            return {
                name.removesuffix("*") + entry: (ours.get(entry), theirs.get(entry))
                for entry in ours | theirs
                if ours.get(entry) != theirs.get(entry)
            }
    return {}


# What a node states while it holds no model. It matches no other.
NO_MODEL = Layout(64, "none yet", "", {"model": "(none yet)"})
