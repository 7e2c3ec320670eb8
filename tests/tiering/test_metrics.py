import re
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import msgspec
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from p2p.core.session.session import SessionState
from p2p.core.status import PeerStatus
from tests.support.command import kvpeer, make_snapshot, serving
from tests.support.rogue import Tripwire
from tiering import Layout, Reason, Tier
from tiering.metrics import MAX_LABELLED_PEERS, METRICS, PEER_STATES, Collector, register

SOURCE = Path(__file__).parents[2]


@pytest.fixture
def tier():
    with Tier(Layout(1024), "16KiB", allow=["127.0.0.1"]) as tier:
        yield tier


def samples(text):
    """Each sample's value, under its name and label values."""
    families = text_string_to_metric_families(text.decode())
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def scrape(status):
    registry = CollectorRegistry()
    registry.register(Collector(lambda: status))
    return samples(generate_latest(registry))


@pytest.mark.usefixtures("capfd")  # Makes the server's stderr a file.
def test_a_tier_and_the_command_count_the_two_ends_of_a_load(tier, tmp_path):
    register(tier, registry := CollectorRegistry())
    keys, _ = make_snapshot(tmp_path / "blocks")
    with serving("--load", tmp_path / "blocks", "--metrics", "127.0.0.1:0") as server:
        [endpoint] = re.findall("http://(.*)/metrics", Path(f"/proc/{server.pid}/fd/2").read_text())
        with tier.load(keys, server.address) as load:
            assert load.result().reason is Reason.COMPLETE
            tier.load([b"absent"], server.address).result()
            tier.load([b"absent"], "127.0.0.2:1").result()
            ours = samples(generate_latest(registry))
        with closing(HTTPConnection(endpoint)) as connection:
            connection.request("GET", "/metrics")
            theirs = samples(connection.getresponse().read())

    loads = {reason.value: ours["kvpeer_loads_total", reason] for reason in Reason}
    assert loads == dict.fromkeys(loads, 0) | {"complete": 1, "miss": 1, "denied": 1}
    assert ours["kvpeer_load_seconds_count",] == ours["kvpeer_load_seconds_bucket", "+Inf"] == 3
    assert ours["kvpeer_load_seconds_sum",] > 0
    assert ours["kvpeer_blocks_total", "received"] == theirs["kvpeer_blocks_total", "sent"] == 8
    assert ours["kvpeer_bytes_total", "received"] == theirs["kvpeer_bytes_total", "sent"] == 8192
    assert ours["kvpeer_pinned_slots",] == theirs["kvpeer_stored_blocks",] == 8
    assert ours["kvpeer_peer_healthy", server.address] == 1
    assert {key[0] for key in ours} <= {key[0] for key in theirs}


def test_a_metrics_port_in_use_is_named():
    with closing(Tripwire()) as taken:
        done = kvpeer("serve", "--metrics", taken.address)

    assert (done.returncode, done.stdout) == (1, "")
    assert f"--metrics: cannot listen on {taken.address}" in done.stderr


def test_a_closed_tier_does_not_break_the_scrape(tier):
    register(tier, registry := CollectorRegistry())
    assert generate_latest(registry)

    tier.close()

    assert generate_latest(registry) == b""


def test_peer_labels_are_bounded_and_keep_those_in_trouble(tier):
    crowd = [PeerStatus(f"host:{port}", "ready") for port in range(1000)]
    peers = [*crowd, PeerStatus("z:1", "silent"), PeerStatus("z:2", "ready", latency_s=0.5)]

    values = scrape(msgspec.structs.replace(tier.status(), peers=peers))

    assert len({key[1] for key in values if key[0].startswith("kvpeer_peer_")}) == (
        MAX_LABELLED_PEERS
    )
    assert values["kvpeer_peer_healthy", "z:1"] == 0
    assert values["kvpeer_peer_latency_seconds", "z:2"] == 0.5
    assert values["kvpeer_peers", "ready"] == 1001


def test_every_count_that_the_core_keeps_reaches_a_metric(tier):
    source = "".join(path.read_text() for path in SOURCE.glob("p2p/**/*.py"))
    counts = set(re.findall(r'counts\["(\w+)"\] \+=', source))
    assert {"fences", "checksum_failures"} <= counts
    idle = tier.status()

    for count in counts:
        assert scrape(msgspec.structs.replace(idle, counts={count: 1})) != scrape(idle), count


def test_every_state_of_a_session_has_its_label():
    shown = set(SessionState) - {
        SessionState.REFUSED
    }  # That peer answered, so it is shown as ready.
    assert {state.name.lower() for state in shown} <= set(PEER_STATES)


def test_counters_alone_end_in_total():
    assert all(m.name.endswith("_total") == (m.kind == "counter") for m in METRICS)
