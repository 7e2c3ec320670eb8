"""Which of a node's models a command is about."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvpeer.console import Failure
from p2p import Layout, PeerInfo

MODELS_NAMED = 5  # They fit a line of an error.


@dataclass(frozen=True)
class Choice:
    """With neither flag, it is every model."""

    model: str | None = None  # An id, or a name that engines use.
    namespace: str | None = None
    reads_prompt: bool = False  # Then `model` names a tokenizer too, and may be a nameless one's.

    def __bool__(self) -> bool:
        return self.model is not None or self.namespace is not None

    def __contains__(self, layout: Layout) -> bool:
        if self.namespace not in (None, layout.namespace):
            return False
        if self.model is None or self.model.lower() in (layout.short_id, layout.id.hex()):
            return True
        if not layout.model_name:
            return self.reads_prompt
        named = Path(self.model)
        if self.reads_prompt and named.is_dir():
            named = named.resolve()
        # One model may be org/name on the hub and /models/name on a disk.
        return Path(layout.model_name).name.casefold() == named.name.casefold()

    def among(self, layouts: Iterable[Layout], holder: str) -> list[Layout]:
        """Each once. A name that fits nothing is most likely mistyped, and is a `Failure`."""
        held = list({layout.id: layout for layout in layouts}.values())
        chosen = [layout for layout in held if layout in self]
        if self.reads_prompt:
            chosen = [layout for layout in chosen if layout.model_name] or chosen
        if chosen or not self:
            return chosen
        names = [f"{each.model_name!r} ({each.short_id})" for each in held[:MODELS_NAMED]]
        has = ", ".join(names + ["more"] * (len(held) > MODELS_NAMED)) or "no model"
        raise Failure(f"{holder} serves {has}, not {self.model or self.namespace!r}")

    def held_by(self, nodes: Iterable[PeerInfo], holder: str) -> list[Layout]:
        return self.among((layout for node in nodes for layout in node.layouts), holder)
