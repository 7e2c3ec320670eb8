"""A run as text: the headlines, and then every row."""

from collections.abc import Sequence

from kvpeer.console import say, show_table
from kvpeer.lab.bench.results import Headline, Row


def show_report(headlines: Sequence[Headline], rows: Sequence[Row]) -> None:
    if headlines:
        _show_headlines(headlines)
        say("")
    headings = ("Section", "Case", "Contestant", "Median", "Quartiles", "GB/s", "Speed")
    show_table(headings, map(_cells, rows))


def _show_headlines(headlines: Sequence[Headline]) -> None:
    shapes = list(dict.fromkeys(headline.shape for headline in headlines if headline.shape))
    columns = shapes or ["Result"]
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for headline in sorted(headlines, key=lambda headline: headline.shape is None):
        cells = lines.setdefault((headline.measure, headline.against or ""), {})
        cells[headline.shape or columns[0]] = f"{headline.value:.3g} {headline.unit}"
    table = [(*line, *(cells.get(c, "") for c in columns)) for line, cells in lines.items()]
    show_table(("Headline", "Against", *columns), table)


def _cells(row: Row) -> tuple[str, ...]:
    return (
        row.section,
        row.case,
        f"{row.contestant} ({row.detail})" if row.detail else row.contestant,
        f"{row.median:.4g} {row.unit}",
        f"{row.low:.4g} to {row.high:.4g}" if row.low != row.high else "",
        f"{row.gigabytes_per_s:.2f}" if row.gigabytes_per_s else "",
        f"{row.ratio:.2f} x {row.baseline}" if row.ratio and row.baseline != row.contestant else "",
    )
