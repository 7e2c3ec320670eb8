"""Two engines that differ in a field must not meet through a store that began without it."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from p2p.interface import STOCK_LABEL
from tests.support.caches import BLOCK_BYTES, LAYOUT, intact, load, put
from tests.support.handoff import prompt
from tests.support.ports import reserved_ports
from tiering import Reason, Tier, attach
from tiering.host.node import HostNode

X, Y = (replace(LAYOUT, fields={**LAYOUT.fields, "lora": name}) for name in "xy")
KEYS, CAPACITY = prompt("a"), 16 * BLOCK_BYTES
DIFFERS = "lora is 'y' here and 'x' there"


@pytest.fixture
def open_tier():
    with ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(Tier(*arguments, **settings))


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "node"


def test_a_hosts_node_its_peers_and_its_disk_keep_them_apart(open_tier, path, tmp_path):
    disk, peer = {"disk": tmp_path, "disk_capacity": CAPACITY}, open_tier(Y, CAPACITY)
    with HostNode(path, CAPACITY, LAYOUT, **disk) as node:
        node.start()
        assert load(peer, KEYS, node.tier.address).reason is Reason.MISS
        with attach(X, path) as engine, attach(LAYOUT, path) as plain:
            put(engine, KEYS)
            assert intact(plain, KEYS) == len(KEYS)
        with pytest.raises(ValueError, match=DIFFERS):
            attach(Y, path)
        assert load(peer, KEYS, node.tier.address).usable == 0
    with pytest.raises(ValueError, match=DIFFERS):
        open_tier(Y, CAPACITY, **disk)


def test_a_tier_states_the_fields_of_all_that_its_disk_has_held(open_tier, tmp_path):
    disk = {"disk": tmp_path, "disk_capacity": CAPACITY}
    open_tier(LAYOUT, CAPACITY, **disk).close()
    with open_tier(X, CAPACITY, **disk) as writer:
        put(writer, KEYS)
    plain = open_tier(LAYOUT, CAPACITY, **disk)
    assert DIFFERS in load(open_tier(Y, CAPACITY), KEYS, plain.address).detail
    assert load(plain, KEYS).from_disk == len(KEYS)


def test_a_receiver_states_the_fields_of_what_it_was_given(open_tier):
    with reserved_ports(2) as port:
        both = [f"127.0.0.1:{port + number}" for number in range(2)]
        leaver = open_tier(X, CAPACITY, listen=both[0], peers=both)
        receiver = open_tier(LAYOUT, CAPACITY, listen=both[1], peers=both)
        put(leaver, KEYS)
        assert leaver.evacuate().copied == len(KEYS)
        assert DIFFERS in load(open_tier(Y, CAPACITY), KEYS, receiver.address).detail


def test_a_node_with_no_fingerprint_admits_no_engine_that_has_one(path):
    with HostNode(path, CAPACITY, replace(LAYOUT, fingerprint="")) as node:
        node.start()
        with pytest.raises(ValueError, match="fingerprint is 'a model' here and '' there"):
            attach(LAYOUT, path)


def test_one_engines_weights_are_never_stated_with_anothers_name(tmp_path_factory):
    def labelled(name):
        return replace(LAYOUT, fields={STOCK_LABEL: name}).with_weights(name)

    with HostNode(path := tmp_path_factory.mktemp("s") / "node", CAPACITY) as node:
        node.start()
        with attach(labelled("a"), path) as first, attach(labelled("b"), path):
            first.name_weights("a, updated")
            first.status()  # It is answered after that.
            node.tier.admit(labelled("copied"), is_engine=False)
            assert node.tier.layout == labelled("a").with_weights("a, updated")
