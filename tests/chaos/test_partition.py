"""Two hosts, made of network namespaces, and a partition that drops packets without a word.

Each namespace belongs to one child process and has no name, so it vanishes with that process.
"""

import ctypes
import os
import shutil
import subprocess
import time

import pytest

from kvpeer.lab.chaos.engine import Engine
from kvpeer.lab.chaos.peer import Peer, wait_for
from kvpeer.lab.chaos.trial import Trial
from tiering import Reason

pytestmark = pytest.mark.slow

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
SERVER_IP, CLIENT_IP = "10.77.0.1", "10.77.0.2"
BLOCKS = 512

DROP_ALL = """nft 'add table inet cut;
    add chain inet cut in { type filter hook input priority 0; policy drop; }'"""


class Host(Engine):
    def __init__(self):
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "cannot make a namespace")
        # UCX finds its devices in /sys, which shows the namespace that mounted it.
        self.shell("mount --make-rprivate / && mount -t sysfs sysfs /sys && ip link set lo up")
        os.environ["UCX_NET_DEVICES"] = "wire"
        super().__init__()

    def shell(self, command):
        return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture
def hosts():
    if not all(map(shutil.which, ["ip", "tc", "nft", "unshare"])):
        pytest.skip("needs iproute2 and nftables")
    probe = ["unshare", "--net", "--mount", "mount", "-t", "sysfs", "sysfs", "/sys"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs the privilege to make network namespaces")
    server, client = Peer(Host), Peer(Host)
    try:
        client.shell("true")  # Once it answers, its namespace exists.
        server.shell(f"ip link add wire type veth peer name wire netns {client.child.pid}")
        for host, ip in [(server, SERVER_IP), (client, CLIENT_IP)]:
            host.shell(f"ip addr add {ip}/24 dev wire && ip link set wire up")
        for host in (server, client):
            wait_for("the wire", lambda host=host: b"state UP" in host.shell("ip link show wire"))
        yield server, client
    finally:
        server.kill()
        client.kill()


def test_a_partition_mid_transfer_keeps_the_prefix_and_heals_without_a_wrong_byte(hosts):
    server, client = hosts
    trial = Trial(iter(hosts).__next__, allow_cma=False, seed=0)
    # The server never gives up on its writes, so they are all still to come when the wire heals.
    trial.node(listen=f"{SERVER_IP}:0", drain_timeout_s=600)
    trial.node(listen=f"{CLIENT_IP}:0", stall_timeout_s=2)

    # A slow wire makes the load last long enough to cut it in the middle.
    server.shell("tc qdisc add dev wire root tbf rate 20mbit burst 64kb limit 256kb")
    load = client.load(trial.prompt(server, blocks=BLOCKS), [server.address])
    wait_for("the first block", lambda: client.has_begun(load))
    client.shell(DROP_ALL)
    cut_at = time.monotonic()
    server.shell(DROP_ALL)
    server.shell("tc qdisc del dev wire root")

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
