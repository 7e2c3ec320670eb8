"""Two hosts, made of network namespaces, each with a second interface that leads nowhere."""

import os

import pytest

from kvpeer.child import Child
from kvpeer.doctor.findings import Verdict
from kvpeer.doctor.machine import check_interface
from kvpeer.doctor.peer import PeerCheck
from kvpeer.lab.namespaces import SUBNET, Host, Network
from p2p import Settings
from tests.support.waiting import wait_until
from tests.transports.nixl.nodes import Node
from tests.transports.tcp.planes import Side
from tiering import Layout, Reason, Tier
from transports import Outcome

pytestmark = pytest.mark.slow

IPS = "10.77.0.1", "10.77.0.2"
KEYS = [b"%d" % n for n in range(16)]
BLOCK_BYTES = 1 << 20


class Machine(Host):
    def __init__(self):
        super().__init__()
        self._tiers, self._nodes = [], []

    def choose_devices(self, devices):
        os.environ["UCX_NET_DEVICES"] = devices

    def serve(self, settings):
        # CMA would reach across namespaces, as it does not across hosts.
        self._tiers.append(Tier(Layout(BLOCK_BYTES), "16MiB", allow_cma=False, **settings))
        self._tiers[-1].put(KEYS, [bytes(BLOCK_BYTES)] * len(KEYS))
        return self._tiers[-1].address

    def load(self, peer, settings):
        with Tier(Layout(BLOCK_BYTES), "16MiB", **settings) as tier:
            return tier.load(KEYS, peer).result().reason

    def doctor(self, peer, settings):
        checks = PeerCheck(peer, {"load_timeout_s": 4, **settings}).run()
        return check_interface(Settings(**settings)), list(checks)[-1]

    def open_nodes(self, count, num_blocks, block_len):
        ip = self.shell("ip -4 -brief address show eth0").split()[-1].partition("/")[0]
        self._nodes = [Side((), [SUBNET], block_len, num_blocks, ip=ip) for _ in range(count)]
        for node in self._nodes:
            node.expect("a", range(num_blocks))
        return [node.place for node in self._nodes]

    def open_nixl(self):
        self._nixl = Node(allow_cma=False, interface="eth0")
        return self._nixl.endpoint

    def write_with_nixl(self, target):
        return self._nixl.write(target)

    def write_to_all(self, targets):
        node = self._nodes[0]
        writes = [node.submit(to, "a", to.endpoint.num_blocks) for to in targets]
        return [node.ending(write_id) and node.story(write_id) for write_id in writes]

    def write_with_no_answer(self, target, ip):
        """What is said of a write whose SYNs are lost, after two and after three repeats."""
        self.shell(f"ip neighbour replace {ip} lladdr 02:00:00:00:00:01 dev eth0")
        node, stories = self._nodes[0], []
        write_id = node.submit(target, "a")
        wait_until(lambda: node.story(write_id))
        for seen in ("segs_out:3", "segs_out:4"):
            wait_until(
                lambda s=seen: node.story(write_id) and s in self.shell("ss -tin state syn-sent")
            )
            stories.append(node.story(write_id))
        return stories


@pytest.fixture
def hosts(namespaces):
    with Network() as network, Child(Machine) as server, Child(Machine) as client:
        for n, host in enumerate([server, client]):
            assert network.plug(host) == IPS[n]
            host.call("add_dead_interface", f"172.17.0.{n + 1}")
        yield server, client


def listening(n):
    return {"listen": f"{IPS[n]}:0", "allow": [SUBNET]}


def advertising(n):
    return {"listen": "0.0.0.0:0", "advertise": IPS[n], "allow": [SUBNET]}


@pytest.mark.parametrize("settings", [listening, advertising])
def test_the_data_plane_follows_the_control_link(hosts, settings):
    server, client = hosts
    address = server.call("serve", settings(0))

    assert client.call("load", address, settings(1)) is Reason.COMPLETE
    interface, last = client.call("doctor", address, settings(1))
    assert (interface.text, last.verdict) == ("stock peers' blocks move on eth0", Verdict.OK)


def test_for_stock_peers_ucx_keeps_to_the_interface(hosts):
    server, client = hosts
    target = client.call("open_nixl")
    server.call("open_nixl")

    assert server.call("write_with_nixl", target) is Outcome.DONE


def test_ucxs_devices_do_not_matter_between_kvpeer_nodes(hosts):
    server, client = hosts
    for host in hosts:
        host.call("choose_devices", "docker0")

    address = server.call("serve", listening(0))

    assert client.call("load", address, listening(1)) is Reason.COMPLETE


def test_a_node_on_loopback_still_loads_from_one_on_its_hosts_interface(hosts):
    server, _ = hosts

    assert server.call("load", server.call("serve", listening(0)), {}) is Reason.COMPLETE


def test_the_interface_may_be_a_bridge(hosts):
    server, client = hosts
    server.call(
        "shell", "ip addr flush eth0 && ip link add br0 type bridge && ip link set eth0 master br0"
    )
    server.call("bring_up", "br0", f"{IPS[0]}/24")

    assert client.call("load", server.call("serve", listening(0)), listening(1)) is Reason.COMPLETE


def test_doctor_names_the_interface_at_fault(hosts):
    server, client = hosts
    address = server.call("serve", listening(0))
    client.call("shell", "ip link set nowhere down")
    client.call("await_state", "docker0", False)

    down, _ = client.call("doctor", address, {"listen": "172.17.0.2:0", "peer_timeout_s": 0.5})
    client.call("shell", "ip link set nowhere up")
    client.call("await_state", "docker0", True)
    client.call("choose_devices", "docker0")
    elsewhere, _ = client.call("doctor", address, listening(1))

    assert down.verdict is Verdict.FAILED and "docker0" in down.text
    assert elsewhere.verdict is Verdict.WARNING
    assert "dialled on eth0, but UCX_NET_DEVICES moves blocks on docker0" in elsewhere.text


def test_doctor_names_a_data_port_that_a_firewall_shuts(hosts):
    server, client = hosts
    rules = "table ip t { chain in { type filter hook input priority 0; tcp dport 6710 reject; }; }"
    client.call("shell", f"nft 'add {rules}'")

    settings = {**listening(1), "listen": f"{IPS[1]}:5710"}
    _, last = client.call("doctor", server.call("serve", listening(0)), settings)

    assert (last.check, last.verdict) == ("data path", Verdict.FAILED)
    assert f"the data port {IPS[1]}:6710" in last.text


@pytest.mark.parametrize(("clients", "blocks", "block_len"), [(8, 3, 2 << 20), (1, 1, 32 << 20)])
def test_a_write_on_a_slow_link_is_seen_to_move(hosts, clients, blocks, block_len):
    server, client = hosts
    server.call("shell", "tc qdisc add dev eth0 root tbf rate 100mbit burst 64kb limit 512kb")
    server.call("open_nodes", 1, blocks, block_len)

    stories = server.call("write_to_all", client.call("open_nodes", clients, blocks, block_len))

    for *before, ending in stories:
        assert (set(before), ending) == ({Outcome.MOVING}, Outcome.DONE)


def test_a_write_whose_syn_is_lost_is_moving_until_tcp_has_repeated_it(hosts):
    server, client = hosts
    server.call("open_nodes", 1, 1, 4096)
    [target] = client.call("open_nodes", 1, 1, 4096)

    earlier, later = server.call("write_with_no_answer", target, IPS[1])

    assert set(earlier) == {Outcome.MOVING} and later == earlier
