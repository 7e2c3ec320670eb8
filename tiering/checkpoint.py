"""Tells checkpoints apart without reading them whole, whichever engine loads them."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

# Training changes nearly every value of a tensor that it touches, so one page of each is plenty.
SAMPLE_BYTES = 4096
SAMPLES_PER_OPAQUE_FILE = 256
MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
READERS = 16  # On a network file system, the time goes in waiting for each read.

_OPAQUE_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors")
_COMPANIONS = ("*.py", "*processor_config.json")  # A hub commit covers these too.


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def identify_checkpoint(model: str, revision: str | None = None) -> str:
    """The commit of a hub model, or a digest of a local folder or file that ignores its path.

    A commit is exact and samples are not, so a hub model is never sampled to match a local copy.
    Nothing is downloaded. Raises `ValueError` if the weights cannot be found or read.
    """
    path = Path(model)
    if not path.exists():
        return f"commit {_hub_commit(model, revision)}"
    try:
        files = _files_of(path)
        with ThreadPoolExecutor(READERS) as readers:
            parts = [part for parts in readers.map(_sample, files) for part in parts]
    except OSError as error:
        raise ValueError(f"cannot read the weights in {model}: {error}") from None
    return f"sampled {hashlib.sha256(b''.join(sorted(parts))).hexdigest()[:16]}"


def _hub_commit(model: str, revision: str | None) -> str:
    commit = getattr(revision, "resolved", revision)  # huggingface_hub's `ResolvedRevision`.
    if commit and re.fullmatch("[0-9a-f]{40}", commit):
        return str(commit)
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(cached, str):
        raise ValueError(f"{model} is neither a local path nor in the hub's cache")
    return Path(cached).parent.name


def _files_of(path: Path) -> list[Path]:
    if path.is_file():
        return [path]

    def matching(*patterns: str) -> list[Path]:
        return [file for pattern in patterns for file in path.glob(pattern)]

    weights = matching("*.safetensors") or matching(*_OPAQUE_WEIGHTS)
    if not weights:
        raise ValueError(f"{path} holds no weights")
    return weights + matching(*_COMPANIONS)


def _sample(path: Path) -> list[bytes]:
    """A digest for each tensor, so that sharding makes no difference, or one for another file."""
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:

        def read(start: int, count: int) -> bytes:
            file.seek(start)
            return file.read(count)

        if path.suffix != ".safetensors":
            starts = range(0, size, max(SAMPLE_BYTES, size // SAMPLES_PER_OPAQUE_FILE))
            return [_digest(size, [read(start, SAMPLE_BYTES) for start in starts])]

        data_at = 8 + int.from_bytes(read(0, 8), "little")
        try:
            if data_at > min(size, MAX_HEADER_BYTES):
                raise ValueError("its header is too long")
            header = msgspec.json.decode(read(8, data_at - 8), type=dict[str, object])
            header.pop("__metadata__", None)
            tensors = msgspec.convert(header, dict[str, _Tensor])
            digests = []
            for name, tensor in tensors.items():
                start, end = (data_at + offset for offset in tensor.data_offsets)
                if not data_at <= start <= end <= size:
                    raise ValueError(f"{name!r} lies outside it")
                count = min(SAMPLE_BYTES, end - start)
                middle = read((start + end - count) // 2, count)
                digests.append(_digest(name, tensor.dtype, tensor.shape, middle))
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"{path} is not a complete safetensors file: {error}") from None
        return digests


def _digest(*values: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(values)).digest()
