"""Whether a process grows over a run. The first quarter warms up, and the second is the baseline.

Two things grow for longer than that, and neither is a leak:

- Each fence replaces a NIXL agent, whose buffers take megabytes, and its thread. glibc gives each
  thread one of up to 8 arenas a core, and keeps what is freed in them. So the kernel's figure
  creeps up, ever more slowly, until each arena has had its fullest moment. `Heap` leaves that out.
- A window that a writer may still wake in is kept, with one mapping and a small record.
"""

from statistics import median_low
from typing import TypeVar

from kvpeer.lab.chaos.usage import ANY, Usage, excess
from kvpeer.lab.chaos.watched import Heap

Sample = TypeVar("Sample", Usage, Heap)

# Agents and connections come and go, so a flat line still wobbles by about this much.
# `hundred-fences` bounds the mappings, and the kernel's figure the Python objects.
WOBBLE = Usage(memory_mib=24, mappings=ANY, descriptors=32, threads=4)
HEAP_WOBBLE = Heap(malloc_kib=8 << 10, python_blocks=ANY)


class History:
    def __init__(self) -> None:
        self._usages: list[Usage] = []
        self._heaps: list[Heap] = []

    def add(self, usage: Usage, heap: Heap) -> None:
        self._usages.append(usage)
        self._heaps.append(heap)

    def figures(self) -> dict[str, dict[str, int]]:
        rows = zip(("before", "after"), _ends(self._usages), _ends(self._heaps), strict=True)
        return {when: usage._asdict() | heap._asdict() for when, usage, heap in rows}

    def growth(self) -> dict[str, int]:
        return excess(*_ends(self._usages), WOBBLE) | excess(*_ends(self._heaps), HEAP_WOBBLE)


def _ends(samples: list[Sample]) -> tuple[Sample, Sample]:
    """What is typical of the second quarter, and of the last."""
    quarter = len(samples) // 4
    return _typical(samples[quarter : 2 * quarter]), _typical(samples[-quarter:])


def _typical(samples: list[Sample]) -> Sample:
    return type(samples[0])(*map(median_low, zip(*samples, strict=True)))
