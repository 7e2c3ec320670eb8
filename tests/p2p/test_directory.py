"""The directory's logic, on a fake clock and a store in memory."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2p.discovery.directory import publisher
from p2p.discovery.directory.database import ENTRY_TTL_S, LEASE_S, MAX_HOLDERS, DatabaseError
from p2p.discovery.directory.directory import MAX_CANDIDATES, Directory
from p2p.discovery.directory.holders import LEASES_PER_PASS, PASSES, PROBES_PER_PASS
from p2p.discovery.directory.membership import MAX_KNOWN
from tests.support.memory_database import MemoryDatabase


def prompt(name, length):
    return [f"{name}/{position}".encode() for position in range(length)]


def address(node):
    return f"node-{node}:7000"


class Fleet:
    def __init__(self, size, can_list_pools=True):
        self.now = 0.0
        self.store = MemoryDatabase(lambda: self.now)
        self.pools = [set() for _ in range(size)]
        self.nodes = {
            node: Directory(self.store, address(node), pool.copy if can_list_pools else None)
            for node, pool in enumerate(self.pools)
        }
        self.run(2)

    def run(self, seconds):
        for _ in range(int(seconds)):
            self.now += 1
            for directory in self.nodes.values():
                with suppress(DatabaseError):
                    while directory.tick(self.now) < self.now + 0.5:
                        pass

    def put(self, node, keys):
        self.pools[node].update(keys)
        self.nodes[node].note(keys, True, self.now)

    def evict(self, node, keys):
        self.pools[node].difference_update(keys)
        self.nodes[node].note(keys, False, self.now)

    def ask(self, node, keys):
        return self.nodes[node].candidates(keys, self.now)


@settings(deadline=None, max_examples=30)
@given(st.integers(1, 3000), st.data())
def test_the_holder_of_the_longest_prefix_comes_first_whatever_its_length(length, data):
    held = data.draw(st.integers(1, length))
    keys = prompt("chat", length)
    fleet = Fleet(12)
    fleet.put(1, keys[:held])
    fleet.put(2, keys[: held - 1])
    fleet.run(1)
    assert fleet.ask(0, keys)[0] == address(1)


def test_a_short_private_part_is_found_behind_a_system_prompt_that_everyone_holds():
    keys = prompt("chat", 2000)
    fleet = Fleet(24)
    fleet.put(1, keys[:303])
    for node in range(2, 24):
        fleet.put(node, keys[:300])
    fleet.run(1)
    assert address(1) in fleet.ask(0, keys)


def test_holders_of_different_parts_are_named_in_prompt_order():
    keys = prompt("chat", 1000)
    fleet = Fleet(12)
    for node, part in [(5, keys[:100]), (3, keys[100:103]), (9, keys[103:700])]:
        fleet.put(node, part)
    fleet.run(1)
    assert fleet.ask(0, keys) == [address(5), address(3), address(9)]


def test_a_large_fleet_asks_nobody_about_a_new_prompt_and_a_small_one_asks_everybody():
    assert Fleet(12).ask(0, prompt("new", 50)) == []
    assert Fleet(12).ask(0, []) == []
    assert sorted(Fleet(3).ask(0, prompt("new", 50))) == [address(1), address(2)]


def test_a_small_fleet_meets_a_newcomer_without_waiting_for_a_heartbeat():
    fleet = Fleet(1)
    Directory(fleet.store, address(1), list).tick(fleet.now)
    assert fleet.ask(0, prompt("chat", 5)) == [address(1)]


def test_a_node_is_never_its_own_candidate():
    fleet = Fleet(12)
    fleet.put(0, prompt("chat", 5))
    fleet.run(1)
    assert fleet.ask(0, prompt("chat", 5)) == []


def test_an_evicted_key_is_unlisted():
    keys = prompt("chat", 40)
    fleet = Fleet(12)
    fleet.put(1, keys)
    fleet.run(1)
    fleet.evict(1, keys)
    fleet.run(1)
    assert fleet.ask(0, keys) == []


def test_a_dead_holder_is_forgotten_and_does_not_hide_the_living():
    keys = prompt("chat", 1000)
    fleet = Fleet(12)
    for node, part in [(1, keys), (2, keys[:10]), (3, keys[10:20])]:
        fleet.put(node, part)
    fleet.run(1)
    del fleet.nodes[1]
    fleet.run(LEASE_S + 5)
    assert fleet.ask(0, keys) == [address(2), address(3)]
    assert all(address(1) not in directory.known() for directory in fleet.nodes.values())
    assert address(1) not in fleet.store.sample(100)


def test_work_for_each_node_and_request_does_not_grow_with_the_fleet():
    def commands(size):
        fleet = Fleet(size)
        for node in range(size):
            fleet.put(node, prompt("system", 20) + prompt(node, 100))
        fleet.run(5)
        assert all(len(directory.known()) == MAX_KNOWN for directory in fleet.nodes.values())
        fleet.store.commands = 0
        fleet.run(10)
        upkeep, costs = fleet.store.commands, []
        for node in range(size):
            fleet.store.commands = 0
            holder = (node + 1) % size
            keys = prompt("system", 20) + prompt(holder, 100) + prompt("new", 30)
            candidates = fleet.ask(node, keys)
            assert address(holder) in candidates
            assert len(candidates) <= MAX_CANDIDATES
            costs.append(fleet.store.commands)
        return upkeep / size, max(costs)

    (small_upkeep, small_request), (large_upkeep, large_request) = commands(16), commands(256)
    assert large_upkeep == small_upkeep
    assert large_request <= small_request
    assert large_request <= PASSES * (PROBES_PER_PASS + LEASES_PER_PASS)


def test_a_hot_key_lists_few_holders_spreads_their_load_and_is_not_read_every_time():
    keys = prompt("system", 4)
    fleet = Fleet(128)
    for node in range(64):
        fleet.put(node, keys)
    fleet.run(1)
    assert [len(holders) for holders in fleet.store.holders(keys)] == [MAX_HOLDERS] * 4
    first_choices = Counter(fleet.ask(node, keys)[0] for node in range(64, 128))
    assert len(first_choices) == MAX_HOLDERS
    assert max(first_choices.values()) <= 16

    fleet.store.holders = lambda keys: pytest.fail("a hot key was read again")
    assert fleet.ask(64, keys)


@pytest.mark.parametrize("can_list_pools", [True, False])
def test_a_flushed_store_refills_and_known_peers_are_asked_meanwhile(can_list_pools):
    keys = prompt("chat", 600)
    fleet = Fleet(12, can_list_pools)
    fleet.put(11, keys)
    fleet.run(1)
    known = fleet.nodes[0].known()
    fleet.store.flush()
    fleet.now += 1
    fleet.nodes[0].tick(fleet.now)
    assert fleet.ask(0, keys) == known
    fleet.run(LEASE_S + 1)
    assert fleet.store.holders(keys) == [[address(11)]] * 600
    assert fleet.ask(0, keys) == [address(11)]


def test_changes_made_during_an_outage_are_sent_after_it():
    old, new = prompt("old", 5), prompt("new", 5)
    fleet = Fleet(12)
    fleet.put(1, old)
    fleet.run(1)
    fleet.store.down = True
    fleet.evict(1, old)
    fleet.put(1, new)
    fleet.run(3)
    fleet.store.down = False
    fleet.run(1)
    assert (fleet.ask(0, old), fleet.ask(0, new)) == ([], [address(1)])


@pytest.mark.parametrize(("can_list_pools", "holders"), [(True, [address(0)]), (False, [])])
def test_entries_expire_unless_the_pool_is_known_to_hold_them(can_list_pools, holders):
    fleet = Fleet(1, can_list_pools)
    fleet.put(0, [b"key"])
    fleet.run(2 * ENTRY_TTL_S + 10)
    assert fleet.store.holders([b"key"]) == [holders]


def test_a_flood_of_changes_is_bounded_and_a_sweep_makes_up_for_it(monkeypatch):
    monkeypatch.setattr(publisher, "MAX_CHANGES", 100)
    keys = prompt("flood", 1000)
    store = MemoryDatabase(lambda: 0)
    pool = []
    sender = publisher.Publisher(store, address(0), lambda: pool)
    sender.send_batch(0)
    pool += keys
    sender.note(keys, True, 0)
    assert sender.backlog == 100
    sender.send_batch(0)
    assert store.commands == 100 + publisher.SWEPT_PER_BATCH
    sender.note(keys[-1:], False, 0)
    while sender.backlog:
        sender.send_batch(0)
    assert store.holders(keys) == [[address(0)]] * 999 + [[]]


def test_the_record_of_recent_keys_keeps_only_the_latest(monkeypatch):
    monkeypatch.setattr(publisher, "MAX_RECENT_KEYS", 2)
    recent = publisher.RecentKeys()
    recent.note([b"a", b"b", b"a", b"c"], True, 0)
    assert recent.probably_held(0) == [b"c", b"a"]
