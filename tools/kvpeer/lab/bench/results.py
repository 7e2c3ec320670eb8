"""Taking turns, and what comes of it."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tiering.sizes import format_size


@dataclass(frozen=True)
class Options:
    repeats: int
    most_bytes: int  # No load is larger.
    model: str
    peer: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)  # For the link to `peer`.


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


def take_turns(
    contestants: Mapping[str, Callable[[], float]], repeats: int, warm_ups: int = 2
) -> dict[str, list[float]]:
    """Each in turn, so that the machine's moods fall on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contestants}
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
