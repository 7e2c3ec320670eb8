"""Images, video and audio. Placeholder tokens stand for them, so the ids do not say which."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel
from transformers.generation import utils as generation

from tiering.hf import UnsupportedCache

_PLACEHOLDERS = [
    f"{kind}_{suffix}"
    for kind in ("image", "video", "audio")
    for suffix in ("token_id", "token_index", "patch_id")
]
# The arguments that a model wants only beside their placeholders. Older releases have no list.
INPUTS = getattr(
    generation,
    "MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL",
    ("pixel_values", "pixel_values_videos", "input_features"),
)


class Media:
    """One model's placeholders, and the position offset that it may keep for a prompt with them.

    Models with multimodal RoPE keep that offset on themselves, as `rope_deltas`. Given a cache that
    is not empty, they take the last request's to be this one's.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        ids = (getattr(model.config, name, None) for name in _PLACEHOLDERS)
        self._placeholders = [id for id in ids if isinstance(id, int)]
        self.offset_owner: Any = next(
            (module for module in model.modules() if "rope_deltas" in vars(module)), None
        )
        self._used_offset: Any = None

    def span(self, tokens: NDArray[np.int64]) -> range:
        """From the first placeholder to the last."""
        found = np.flatnonzero(np.isin(tokens, self._placeholders))
        return range(found[0], found[-1] + 1) if len(found) else range(0)

    def named_by_keys(self, tokens: NDArray[np.int64], salt: str | bytes) -> NDArray[np.int64]:
        """Without a salt, every image of one size would have the same keys."""
        span = self.span(tokens)
        return tokens[: span.start] if span and not salt else tokens

    def forget_offset(self) -> None:
        """Makes `generate` work it out from its own arguments."""
        if self.offset_owner is not None:
            self.offset_owner.rope_deltas = None

    def offset_was_used(self, *_: object) -> None:
        self._used_offset = self.offset_owner.rope_deltas

    def check_offset(self, prompt: NDArray[np.int64], arguments: Mapping[str, Any]) -> None:
        """For the first call with a cache since `forget_offset`."""
        if self.offset_owner is None:
            return
        offset, has_media = self.offset_owner.rope_deltas, bool(self.span(prompt))
        if offset is not None and offset is self._used_offset and (has_media or offset.any()):
            raise UnsupportedCache(
                "this model keeps the positions of its last request in rope_deltas, and another "
                "has run since this cache was made; restore again just before generate"
            )
        is_given_media = any(len(arguments[name]) for name in given(arguments))
        is_taken_for_text = offset is not None and not offset.any() and not is_given_media
        if has_media and (arguments.get("position_ids") is None or is_taken_for_text):
            raise UnsupportedCache(
                "this model's positions depend on the sizes of the prompt's images; "
                "give generate everything that the processor returned, as after a miss"
            )


def given(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name in INPUTS if arguments.get(name) is not None]
