"""`Tier` over TCP against Mooncake Store and LMCache, whichever are installed.

Each time covers the lookup and the transfer into the reader's memory. Only kvpeer's includes
checksums. The baseline is the fastest of all the rivals' forms, for each load. Both rivals listen
on every interface, so all contestants run in a network namespace that has only loopback.
"""

import secrets
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from kvpeer.child import Child
from kvpeer.lab.bench import lmcache_p2p, mooncake_store
from kvpeer.lab.bench.results import Headline, Options, Row, describe, take_turns, timings
from kvpeer.lab.bench.tiers import Holder, Puller
from kvpeer.lab.namespaces import Host, build_beside
from p2p.parts import SECRET_VARIABLE

COUNTS = {32 << 10: (1, 8192), 2 << 20: (512,)}
SAMPLES_OF_ONE = 50  # For each repeat.

# What builds each side, given the count and size of blocks, and the variables that both need.
Form = tuple[Callable[..., object], Callable[..., object], dict[str, str]]


def run(options: Options) -> Iterator[Row | Headline]:
    puller = partial(Puller, settings={"allow_cma": False})
    ours: dict[str, Form] = {
        "kvpeer": (Holder, puller, {}),
        "kvpeer, encrypted": (Holder, puller, {SECRET_VARIABLE: secrets.token_hex()}),
    }
    theirs: dict[str, Form] = {}
    for package, rival in [("mooncake", mooncake_store), ("lmcache", lmcache_p2p)]:
        for name, variables in rival.FORMS.items() if find_spec(package) else ():
            theirs[name] = rival.Holder, rival.Puller, variables
    for block_bytes, counts in options.counts(COUNTS).items():
        with ExitStack() as stack:
            forms, shape = {**theirs, **ours}, (counts[-1], block_bytes)
            pulls = {name: _start(stack, form, *shape) for name, form in forms.items()}
            for count in counts:
                turns = {name: partial(pull, count) for name, pull in pulls.items()}
                seconds = take_turns(turns, options.repeats * (1 if count > 1 else SAMPLES_OF_ONE))
                best = min(theirs, key=lambda name: statistics.median(seconds[name]))
                load = describe(count, block_bytes)
                for row in timings("rivals", f"TCP, {load}", seconds, best, count * block_bytes):
                    yield row
                    if row.contestant in ours:
                        measure = row.contestant.replace("kvpeer", "Tier")
                        yield replace(Headline.speed(measure, row, load), against="the best rival")


def _start(stack: ExitStack, form: Form, count: int, block_bytes: int) -> Callable[[int], float]:
    """Each pair has a namespace of its own, so every port is free there."""
    *sides, variables = form
    host = stack.enter_context(Child(Host))
    host.call("shell", "true")
    start = partial(Child, build_beside, host.pid, environment=variables)
    address = stack.enter_context(start(sides[0], count, block_bytes)).call("address")
    pull = partial(stack.enter_context(start(sides[1], count, block_bytes)).call, "pull", address)
    pull(1)
    return pull
