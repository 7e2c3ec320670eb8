"""Blocking sends and receives on a process group, and the habits of its back end."""

import contextlib
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed import ProcessGroup

Bytes = NDArray[np.uint8]

_DATA_TAG, _GOODBYE_TAG, _UNUSED_TAG = range(3)
# When a gloo wait times out it closes the connections to every rank, so ours never do.
_FOR_EVER = timedelta(days=3650)


class GlooWire:
    """Gloo's work may never poll as complete, so each call waits, on a thread that can."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group: Any = group  # Its point-to-point methods have no type hints.
        self._goodbyes: list[object] = []  # Dropping a pending work would cancel it.

    def send(self, rank: int, data: Bytes) -> None:
        self._group.send([torch.from_numpy(data)], rank, _DATA_TAG).wait(_FOR_EVER)

    def receive(self, rank: int, into: Bytes) -> None:
        self._group.recv([torch.from_numpy(into)], rank, _DATA_TAG).wait(_FOR_EVER)

    def say_goodbye(self, rank: int) -> None:
        """Tell a peer that the pairing is broken, without waiting."""
        with contextlib.suppress(RuntimeError):
            self._goodbyes.append(self._group.send([torch.zeros(1)], rank, _GOODBYE_TAG))

    def await_goodbye(self, rank: int) -> bool:
        """False if none can come."""
        try:
            self._group.recv([torch.zeros(1)], rank, _GOODBYE_TAG).wait(_FOR_EVER)
        except RuntimeError:
            return False
        return True

    def abort(self) -> None:
        """End every wait, here and at the peers. Gloo has no call for it, but a timeout does it."""
        for rank in set(range(self._group.size())) - {self._group.rank()}:
            with contextlib.suppress(RuntimeError):
                work = self._group.recv([torch.zeros(1)], rank, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))


class NcclWire:
    """Stages through device memory. It has not been run.

    NCCL puts a pair's sends and receives in one queue and has no tags. So blocks must go one way
    at a time between two ranks, and a peer learns of a broken pairing only by its own timeout.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self._group: Any = group
        self._device = torch.device("cuda", torch.cuda.current_device())

    def send(self, rank: int, data: Bytes) -> None:
        with self._side_stream():
            staged = torch.from_numpy(data).to(self._device)
            self._group.send([staged], rank, _DATA_TAG).wait()
            torch.cuda.current_stream(self._device).synchronize()

    def receive(self, rank: int, into: Bytes) -> None:
        with self._side_stream():
            staged = torch.empty(into.shape, dtype=torch.uint8, device=self._device)
            self._group.recv([staged], rank, _DATA_TAG).wait()
            torch.from_numpy(into).copy_(staged)

    def say_goodbye(self, rank: int) -> None:
        """It would be taken for data."""

    def await_goodbye(self, rank: int) -> bool:
        return False

    def abort(self) -> None:
        self._group.abort()

    def _side_stream(self) -> torch.cuda.StreamContext:
        """Waiting for a peer on the default stream would hold up the engine's kernels."""
        return torch.cuda.stream(torch.cuda.Stream(self._device))  # type: ignore[no-untyped-call]


Wire = GlooWire | NcclWire


def open_wire(group: ProcessGroup) -> Wire:
    match group.name().lower():
        case "gloo":
            return GlooWire(group)
        case "nccl":
            return NcclWire(group)
        case other:
            raise ValueError(f'make the group with backend="gloo" or "nccl", not {other!r}')
