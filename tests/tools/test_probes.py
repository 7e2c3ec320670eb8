from urllib.error import HTTPError

import pytest
from msgspec.structs import replace

from kvpeer.client.peers import Deadline, meet
from kvpeer.serving.exporter import Exporter
from p2p import PeerError
from tests.support.http import get
from tiering import Layout, Tier


def probe(exporter, path):
    try:
        return 200, get(exporter.url.replace("/metrics", path)).strip()
    except HTTPError as error:
        return error.code, error.read().decode().strip()


def probes(exporter):
    (live, state), (ready, _) = probe(exporter, "/livez"), probe(exporter, "/readyz?verbose")
    return state, live, ready


def test_the_probes_follow_a_node_from_start_to_stop():
    exporter = Exporter("127.0.0.1:0")
    assert probes(exporter) == ("starting", 200, 503)
    with Tier(Layout(64), 640) as tier:
        exporter.export(tier.status)
        assert probes(exporter) == ("serving", 200, 200)
        assert "kvpeer_pool_slots 10" in get(exporter.url)
    assert probes(exporter) == ("stopped", 503, 503)


def test_a_node_that_evacuates_is_alive_but_not_ready():
    exporter = Exporter("127.0.0.1:0")
    with Tier(Layout(64), 640) as tier:
        exporter.export(lambda: replace(tier.status(), evacuating=True))
        assert probes(exporter) == ("evacuating", 200, 503)


def test_a_command_that_is_given_an_http_port_says_so():
    address = Exporter("127.0.0.1:0").url.split("/")[2]

    with pytest.raises(PeerError, match=f"what listens at {address} is not a KV peer; give"):
        meet([address], {}, Deadline(None))
