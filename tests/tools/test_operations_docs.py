"""The tables in docs/operations.md and p2p/README.md say what the code does."""

from pathlib import Path

from kvpeer.serving.exporter import MAX_CLIENTS
from p2p import Reason, Status
from p2p.core import admin, layout, messages
from p2p.core.server import offers
from tiering.host import engine
from tiering.loading import loader
from tiering.metrics import METRICS, PEER_STATES
from tiering.node import handoffs
from transports.control import MAX_FRAME_BYTES
from transports.tcp import receiver
from transports.zmq.dealers import MAX_QUEUED_FRAMES
from transports.zmq.gate import MAX_WAITING

DOCS = Path(__file__).parents[2] / "docs"
OPERATIONS = (DOCS / "operations.md").read_text()


def table(heading, page=OPERATIONS):
    """The rows of the table whose first column has this heading."""
    lines = page.partition(f"\n| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def test_every_reason_is_listed_with_what_to_do():
    rows = table("Reason")

    assert [reason for reason, _, _ in rows] == list(Reason)
    assert all(what and remedy for _, what, remedy in rows)


def test_every_metric_is_listed_with_its_labels():
    listed = {name: labels for names, labels, _ in table("Metric") for name in names.split("`, `")}

    assert listed == {metric.name: "`, `".join(metric.labels) for metric in METRICS}


def test_every_state_of_a_peer_and_every_field_of_a_status_is_listed():
    fields = {name for names, _ in table("Field") for name in names.split("`, `")}
    states = {name for names, _ in table("A peer's state") for name in names.split("`, `")}

    assert states == set(PEER_STATES)
    assert fields == {*Status.__struct_fields__, "is_stock", "layout"}


def test_the_stated_limits_are_those_enforced():
    rows = table("Limit", (DOCS.parent / "p2p/README.md").read_text())
    stated = {name: value for name, value, _ in rows if value[0].isdigit()}

    fields = f"{layout.MAX_FIELDS}, of {layout.MAX_FIELD_CHARS:,} characters"
    assert stated.pop("Fields of a layout") == fields
    assert {name: int(value.replace(",", "")) for name, value in stated.items()} == {
        "Bytes in a message": MAX_FRAME_BYTES,
        "Keys in a request": messages.MAX_KEYS,
        "Connections waiting to be admitted": MAX_WAITING,
        "Connections to the data port": receiver.MAX_CONNECTIONS,
        "Of those, waiting to be admitted": receiver.MAX_WAITING,
        "Clients of the metrics port": MAX_CLIENTS,
        "Bytes in a key": messages.MAX_KEY_BYTES,
        "Rounds of one peer": messages.MAX_ROUNDS_PER_PEER,
        "Keys, and so held blocks, in one peer's rounds": messages.MAX_KEYS_PER_PEER,
        "Messages waiting for a peer that does not read": MAX_QUEUED_FRAMES,
        "Loads running in one tier": loader.MAX_LOADS,
        "Hand-offs waiting for room in one tier": handoffs.MAX_QUEUED_HANDOFFS,
        "Open offers": offers.MAX_OFFERS,
        "Requests to list, fill or evict, at once": admin.MAX_SERVING,
        "Leases, loads and offers of one attached engine": engine.MAX_HANDLES,
    }
