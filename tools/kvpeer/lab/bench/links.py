"""How much of a shaped link a load fills, between two network namespaces, with default settings.

The share is of the link's raw rate, and TCP's headers take about 4% of that. A load that is given
up fails the run.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from kvpeer.child import Child
from kvpeer.lab.bench.results import Headline, Options, Row, describe, figure, take_turns, timings
from kvpeer.lab.bench.tiers import Holder, Puller
from kvpeer.lab.namespaces import SUBNET, Host, Network, Wire, build_beside

MBIT = 1000
ROUND_TRIPS_S = (0.0002, 0.02)
BLOCK_BYTES, MOST_BYTES = 2 << 20, 512 << 20


def run(options: Options) -> Iterator[Row | Headline]:
    count = min(options.most_bytes, MOST_BYTES) // BLOCK_BYTES
    for round_trip_s in ROUND_TRIPS_S:
        with ExitStack() as stack:
            network, sides = stack.enter_context(Network()), []
            for side, wire in [(Holder, Wire(MBIT, round_trip_s / 2)), (Puller, Wire())]:
                host = stack.enter_context(Child(Host))
                settings = {"listen": f"{network.plug(host, wire)}:0", "allow": [SUBNET]}
                build = partial(side, count, BLOCK_BYTES, settings=settings)
                sides.append(stack.enter_context(Child(build_beside, host.pid, build)))
            pull = partial(sides[1].call, "pull", sides[0].call("address"), count)
            seconds = take_turns({"kvpeer": pull}, options.repeats, warm_ups=1)
        link = f"{MBIT} Mbit/s, {1e3 * round_trip_s:g} ms"
        case = f"{link}, {describe(count, BLOCK_BYTES)}"
        [row] = timings("links", case, seconds, size_bytes=count * BLOCK_BYTES)
        share = figure("links", case, "kvpeer", "% full", 8e5 * (row.gigabytes_per_s or 0) / MBIT)
        yield from (row, share, Headline.amount(f"A link of {link}", share))
