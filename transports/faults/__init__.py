"""Fault injection for any `DataTransport` or `ControlLink`, driven by a seeded plan.

    plan = Plan([Rule(Fault.STALL, skip=2, times=1)], seed=7)
    transport = FaultyTransport(inner, plan)
    ...
    assert transport.fired[Fault.STALL] == 1

`Fault` lists what can happen. A `Tier` takes the wrappers as `Parts(transport=..., link=...)`,
around `p2p.open_transport` and `p2p.open_link`.
"""

from transports.faults.link import FaultyLink
from transports.faults.plan import Fault, Plan, Rule
from transports.faults.transport import FaultyTransport, InjectedFault

__all__ = ["Fault", "FaultyLink", "FaultyTransport", "InjectedFault", "Plan", "Rule"]
