"""What an engine's weights are called in its keys, as they change.

The digest of what is in memory is best, since it does not matter how the weights got there. But it
depends on how ranks split them and how kernels pack them, and it may not cover them all. In those
cases their files name them, for as long as they are unchanged.
"""

import threading
from collections.abc import Collection, Sequence
from typing import NamedTuple

import psutil

from p2p.interface import digest, logger, printable
from tiering.identity.files import digest_weights, find_model
from tiering.identity.tensors import Sum

KNOWN_FILES_S = 0.1  # Enough for digests that are known already. Others are read as it serves.
# These loaders read the same tensors from the model's own files, at different speeds.
_PLAIN_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


class Checkpoints(NamedTuple):
    """Where an engine took its weights from."""

    models: Sequence[tuple[str, str | None]]  # The model and any draft, each with its revision.
    loaders: Collection[str]
    # An engine with equal KV could hold these weights as other bytes, so the files name them best.
    are_repacked: bool


class Weights:
    """One thread at a time may use it."""

    def __init__(self, first: Sum, checkpoints: Checkpoints, revision: str | None) -> None:
        self._first = self._live = first
        self._revision, self._is_as_loaded = revision, True
        self._of_files: str | None = None
        self._said: str | None = ""
        self._reader = threading.Thread(
            target=self._read, args=[checkpoints], name="kvpeer-digest", daemon=True
        )
        if checkpoints.are_repacked or first.unread:
            self._reader.start()
            self._reader.join(KNOWN_FILES_S)

    def observe(self, live: Sum, was_updated: bool) -> None:
        """`was_updated` says that the engine has run something that could have changed them."""
        may_be_hidden = live.unread and (was_updated or not self._is_as_loaded)
        self._live, self._is_as_loaded = live, live == self._first and not may_be_hidden

    @property
    def name(self) -> str | None:
        """None if nobody can tell which weights these are."""
        is_reading, live = self._reader.is_alive(), self._live
        if self._is_as_loaded and self._of_files:
            name: str | None = self._of_files
        elif not live.unread:
            name = live.digest
        elif is_reading:
            return None
        else:
            is_named = self._is_as_loaded and self._revision
            name = digest(f"{live.digest} {self._revision}") if is_named else None
        if name != self._said:
            self._said = name
            self._announce(name)
        return name

    def _read(self, checkpoints: Checkpoints) -> None:
        try:
            if others := [name for name in checkpoints.loaders if name not in _PLAIN_LOADERS]:
                raise OSError(f"the {others[0]} loader may take them from elsewhere")
            paths = [find_model(*model) for model in checkpoints.models]
            started_at = psutil.Process().create_time()
            self._of_files = digest(" ".join(digest_weights(p, started_at) for p in paths))
        except OSError as error:
            logger.info("the weights are not known by their files: %s", printable(str(error)))

    def _announce(self, name: str | None) -> None:
        if name is not None:
            logger.info("this engine shares the blocks of weights %s", name)
        elif self._is_as_loaded:
            logger.warning(
                "this engine shares nothing, since kvpeer has no files for its weights and %s: "
                "name them with 'revision'",
                self._live.unread,
            )
        else:
            logger.warning(
                "this engine shares nothing more, since its weights may have changed and kvpeer %s",
                self._live.unread,
            )


def checked_revision(revision: object) -> str | None:
    if revision == "" or not isinstance(revision, str | None):
        raise ValueError(f"bad setting 'revision': expected some text, not {revision!r}")
    return revision
