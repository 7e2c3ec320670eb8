"""One node, many models: they share its memory, its disk and its port, and never a block."""

import gc
import itertools
import shutil
import threading
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from prometheus_client import CollectorRegistry

from kvpeer.contents import block_for
from p2p import Settings
from p2p.interface import STOCK_LABEL
from tests.support.caches import BLOCK_BYTES, LAYOUT, host
from tests.support.handoff import prompt
from tests.support.ports import reserved_ports
from tests.support.waiting import wait_until
from tiering import Layout, Reason, Remote, Tier, attach
from tiering.metrics import MAX_LABELLED_MODELS, Collector
from tiering.node.node import Node

X, Y = (replace(LAYOUT, fields={**LAYOUT.fields, "lora": name}) for name in "xy")
WIDE = Layout(3 * BLOCK_BYTES + 8, "another model", fields={"model": "wide"})
KEYS, CAPACITY = prompt("a"), 64 * BLOCK_BYTES
DIFFERS = "lora is 'y' here and 'x' there"


def own_block(tier, key):
    """Every model has the same keys here, and its own bytes."""
    return block_for(tier.layout.id + key, tier.layout.block_bytes)


def put(tier, keys):
    return tier.put(keys, (own_block(tier, key) for key in keys))


def intact(tier, keys):
    with tier.get(keys) as held:
        assert all(
            (block == own_block(tier, key)).all() for key, block in zip(keys, held, strict=False)
        )
        return len(held)


def load(tier, keys, peer=None):
    with tier.load(keys, peer) as loading:
        result = loading.result()
        assert intact(tier, keys) == result.usable
        return result


def stored(node):
    return {model.id: model.stored for model in node.status().models}


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "node"


def test_each_model_has_its_own_blocks_in_the_pool_at_a_peer_and_after_a_restart(
    keep, path, tmp_path
):
    disk, layouts = (
        {"disk": tmp_path, "disk_capacity": CAPACITY},
        [X, Y, X.with_weights("new"), WIDE],
    )
    with host(path, CAPACITY, **disk) as server:
        for layout in layouts:
            with attach(layout, path) as engine:
                assert (engine.match(KEYS), put(engine, KEYS)) == (0, len(KEYS))
        assert stored(server.node) == {layout.short_id: len(KEYS) for layout in layouts}
        for layout in (Y, WIDE):
            with Tier(layout, CAPACITY) as peer:
                assert load(peer, KEYS, server.node.address).usable == len(KEYS)
    address = keep(host(path, CAPACITY, **disk)).node.address
    assert load(keep(Tier(WIDE, CAPACITY)), KEYS, address).usable == len(KEYS)
    for layout in layouts[:3]:
        assert load(keep(attach(layout, path)), KEYS).from_disk == len(KEYS)


def test_a_member_that_lacks_the_model_is_a_healthy_miss_until_it_has_it(keep, path):
    address = keep(host(path, CAPACITY)).node.address
    peer = keep(Tier(Y, CAPACITY, peers=[address]))
    assert "has no model yet" in load(peer, KEYS, address).detail
    put(keep(attach(WIDE, path)), KEYS), put(keep(attach(X, path)), KEYS)
    result = load(peer, KEYS)
    assert result.reason is Reason.MISS and DIFFERS in result.detail
    status = peer.status()
    assert [row.state for row in status.peers] == ["ready"] and not status.failures
    put(keep(attach(Y, path)), KEYS)
    assert load(peer, KEYS).usable == len(KEYS)


def test_a_peer_that_met_an_engine_with_unnamed_weights_finds_the_named_ones(keep, path):
    node, named = keep(host(path, CAPACITY)).node, X.with_weights("new")
    keep(attach(X, path))
    client = keep(Tier(named, CAPACITY))
    assert load(client, KEYS, node.address).reason is Reason.MISS
    put(keep(attach(named, path)), KEYS)
    wait_until(lambda: load(client, KEYS, node.address).usable == len(KEYS))


def test_a_hand_off_of_one_model_does_not_wait_behind_anothers(keep, path):
    keep(host(path, CAPACITY))
    greedy, modest = keep(attach(X, path)), keep(attach(Y, path))
    put(greedy, many := [b"%d" % n for n in range(64)])
    pins, producer = greedy.get(many), keep(Tier(Y, CAPACITY))
    stuck = greedy.claim(Remote(producer.address, "never"), KEYS)
    with producer.offer() as offer:
        offer.add(KEYS[:2], [own_block(producer, key) for key in KEYS[:2]])
    assert modest.claim(offer.remote, KEYS[:2]).result().usable == intact(modest, KEYS) == 2
    assert not stuck.done() and len(pins) < 64


@pytest.mark.parametrize("other", [Y, WIDE], ids=["same size", "another size"])
def test_a_model_in_use_is_never_starved_by_anothers_pins(keep, path, other):
    keep(host(path, 4 * CAPACITY))
    greedy, modest = keep(attach(X, path)), keep(attach(other, path))
    put(greedy, many := [b"%d" % n for n in range(256)])
    with greedy.get(many) as pins:
        assert len(pins) > 200 and put(modest, KEYS[:4]) == intact(modest, KEYS) == 4


@pytest.mark.slow
def test_the_memory_follows_the_traffic_among_three_block_sizes(keep, path):
    capacity = 256 << 20
    node = keep(host(path, capacity)).node
    engines = [keep(attach(Layout(size), path)) for size in (32 << 10, 1280 << 10, 2 << 20)]
    prompts, serials = {engine: [] for engine in engines}, itertools.count()
    for engine in [*engines, engines[1], engines[0]]:
        own, size = prompts[engine], engine.layout.block_bytes
        for _ in range(3 * capacity // 2 // (8 << 20)):
            own.append([b"%d" % next(serials) for _ in range((8 << 20) // size)])
            assert put(engine, own[-1]) == len(own[-1])
        assert stored(node)[engine.layout.short_id] * size >= 0.9 * capacity
        assert sum(intact(engine, keys) for keys in own) * size >= 0.9 * capacity


def test_room_goes_to_the_blocks_that_are_worth_most_whatever_their_size(keep, path):
    keep(host(path, 16 * CAPACITY))
    small, wide = keep(attach(X, path)), keep(attach(WIDE, path))
    put(small, hot := [b"hot %d" % n for n in range(256)])
    put(small, cold := [b"cold %d" % n for n in range(512)])
    for number in range(100):
        assert intact(small, hot) == len(hot)
        assert put(wide, [b"%d.%d" % (number, n) for n in range(8)]) == 8
    assert (intact(small, hot), intact(small, cold)) == (len(hot), 0)


def test_models_share_the_disks_budget_and_an_unused_one_fades_out(keep, path, tmp_path):
    node = keep(host(path, CAPACITY, disk=tmp_path, disk_capacity=2 * CAPACITY)).node
    with attach(WIDE, path) as old:
        put(old, KEYS)
    new = keep(attach(X, path))
    for number in range(32):
        put(new, [b"%d.%d" % (number, n) for n in range(8)])
        assert node.flush(60, is_durable=False)
    wait_until(lambda: [model.id for model in node.status().models] == [X.short_id])
    wait_until(lambda: not list(tmp_path.glob(f"*-{WIDE.block_bytes}")))
    status = node.status()
    assert (status.pool.slots, status.disk.stored) == (64, 128)


def test_the_second_format_of_a_disk_opens(keep, path, tmp_path):
    shutil.copytree(Path(__file__).parent / "data" / "disk-format-2", tmp_path / "disk")
    keep(host(path, CAPACITY, disk=tmp_path / "disk", disk_capacity=CAPACITY))
    for layout in (Layout(64, "sample"), Layout(96, "other", "0", {"model": "other"})):
        assert load(keep(attach(layout, path)), [b"one", b"two", b"three"]).from_disk == 3


def test_a_tier_leaves_other_models_on_its_disk_until_it_needs_their_room(tmp_path):
    disk = {"disk": tmp_path, "disk_capacity": CAPACITY}
    for layout in (X, WIDE, Y):
        with Tier(layout, CAPACITY, **disk) as tier:
            assert (load(tier, KEYS).usable, put(tier, KEYS)) == (0, len(KEYS))
            assert tier.num_slots == CAPACITY // layout.block_bytes
    for layout in (X, WIDE, Y):
        with Tier(layout, CAPACITY, **disk) as tier:
            assert load(tier, KEYS).from_disk == len(KEYS)


def test_an_evacuation_moves_every_model_to_members_that_take_it(keep, path):
    with reserved_ports(3) as port:
        fleet = [f"127.0.0.1:{port + number}" for number in range(3)]
        leaver = keep(host(path, CAPACITY, listen=fleet[0], peers=fleet)).node
        only_y = keep(Tier(Y, 4 * CAPACITY, listen=fleet[1], peers=fleet))
        blank = keep(host(f"{path}2", CAPACITY, listen=fleet[2], peers=fleet)).node
    for layout in (X, Y, WIDE):
        put(keep(attach(layout, path)), KEYS)
    moved = leaver.evacuate()
    assert (moved.copied, moved.reason) == (3 * len(KEYS), Reason.COMPLETE)
    assert stored(blank) == {X.short_id: len(KEYS), WIDE.short_id: len(KEYS)}
    assert intact(only_y, KEYS) == intact(keep(attach(WIDE, f"{path}2")), KEYS) == len(KEYS)


def test_an_engines_own_node_takes_no_other_models_blocks(keep):
    with reserved_ports(2) as port:
        both = [f"127.0.0.1:{port + number}" for number in range(2)]
        leaver = keep(Tier(Y, CAPACITY, listen=both[0], peers=both))
        receiver = keep(Tier(X, CAPACITY, listen=both[1], peers=both))
    put(leaver, KEYS)
    moved = leaver.evacuate()
    assert (moved.copied, receiver.match(KEYS)) == (0, 0) and DIFFERS in moved.detail


def test_clearing_an_attached_engine_forgets_its_model_and_no_other(keep, path):
    keep(host(path, CAPACITY))
    first, twin, other = (keep(attach(layout, path)) for layout in (X, X, Y))
    put(first, KEYS), put(other, KEYS)
    first.clear()
    assert (twin.match(KEYS), intact(other, KEYS)) == (0, len(KEYS))


def test_an_engine_with_new_weights_is_another_model_and_can_go_back(keep, path):
    def labelled(name):
        return replace(LAYOUT, fields={STOCK_LABEL: name}).with_weights(name)

    node = keep(host(path, CAPACITY)).node
    first, second = keep(attach(labelled("a"), path)), keep(attach(labelled("b"), path))
    put(first, KEYS)
    first.name_weights("a, updated")
    assert first.match(KEYS) == 0
    stated = [model.layout for model in node.status().models]
    assert stated == [labelled("a").with_weights("a, updated"), second.layout, labelled("a")]
    first.name_weights("a")
    assert intact(first, KEYS) == len(KEYS)


def test_a_block_that_the_node_can_never_hold_is_refused_at_the_engines_start(keep, path):
    keep(host(path, BLOCK_BYTES))
    with pytest.raises(ValueError, match="capacity of 4096 bytes cannot hold a block of 12296"):
        attach(WIDE, path)


@pytest.mark.slow
def test_a_thousand_models_come_and_go_and_leave_nothing_behind(keep, path, tmp_path):
    node = keep(host(path, CAPACITY, disk=tmp_path, disk_capacity=2 * CAPACITY)).node
    resident, serials = keep(attach(X, path)), itertools.count()
    peer = keep(host(f"{path}2", CAPACITY, peers=[node.address])).node
    put(resident, KEYS), load(keep(attach(X, f"{path}2")), KEYS)  # The two stay connected.
    (registry := CollectorRegistry()).register(Collector(node.status))

    def series():
        return {
            (s.name, *s.labels.values()) for family in registry.collect() for s in family.samples
        }

    def come_and_go(count):
        most_labels = 0
        for number in itertools.islice(serials, count):
            layout = Layout(BLOCK_BYTES + 8 * (number % 5), fields={"model": str(number)})
            with attach(layout, path) as engine:
                assert put(engine, KEYS[:2]) == intact(engine, KEYS) == 2
            if number % 20 == 0:
                with attach(layout, f"{path}2") as elsewhere:
                    assert load(elsewhere, KEYS[:2]).usable == 2
                    elsewhere.clear()
                labels = [each for each in series() if each[0] == "kvpeer_model_pool_bytes"]
                most_labels = max(most_labels, len(labels))
        assert most_labels == MAX_LABELLED_MODELS + 1
        while len(node.status().models) > 1:
            put(resident, [b"%d" % next(serials) for _ in range(32)])
            node.flush(60, is_durable=False)
        wait_until(lambda: len(node.models.by_size) == len(peer.models.by_size) == 1)
        node.flush(60)

    def usage():
        gc.collect()
        return psutil.Process().num_fds(), threading.active_count(), series()

    def traced_bytes():
        """What eviction learns from grows for many turnovers of the pool, to a fixed size."""
        rest = [tracemalloc.Filter(False, f"*/store/{name}.py") for name in ("learner", "worth")]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(rest).traces)

    come_and_go(100)  # So that every thread and table that starts on first use has started.
    tracemalloc.start()
    try:
        come_and_go(40)
        before, bytes_before = usage(), traced_bytes()
        come_and_go(1000)
        wait_until(lambda: usage() == before)
        assert traced_bytes() - bytes_before < 200_000  # 200 for each model.
    finally:
        tracemalloc.stop()


def test_a_node_that_never_started_closes_without_waiting_for_its_driver(monkeypatch):
    unstarted = Node(1 << 20, Settings())
    monkeypatch.setattr(unstarted.peering, "reset", lambda: pytest.fail("it would wait in vain"))
    unstarted.close()
    assert unstarted.peering.is_closed
