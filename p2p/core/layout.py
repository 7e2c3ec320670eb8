"""What two nodes must agree on for their blocks to be interchangeable."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Layout:
    """An empty fingerprint, or a field that only one side states, matches anything."""

    block_bytes: int
    fingerprint: str = ""
    hash_seed: str = ""
    fields: Mapping[str, str] = field(default_factory=dict)  # Model, dtype and so on.

    @property
    def namespace(self) -> str:
        """The name under which nodes with this layout appear in a directory."""
        return f"{self.fingerprint}-{self.block_bytes}"

    def differences(self, other: "Layout") -> dict[str, tuple[object, object]]:
        """Our value and theirs for each thing that differs, the most telling first."""
        pairs: dict[str, tuple[object, object]] = {
            name: (value, other.fields[name])
            for name, value in self.fields.items()
            if name in other.fields
        }
        pairs["block_bytes"] = (self.block_bytes, other.block_bytes)
        pairs["hash_seed"] = (self.hash_seed, other.hash_seed)
        if self.fingerprint and other.fingerprint:
            pairs["fingerprint"] = (self.fingerprint, other.fingerprint)
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
