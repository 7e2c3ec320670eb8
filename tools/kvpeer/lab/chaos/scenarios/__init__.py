"""Every scenario, in the order that they run."""

from kvpeer.lab.chaos.scenario import Scenario
from kvpeer.lab.chaos.scenarios import (
    attached,
    content,
    handoffs,
    late_writes,
    models,
    networks,
    peers,
    submitting,
)

SCENARIOS: list[Scenario] = [
    *submitting.table,
    *late_writes.table,
    *content.table,
    *peers.table,
    *handoffs.table,
    *attached.table,
    *models.table,
    *networks.table,
]
