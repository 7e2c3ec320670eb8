"""Taking turns, and what comes of it."""

import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from p2p.core.sizes import format_size

K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    repeats: int
    most_bytes: int  # No load is larger.
    model: str
    peer: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)  # For the link to `peer`.
    paths: Sequence[str] = ("TCP", "CMA")  # The headlines are for the first.
    shapes: Collection[tuple[int, int]] = ()  # Each is a count of blocks and their size.
    contestants: Collection[str] = ()
    against: Path | None = None
    serve_arguments: Sequence[str] = ()

    def counts(self, usual: Mapping[int, Sequence[int]]) -> dict[int, list[int]]:
        """The loads to measure for each size of block, smallest first."""
        shapes = self.shapes or [(count, size) for size in usual for count in usual[size]]
        counts: dict[int, list[int]] = {}
        for size, count in sorted({(size, count) for count, size in shapes}):
            if count * size <= self.most_bytes:
                counts.setdefault(size, []).append(count)
        return counts

    def wants(self, contestant: str) -> bool:
        return not self.contestants or contestant in self.contestants


@dataclass(frozen=True)
class Row:
    section: str
    case: str
    contestant: str
    unit: str
    median: float
    low: float  # The first and third quartiles.
    high: float
    baseline: str | None = None
    ratio: float | None = None  # The baseline's median over this one's, so above 1 is faster.
    gigabytes_per_s: float | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Headline:
    """A figure for the table that opens the report. A section yields these among its rows."""

    measure: str
    against: str | None
    shape: str | None  # Its column, if it has one for each shape of load.
    value: float
    unit: str
    section: str
    case: str

    @classmethod
    def speed(cls, measure: str, row: Row, shape: str | None = None) -> "Headline":
        assert row.ratio
        return cls(measure, row.baseline, shape, row.ratio, "x the speed", row.section, row.case)

    @classmethod
    def cost(cls, measure: str, row: Row, of: str, shape: str | None = None) -> "Headline":
        assert row.ratio
        return cls(measure, row.baseline, shape, 1 / row.ratio, f"x {of}", row.section, row.case)

    @classmethod
    def amount(cls, measure: str, row: Row, shape: str | None = None) -> "Headline":
        return cls(measure, None, shape, row.median, row.unit, row.section, row.case)


def take_turns(
    contestants: Mapping[K, Callable[[], T]], repeats: int, warm_ups: int = 2
) -> dict[K, list[T]]:
    """Each in turn, so that the machine's moods fall on all alike."""
    samples: dict[K, list[T]] = {name: [] for name in contestants}
    for _ in range(warm_ups + repeats):
        for name, run in contestants.items():
            samples[name].append(run())
    return {name: taken[warm_ups:] for name, taken in samples.items()}


def timings(
    section: str,
    case: str,
    seconds: Mapping[str, list[float]],
    baseline: str | None = None,
    size_bytes: int | None = None,
) -> list[Row]:
    rows = []
    for name, samples in seconds.items():
        low, median, high = _quartiles(samples)
        ratio = statistics.median(seconds[baseline]) / median if baseline else None
        speed = size_bytes / median / 1e9 if size_bytes else None
        in_ms = (1e3 * median, 1e3 * low, 1e3 * high)
        rows.append(Row(section, case, name, "ms", *in_ms, baseline, ratio, speed))
    return rows


def figure(section: str, case: str, contestant: str, unit: str, value: float) -> Row:
    return Row(section, case, contestant, unit, value, value, value)


def percentile(samples: list[float], share: float) -> float:
    return sorted(samples)[min(int(share * len(samples)), len(samples) - 1)]


def describe(count: int, block_bytes: int) -> str:
    return f"{count:,} x {format_size(block_bytes)}"


def _quartiles(samples: list[float]) -> list[float]:
    return statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
