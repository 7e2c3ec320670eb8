"""The digest of weights as they are in memory, in one pass over every byte."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import xxhash

PIECE_BYTES = 16 << 20  # A device needs five times this while it folds one.
ROW_WORDS = 4096


class Sum(NamedTuple):
    digest: str
    unread: str = ""  # Which of the weights the digest does not cover, if any.


def sum_tensors(tensors: object, on_device: bool = True) -> Sum:
    """They may be nested in dicts and lists, beside other values, which count by their `repr`.

    A device's tensors are folded where they are. Without `on_device` they are copied to the host,
    which is slower, but gives equal weights one digest on any device.
    """
    digest, unread = xxhash.xxh3_128(), ""
    for name, value in _leaves("", tensors):
        if not isinstance(value, torch.Tensor):
            digest.update(repr((name, value)).encode())
            continue
        digest.update(repr((name, value.dtype, tuple(value.shape))).encode())
        # A kernel that has packed a weight for itself leaves an empty one behind.
        is_left_behind = not value.numel() and name.endswith(".weight")
        if type(value) is not torch.Tensor or value.is_meta or is_left_behind:
            unread = unread or f"cannot read {name.lstrip('.0')}"
        elif value.numel():
            for piece in torch.split(value.contiguous().view(-1).view(torch.uint8), PIECE_BYTES):
                piece = fold(piece) if on_device and not piece.is_cpu else piece
                digest.update(piece.cpu().numpy().data)
    return Sum(digest.hexdigest()[:16], unread)


def together(sums: Iterable[Sum]) -> Sum:
    """That of a model from those of its ranks, in order."""
    digests, unread = zip(*sums, strict=True)
    return Sum(xxhash.xxh3_64_hexdigest("".join(digests).encode()), max(unread))


def fold(data: torch.Tensor) -> torch.Tensor:
    """Two random linear sums of each row of 32-bit words. Any change shows but once in 2**64."""
    words = torch.nn.functional.pad(data, (0, -len(data) % (4 * ROW_WORDS))).view(torch.int32)
    rows = words.view(-1, ROW_WORDS).long()
    return torch.stack([(rows * factors).sum(1) for factors in _factors(data.device)])


@cache
def _factors(device: torch.device) -> torch.Tensor:
    # Unlike torch's generators, this one gives the same numbers in every version.
    random = np.random.RandomState(0).bytes(2 * 8 * ROW_WORDS)
    return torch.tensor(np.frombuffer(random, "<i8"), device=device).view(2, ROW_WORDS)


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, torch.Tensor):
        value = value.data
    if hasattr(value, "__tensor_flatten__"):  # A quantized tensor is a wrapper of plain ones.
        value = {part: getattr(value, part) for part in value.__tensor_flatten__()[0]}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for part in sorted(value):
            yield from _leaves(f"{name}.{part}", value[part])
    else:
        yield name, value
