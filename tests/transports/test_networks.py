"""Two hosts, made of network namespaces, each with a second interface that leads nowhere."""

import ctypes
import os
import shutil
import subprocess

import pytest

from kvpeer.child import Child
from kvpeer.doctor.findings import Verdict
from kvpeer.doctor.machine import check_interface
from kvpeer.doctor.peer import PeerCheck
from p2p import Settings
from tests.support.waiting import wait_until
from tests.transports.nixl.nodes import Node
from tiering import Layout, Reason, Tier
from transports import Outcome
from transports.data import ask_for_moving

pytestmark = pytest.mark.slow

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
IPS = "10.77.0.1", "10.77.0.2"
KEYS = [b"%d" % n for n in range(16)]
BLOCK_BYTES = 1 << 20


class Host:
    def __init__(self):
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "cannot make a namespace")
        # UCX finds its devices in /sys, which shows the namespace that mounted it.
        self.shell("mount --make-rprivate / && mount -t sysfs sysfs /sys && ip link set lo up")
        del os.environ["UCX_NET_DEVICES"]
        self._tiers, self._nodes = [], []

    def shell(self, command):
        return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE).stdout

    def choose_devices(self, devices):
        os.environ["UCX_NET_DEVICES"] = devices

    def serve(self, settings):
        # CMA would reach across namespaces, as it does not across hosts.
        self._tiers.append(Tier(Layout(BLOCK_BYTES), "16MiB", allow_cma=False, **settings))
        self._tiers[-1].put(KEYS, [bytes(BLOCK_BYTES)] * len(KEYS))
        return self._tiers[-1].address

    def load(self, peer, settings):
        with Tier(Layout(BLOCK_BYTES), "16MiB", stall_timeout_s=3, **settings) as tier:
            return tier.load(KEYS, peer).result().reason

    def doctor(self, peer, settings):
        checks = PeerCheck(peer, {"load_timeout_s": 4, **settings}).run()
        return check_interface(Settings(**settings)), list(checks)[-1]

    def open_nodes(self, count, num_blocks, block_len):
        shape = (num_blocks, block_len)
        self._nodes = [Node(*shape, allow_cma=False, interface="eth0") for _ in range(count)]
        return [node.endpoint for node in self._nodes]

    def write_to_all(self, targets):
        node = self._nodes[0]
        ask_for_moving(node.transport)
        writes = [node.submit(target) for target in targets]
        return [node.ending(write_id) and node.outcomes(write_id) for write_id in writes]


@pytest.fixture
def hosts():
    if not all(map(shutil.which, ["ip", "tc", "unshare"])):
        pytest.skip("needs iproute2")
    probe = ["unshare", "--net", "--mount", "mount", "-t", "sysfs", "sysfs", "/sys"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs the privilege to make network namespaces")
    with Child(Host) as server, Child(Host) as client:
        client.call("shell", "true")  # Once it answers, its namespace exists.
        server.call("shell", f"ip link add eth0 type veth peer name eth0 netns {client.pid}")
        for n, host in enumerate([server, client]):
            host.call(
                "shell",
                f"ip addr add {IPS[n]}/24 dev eth0 && ip link set eth0 up && "
                "ip link add docker0 type veth peer name nowhere && ip link set nowhere up && "
                f"ip addr add 172.17.0.{n + 1}/16 dev docker0 && ip link set docker0 up",
            )
        for host in (server, client):
            wait_until(lambda host=host: host.call("shell", "ip link").count(b"state UP") == 3)
        yield server, client


def listening(n):
    return {"listen": f"{IPS[n]}:0"}


def advertising(n):
    return {"listen": "0.0.0.0:0", "advertise": IPS[n]}


@pytest.mark.parametrize("settings", [listening, advertising])
def test_the_data_plane_follows_the_control_link(hosts, settings):
    server, client = hosts
    address = server.call("serve", settings(0))

    assert client.call("load", address, settings(1)) is Reason.COMPLETE
    interface, last = client.call("doctor", address, settings(1))
    assert (interface.text, last.verdict) == ("TCP moves blocks on eth0", Verdict.OK)


def test_left_to_itself_ucx_takes_the_dead_interface(hosts):
    server, client = hosts
    for host in hosts:
        host.call("choose_devices", "all")

    address = server.call("serve", listening(0))

    assert client.call("load", address, listening(1)) is not Reason.COMPLETE


def test_a_node_on_loopback_still_loads_from_one_on_its_hosts_interface(hosts):
    server, _ = hosts

    assert server.call("load", server.call("serve", listening(0)), {}) is Reason.COMPLETE


def test_the_interface_may_be_a_bridge(hosts):
    server, client = hosts
    server.call(
        "shell",
        "ip addr flush eth0 && ip link add br0 type bridge && ip link set eth0 master br0 && "
        f"ip addr add {IPS[0]}/24 dev br0 && ip link set br0 up",
    )
    wait_until(lambda: b"state UP" in server.call("shell", "ip link show br0"))

    assert client.call("load", server.call("serve", listening(0)), listening(1)) is Reason.COMPLETE


def test_doctor_names_the_interface_at_fault(hosts):
    server, client = hosts
    address = server.call("serve", listening(0))
    client.call("shell", "ip link set nowhere down")
    wait_until(lambda: b"state UP" not in client.call("shell", "ip link show docker0"))

    down, _ = client.call("doctor", address, {"listen": "172.17.0.2:0", "peer_timeout_s": 0.5})
    client.call("shell", "ip link set nowhere up")
    wait_until(lambda: b"state UP" in client.call("shell", "ip link show docker0"))
    client.call("choose_devices", "docker0")
    elsewhere, last = client.call("doctor", address, listening(1))

    assert down.verdict is Verdict.FAILED and "docker0" in down.text
    assert elsewhere.verdict is Verdict.WARNING
    assert (last.check, last.verdict) == ("data path", Verdict.FAILED)
    assert "dialled on eth0, but UCX_NET_DEVICES moves blocks on docker0" in last.text


@pytest.mark.parametrize(("clients", "blocks", "block_len"), [(8, 3, 2 << 20), (1, 1, 32 << 20)])
def test_a_write_on_a_slow_link_is_seen_to_move(hosts, clients, blocks, block_len):
    server, client = hosts
    server.call("shell", "tc qdisc add dev eth0 root tbf rate 100mbit burst 64kb limit 512kb")
    server.call("open_nodes", 1, blocks, block_len)

    stories = server.call("write_to_all", client.call("open_nodes", clients, blocks, block_len))

    for *before, ending in stories:
        assert (set(before), ending) == ({Outcome.MOVING}, Outcome.DONE)
