"""Keys from tokens. A key names a block and everything that the block's bytes depend on.

Keys outlive releases, in snapshots and on disks, so the bytes that are hashed here must never
change.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from p2p import Layout
from p2p.interface import LABEL_PREFIX, WEIGHTS_LABEL, masked, tenant_for

KEY_BYTES = 32  # Of a model's keys, which are SHA-256 digests.


class ArrayLike(Protocol):
    """A numpy array, or a tensor on any device."""

    def tolist(self) -> object: ...


TokenIds = Sequence[int] | ArrayLike


class TenantKeys(list[bytes]):
    """Keys that say whose they are, so that `kvpeer evict --salt` can find their blocks."""

    def __init__(self, keys: Iterable[bytes], tenant: int) -> None:
        super().__init__(keys)
        self.tenant = tenant

    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        return TenantKeys(found, self.tenant) if isinstance(at, slice) else found


def salted(keys: Iterable[bytes], salt: str | bytes | None) -> list[bytes]:
    """The same keys, as those of the tenant who has this salt. A slice of the list is too."""
    return TenantKeys(keys, tenant_for(salt)) if salt else list(keys)


def tenant_of(keys: object) -> int:
    return keys.tenant if isinstance(keys, TenantKeys) else 0


@dataclass(frozen=True)
class Model:
    """A model's identity. `fields` holds whatever else changes its KV, such as the dtype."""

    name: str
    block_bytes: int
    block_tokens: int
    fields: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a model's name must be non-empty text, not {self.name!r}")
        for name in ("block_bytes", "block_tokens"):
            size = getattr(self, name)
            if type(size) is not int or size < 1:
                raise ValueError(f"{name} must be a positive int, not {size!r}")
        for name, value in self.fields.items():
            if not isinstance(name, str) or not isinstance(value, str):
                raise ValueError(f"a model's fields must be text, not {name!r}: {value!r}")
            if name in ("model", "block_tokens"):
                raise ValueError(f"the field name {name!r} is reserved")
        object.__setattr__(self, "fields", dict(self.fields))  # The caller's dict may change.
        self.layout  # noqa: B018  It refuses fields that a handshake could not carry.

    @classmethod
    def from_layout(cls, layout: Layout) -> "Model":
        """The model that a peer or a snapshot describes."""
        fields = dict(layout.fields)
        name, block_tokens = fields.pop("model", ""), fields.pop("block_tokens", "")
        if not name or not block_tokens.isdecimal():
            raise ValueError("the layout does not name a model and its block_tokens")
        return cls(name, layout.block_bytes, int(block_tokens), fields)

    @property
    def layout(self) -> Layout:
        fields = {"model": self.name, "block_tokens": str(self.block_tokens), **self.fields}
        return Layout(self.block_bytes, fingerprint=self._digest()[:16].hex(), fields=fields)

    def keys(self, token_ids: TokenIds, salt: str | bytes = "") -> list[bytes]:
        """One 32-byte key for each full block. Tenants with different salts share no keys."""
        tokens = token_array(token_ids)
        if isinstance(salt, str):
            salt = salt.encode(errors="surrogatepass")
        # Each hash starts with a label and a digest of fixed size, so no two inputs collide.
        key = hashlib.sha256(b"kvpeer root\0" + self._digest() + salt).digest()
        keys = []
        for end in range(self.block_tokens, len(tokens) + 1, self.block_tokens):
            block = tokens[end - self.block_tokens : end].tobytes()
            key = hashlib.sha256(b"kvpeer block\0" + key + block).digest()
            keys.append(key)
        return salted(masked(keys, self.fields.get(WEIGHTS_LABEL, "")), salt)

    def _digest(self) -> bytes:
        fields = sorted(f for f in self.fields.items() if not f[0].startswith(LABEL_PREFIX))
        identity = [self.name, self.block_bytes, self.block_tokens, fields]
        text = json.dumps(identity, separators=(",", ":"))
        return hashlib.sha256(b"kvpeer model\0" + text.encode()).digest()


def token_array(token_ids: TokenIds) -> NDArray[np.int64]:
    """One prompt's ids as little-endian int64. A batch of one, as tokenizers give, is fine."""
    tokens = np.asarray(token_ids if isinstance(token_ids, Sequence) else token_ids.tolist())
    if tokens.ndim == 2 and len(tokens) == 1:
        tokens = tokens[0]
    if tokens.size and tokens.dtype.kind != "i":
        raise ValueError(f"token ids must be integers, not {tokens.dtype.name}")
    if tokens.ndim != 1:
        raise ValueError(f"expected the token ids of one prompt, not shape {tokens.shape}")
    return tokens.astype("<i8")
