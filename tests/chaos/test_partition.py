"""Two hosts, and a partition that drops packets without a word."""

import shutil
import time

import pytest

from kvpeer.lab.chaos.blocks import LAYOUT
from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.trial import SLOTS, UNHURRIED, Trial
from kvpeer.lab.checks import wait_for
from kvpeer.lab.namespaces import SUBNET, Wire
from tiering import Reason

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces")]

BLOCKS = 512

DROP_ALL = """nft 'add table inet cut;
    add chain inet cut in { type filter hook input priority 0; policy drop; }'"""


@pytest.fixture
def trial():
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
    trial = Trial(Peer, "tcp", seed=0)
    with trial.cleanup:
        yield trial


def test_a_partition_mid_transfer_keeps_the_prefix_and_heals_without_a_wrong_byte(trial):
    # A slow wire makes the load last long enough to cut it in the middle.
    server, client = hosts = trial.hosts(Wire(uplink_mbit=20), Wire())
    # The server never gives up on its writes, so they are all still to come when the wire heals.
    for host, settings in [(server, {"drain_timeout_s": 600}), (client, {"stall_timeout_s": 2})]:
        where = {"listen": f"{host.ip}:0", "allow": [SUBNET], "allow_cma": False}
        host.start(LAYOUT, SLOTS, UNHURRIED | where | settings)

    load = client.load(trial.prompt(server, blocks=BLOCKS), [server.address])
    wait_for("the first block", lambda: client.has_begun(load))
    client.shell(DROP_ALL)
    cut_at = time.monotonic()
    server.shell(DROP_ALL)
    server.shell("tc qdisc del dev eth0 root")

    trial.falls_back(client, load, Reason.STALLED, since=cut_at, within_s=8, keeps=range(1, BLOCKS))
    trial.slots_come_back(client)
    assert server.is_writing()

    for host in hosts:
        host.shell("nft delete table inet cut")
    trial.late_writes_are_harmless(server, client)
    trial.fetch_works(server, client)
    trial.conclude()
    found = trial.findings
    assert (found.wrong, found.leaks, found.problems) == ({}, {}, [])
