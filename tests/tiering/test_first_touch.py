"""Who touches a host's pool first, which decides where its pages lie."""

import os
import threading

import pytest

from tests.support.caches import host
from tests.support.waiting import wait_until
from tiering.host import server
from transports.nixl import window

CAPACITY = 4 << 20


@pytest.mark.parametrize(("numa_nodes", "touched"), [(1, CAPACITY), (2, 0)])
def test_a_node_leaves_it_to_the_workers_where_it_matters(
    numa_nodes, touched, tmp_path_factory, monkeypatch
):
    folder = tmp_path_factory.mktemp("s")
    for number in range(numa_nodes):
        (folder / f"node{number}").mkdir()
    monkeypatch.setattr(server, "NUMA_NODES", folder)
    monkeypatch.setattr(window, "_POPULATE_AFTER_S", 0)
    with host(folder / "socket", CAPACITY) as running:
        wait_until(
            lambda: all(thread.name != "kvpeer-prefault" for thread in threading.enumerate())
        )
        assert os.fstat(running.node.fd).st_blocks * 512 == touched
