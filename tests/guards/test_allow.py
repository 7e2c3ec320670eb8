"""Where a node listens, and whom it dials. The forbidden address is always 127.0.0.2."""

import ipaddress
from pathlib import Path

import pytest

from p2p import inquire
from tests.support.command import kvpeer, write_keys
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until
from tiering import Reason, Remote
from transports import allow
from transports.nixl.options import AgentOptions

KEYS = [b"key"]
TCP_LISTEN = "0A"


def listening_ips(pid):
    sockets = {str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir()}
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == TCP_LISTEN and f"socket:[{row[9]}]" in sockets:
                raw = bytes.fromhex(row[1].partition(":")[0])
                words = (raw[start : start + 4][::-1] for start in range(0, len(raw), 4))
                yield ipaddress.ip_address(b"".join(words))


def test_by_default_every_listening_socket_is_on_loopback(serve):
    ips = list(listening_ips(serve().pid))

    assert len(ips) >= 2  # ZMQ's, and UCX's.
    assert all(ip.is_loopback for ip in ips), ips


def test_by_default_ucx_is_told_to_stay_on_loopback(tier, monkeypatch):
    """The tests' own UCX_NET_DEVICES would hide its absence from the test above."""
    configs, real = [], AgentOptions.ucx_config
    monkeypatch.setattr(AgentOptions, "ucx_config", lambda o: configs.append(real(o)) or real(o))

    tier(stock_peers=True)

    assert configs and all("NET_DEVICES=lo" in config for config in configs)


REQUESTS = {
    "load": lambda tier, peer: tier.load(KEYS, peer),
    "lookup": lambda tier, peer: tier.lookup(KEYS, peer),
    "claim": lambda tier, peer: tier.claim(Remote(peer, "offer"), KEYS),
}


@pytest.mark.parametrize("request_", REQUESTS.values(), ids=REQUESTS)
def test_a_request_cannot_make_a_node_dial_a_forbidden_address(tier, tripwire, request_):
    node = tier(allow=["127.0.0.1"])

    result = request_(node, tripwire.address).result()

    assert result.reason is Reason.DENIED
    assert "127.0.0.2 is not on the allow-list" in result.detail
    node.close()
    assert not tripwire.was_dialled()


def test_an_allowed_address_is_dialled(tier, tripwire):
    with tier(allow=["127.0.0.0/30"]).load(KEYS, tripwire.address):
        wait_until(tripwire.was_dialled)


def test_with_no_list_only_link_local_addresses_are_forbidden(tier, tripwire, monkeypatch):
    """Which addresses are link-local is tested on the decision. Here loopback stands in."""
    node = tier()
    with monkeypatch.context() as patch:
        patch.setattr(allow, "_is_link_local", lambda ip: str(ip) == "127.0.0.2")
        result = node.load(KEYS, tripwire.address).result()

    assert result.reason is Reason.DENIED
    assert "link-local" in result.detail
    assert not tripwire.was_dialled()
    with node.load(KEYS, tripwire.address):
        wait_until(tripwire.was_dialled)


@pytest.mark.parametrize("inquiry", [False, True])
@pytest.mark.usefixtures("capfd")  # Makes the server's stderr a file.
def test_a_forbidden_address_is_not_dialled_back(serve, rogue, tripwire, tier, inquiry):
    server = serve("--allow", "127.0.0.1")

    rogue(server, advertise=tripwire.address).greet(inquiry)

    log = Path(f"/proc/{server.pid}/fd/2")
    wait_until(lambda: "127.0.0.2 is not on the allow-list" in log.read_text())
    assert server.serves(tier())
    assert tripwire.address not in [peer.address for peer in inquire(server.address).status.peers]
    assert not tripwire.was_dialled()


def test_a_forbidden_member_of_the_directory_is_not_dialled(tier, tripwire, stack, tmp_path):
    redis = stack.enter_context(RedisServer(tmp_path))
    tier(peers=redis.url, advertise=tripwire.address).put(KEYS, [bytes(64)])
    node = tier(peers=redis.url, allow=["127.0.0.1"])

    wait_until(lambda: node.load(KEYS).result().reason is Reason.DENIED)

    assert not tripwire.was_dialled()


@pytest.mark.parametrize("line", ["status", "fetch --keys keys --out out"])
def test_the_commands_obey_the_list_too(tripwire, tmp_path, line):
    write_keys(tmp_path / "keys", KEYS)

    done = kvpeer(*line.split(), tripwire.address, "--allow", "127.0.0.1", cwd=tmp_path)

    assert done.returncode == 1
    assert "127.0.0.2 is not on the allow-list" in done.stderr
    assert not tripwire.was_dialled()
