"""The digest of a checkpoint's files, which is the same wherever and however they are kept."""

import hashlib
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

FORMAT_VERSION = 1  # Of a `_Remembered`.
REMEMBERED_S = 90 * 86_400  # Or a trainer's checkpoints would leave a note each for ever.
READERS = min(len(os.sched_getaffinity(0)), 16)

_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors")

Stamp = tuple[int, int, int, int, int]


class _Remembered(msgspec.Struct):
    format: int
    stamp: Stamp
    sha256: str


def stamp(path: Path) -> Stamp:
    """It changes whenever the file does."""
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def find_model(model: str, revision: str | None = None) -> Path:
    """A local path, or the hub's cached copy. Nothing is downloaded. Raises `OSError`."""
    if Path(model).exists():
        return Path(model).absolute()
    from huggingface_hub import try_to_load_from_cache

    commit = getattr(revision, "resolved", revision)  # huggingface_hub's `ResolvedRevision`.
    with suppress(ValueError):  # It is no name of a repository.
        if isinstance(config := try_to_load_from_cache(model, "config.json", None, commit), str):
            return Path(config).parent
    raise FileNotFoundError("it is neither a local path nor in the hub's cache")


def digest_weights(model: Path, loaded_after: float) -> str:
    """Raises `OSError`, also if they may not be those that an engine began to load at that time."""
    files = [model] if model.is_file() else list(model.glob("*.safetensors"))
    files = files or [file for pattern in _OTHER_WEIGHTS for file in model.glob(pattern)]
    if not files:
        raise FileNotFoundError(f"{model} holds no weights")
    files += model.glob("*.index.json")  # It picks among them.
    with ThreadPoolExecutor(READERS, "kvpeer-digest") as readers:
        return _together(readers.map(partial(_sha256, loaded_after=loaded_after), files))


def digest_small(files: Iterable[Path]) -> str:
    return _together(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)


def _together(digests: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()[:16]


def _sha256(path: Path, loaded_after: float) -> str:
    blob, before = path.resolve(), stamp(path)
    # The hub's cache links to a file once it is whole, and names a large one by this digest.
    is_from_hub = path.is_symlink() and blob.parent.name == "blobs"
    if not (is_from_hub and blob.stat().st_mtime_ns <= path.lstat().st_mtime_ns):
        _require_older(path, loaded_after)
    elif re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kvpeer"
    note = cache / "sha256-{}-{}".format(*before)
    with suppress(OSError, msgspec.DecodeError):
        known = msgspec.json.decode(note.read_bytes(), type=_Remembered)
        if (known.format, known.stamp) == (FORMAT_VERSION, before):
            return known.sha256
    with path.open("rb", buffering=0) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stamp(path) != before:
        raise OSError(f"{path} changed while it was read")
    with suppress(OSError):  # It only saves time.
        cache.mkdir(0o700, parents=True, exist_ok=True)
        for old in cache.glob("sha256-*"):
            if old.stat().st_mtime < time.time() - REMEMBERED_S:
                old.unlink()
        note.write_bytes(msgspec.json.encode(_Remembered(FORMAT_VERSION, before, digest)))
    return digest


def _require_older(path: Path, began_at: float) -> None:
    """Or it may have been rewritten, or reached through a link or a folder that was swapped."""
    for step in {path, *path.parents, path.resolve(), *path.resolve().parents}:
        stat = step.lstat()
        # A folder's entries change both of its times, and moving it changes only one.
        has_new_entries = not step.is_symlink() and step.is_dir()
        if stat.st_ctime > began_at and not (has_new_entries and stat.st_ctime == stat.st_mtime):
            raise OSError(f"{step} has changed since the engine started")
