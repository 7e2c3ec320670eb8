"""Checks that a `DataTransport` keeps its contract. They need no test framework.

    def factory(pools, block_bytes):
        return [MyTransport(pool, block_bytes) for pool in pools]

    assert run(factory) == {}

The factory gives one transport for each pool, not yet started, and all able to reach each other.
For the restart check they must also reach those from an earlier call. All run in this process.

Blocks must land in their slots and nowhere else, every write must end once, bad writes must be
refused, and nothing may land after a fence. The contracts are in `transports.data` and, for a
two-sided transport, `transports.ordered`, which takes `ordered=True`. `fence=False` and
`restart=False` leave those checks out. `checks` and `run_check` run them one at a time.
"""

from transports.conformance.bench import ConformanceError, Factory
from transports.conformance.runner import Check, checks, run, run_check

__all__ = ["Check", "ConformanceError", "Factory", "checks", "run", "run_check"]
