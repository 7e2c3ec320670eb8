"""What a node will not start with, and what it shows and leaves for others to see."""

import select
import socket
import stat
from urllib.parse import urlsplit

import pytest

from kvpeer.doctor.findings import Verdict
from kvpeer.doctor.machine import check_machine
from kvpeer.serving.exporter import MAX_CLIENTS, Exporter
from p2p import Settings
from tests.support.caches import put
from tests.support.http import get
from tests.support.waiting import wait_until
from tiering import Model, Reason, Remote

EVERYWHERE = {"listen": "0.0.0.0:0", "advertise": "127.0.0.1"}


def test_beyond_loopback_a_node_must_be_told_whom_to_admit(node):
    with pytest.raises(ValueError, match=r"secret_file.*`peers`.*`allow`.*127\.0\.0\.1"):
        node(1, **EVERYWHERE)
    finding = next(check_machine(Settings(**EVERYWHERE)))
    assert (finding.verdict, "`allow`" in finding.fix) == (Verdict.WARNING, True)


def test_a_disks_files_are_for_their_owner_alone(node, tmp_path):
    tier = node(4, disk=tmp_path / "disk", disk_capacity="1MiB")
    put(tier, [b"key"])
    wait_until(lambda: tier.status().disk.stored)

    paths = [tmp_path / "disk", *(tmp_path / "disk").iterdir()]
    assert len(paths) > 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


def test_metrics_and_probes_show_no_key_salt_or_id(node, tripwire):
    model = Model("tiny", block_bytes=64, block_tokens=2)
    keys = model.keys(range(8), salt="private salt")
    server, client = node(8, model.layout), node(8, model.layout, allow=["127.0.0.1"])
    put(server, keys[:2])
    server.offer("private id").abort()
    assert client.load(keys, tripwire.address).result().reason is Reason.DENIED
    assert client.claim(Remote(server.address, "private id"), keys).result().reason != "complete"
    assert client.load(keys, server.address).result().usable == 2

    exporter = Exporter("127.0.0.1:0")
    exporter.export(client.status)
    shown = "".join(get(exporter.url.replace("metrics", p)) for p in ("metrics", "livez", "readyz"))

    assert "kvpeer_dials_refused_total 1" in shown
    for private in (
        "private",
        *(key.hex()[:12] for key in keys),
        *(repr(key)[2:14] for key in keys),
    ):
        assert private not in shown


def test_idle_clients_of_the_metrics_port_make_way(stack):
    url = Exporter("127.0.0.1:0").url
    address = "127.0.0.1", urlsplit(url).port
    idle = [stack.enter_context(socket.create_connection(address)) for _ in range(3 * MAX_CLIENTS)]

    assert get(url.replace("metrics", "livez")) == "starting\n"

    assert len(select.select(idle, [], [], 0)[0]) >= 2 * MAX_CLIENTS  # They have been hung up on.
