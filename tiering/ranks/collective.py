"""The one collective that ranks need: each says a few numbers, and hears everyone's."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class RankLost(RuntimeError):
    """A rank has died, or has not joined a collective in time."""


class Collective:
    """With no group there is one rank, and torch is never imported."""

    def __init__(self, group: "ProcessGroup | None", timeout_s: float) -> None:
        if not 0.001 <= timeout_s <= 86_400:
            raise ValueError(f"timeout_s must be between a millisecond and a day, not {timeout_s}")
        if group is not None and group.name().lower() != "gloo":
            raise ValueError(f'make the group with backend="gloo", not {group.name()!r}')
        self._group = group
        self._timeout = timedelta(seconds=timeout_s)
        self._broken_by: str | None = None
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, in rank order. All must give equally many."""
        if self._group is None:
            return [list(numbers)]
        # Collectives pair by order, so after one has failed no later one can be trusted.
        if self._broken_by is None:
            try:
                return self._gather(self._group, numbers)
            except RuntimeError as error:
                self._broken_by = str(error).partition("\n")[0]
        raise RankLost(f"a rank has died or stopped answering: {self._broken_by}")

    def _gather(self, group: "ProcessGroup", numbers: Sequence[int]) -> list[list[int]]:
        import torch
        from torch.distributed import AllreduceOptions

        table = torch.zeros(self.size, len(numbers), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(numbers, device="cpu")
        # The operation's timeout frees gloo's thread. Older releases heed only the wait's.
        options = AllreduceOptions()
        options.timeout = self._timeout
        group.allreduce([table], options).wait(self._timeout)
        rows: list[list[int]] = table.tolist()
        return rows
