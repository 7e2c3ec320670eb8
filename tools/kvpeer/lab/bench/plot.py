"""A picture of a run: the speeds behind its headlines, with one colour for each contestant."""

from collections.abc import Sequence
from pathlib import Path

from kvpeer.console import Failure
from kvpeer.lab.bench.results import Headline, Row
from kvpeer.plots import save_figure

TITLES = {"vllm": "In vLLM", "sweep": "Through Tier", "link": "From the peer"}
# The name and colour of each contestant that is drawn. Rivals are grey.
BARS = {
    ("vllm", "stock, thread asleep"): ("stock, thread asleep", "#999999"),
    ("vllm", "kvpeer"): ("PeerTier", "#56b4e9"),
    ("vllm", "PeerConnector"): ("PeerConnector", "#0072b2"),
    ("sweep", "bare NIXL"): ("bare NIXL", "#444444"),
    ("sweep", "other tree"): ("Tier of the other tree", "#e69f00"),
    ("sweep", "kvpeer"): ("Tier", "#009e73"),
    ("link", "kvpeer, unverified"): ("Tier, unverified", "#cc79a7"),
    ("link", "kvpeer"): ("Tier", "#009e73"),
}


def save_plot(path: Path, headlines: Sequence[Headline], rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    headlined = {(headline.section, headline.case) for headline in headlines}
    groups: dict[str, list[Row]] = {}
    for row in rows:
        is_wanted = row.section == "link" or (row.section, row.case) in headlined
        if is_wanted and row.gigabytes_per_s and (row.section, row.contestant) in BARS:
            groups.setdefault(f"{TITLES[row.section]}\n{row.case}", []).append(row)
    if not groups:
        raise Failure(f"--plot draws the sections {', '.join(TITLES)}, and none of them was run")

    lines = len(groups) + sum(map(len, groups.values()))  # A gap follows each group.
    figure = Figure(figsize=(9, 1.4 + 0.22 * lines), layout="constrained")
    axes, colours, middles, top = figure.add_subplot(), {}, [], 0
    for group in groups.values():
        for place, row in enumerate(group, top):
            name, colour = BARS[row.section, row.contestant]
            colours[name] = colour
            bar = axes.barh(place, row.gigabytes_per_s or 0, 0.9, color=colour)
            axes.bar_label(bar, fmt="%.2f", padding=3, fontsize=8)
        middles.append(top + (len(group) - 1) / 2)
        top += len(group) + 1
    axes.set_yticks(middles, list(groups), fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel("GB/s (median; longer is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    legend = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=3, frameon=False)
    save_figure(figure, path)
