"""What two nodes must agree on for their blocks to be interchangeable."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec
from xxhash import xxh3_64_intdigest

# A field with a name like "config.*" is a `table`, and a mismatch names the entry that differs.
TABLE_SUFFIX = ".*"
# A field with such a name only describes, and is never compared.
LABEL_PREFIX = "label."
MODEL_LABEL = "label.model"  # The name that its engine was given.
WEIGHTS_LABEL = "label.weights"  # The digest that its latest engine's keys are `masked` with.
STOCK_LABEL = "label.stock_fingerprint"  # It holds that name, so it is for stock peers alone.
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

    @property
    def namespace(self) -> str:
        """The name under which nodes with this layout appear in a directory."""
        return f"{self.fingerprint}-{self.block_bytes}"

    @property
    def compared_fields(self) -> dict[str, str]:
        return {n: value for n, value in self.fields.items() if not n.startswith(LABEL_PREFIX)}

    @property
    def model_name(self) -> str:
        return self.fields.get(MODEL_LABEL) or self.fields.get("model", "")

    @property
    def weights(self) -> str:
        return self.fields.get(WEIGHTS_LABEL, "")

    def with_weights(self, weights: str) -> "Layout":
        return replace(self, fields={**self.fields, WEIGHTS_LABEL: weights})

    def unlabelled(self) -> "Layout":
        return replace(self, fields=self.compared_fields)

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
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def joined(self, other: "Layout") -> "Layout":
        """The layout of a store that holds blocks of both. Raises `ValueError` if they differ.

        A store passes blocks on as its own. So an empty fingerprint matches no other here, and the
        store states every field that any writer did, lest two that differ in one meet through it.
        """
        differences = self.differences(other)
        if self.fingerprint != other.fingerprint:
            differences["fingerprint"] = (self.fingerprint, other.fingerprint)
        if differences:
            raise ValueError(in_words(differences))
        return replace(other, fields={**other.fields, **self.fields})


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


# Until its first engine attaches, a node answers under this layout, which matches no other.
NO_MODEL = Layout(64, "none yet", "", {"model": "(no engine has attached)", "tokens_per_key": "1"})
