"""A block is summed once, when it is stored or received, so its check covers storage too."""

import pytest

from p2p import checksums
from tests.support.caches import BLOCK_BYTES, bare_pool, intact, load, put
from tests.support.handoff import prompt
from tests.support.waiting import wait_until
from tiering import Layout, Reason
from tiering.store import pool


def rot(tier, key):
    with tier.get([key]) as held:
        tier.memory[held.slots[0], 7] ^= 1


def test_each_node_sums_a_block_once_however_often_it_serves_it(node, monkeypatch):
    summed, sums_of = [], checksums.sums_of

    def counting(memory, block_bytes, keys, slots):
        summed.extend(keys)
        return sums_of(memory, block_bytes, keys, slots)

    monkeypatch.setattr(checksums, "sums_of", counting)
    monkeypatch.setattr(pool, "sums_of", counting)
    first, second, third, keys = node(8), node(8), node(8), prompt("a")
    put(first, keys)
    assert load(second, keys, first.address).fetched == 8
    for source in (first, second):
        assert load(third, keys, source.address).fetched == 8
        third.clear()
    assert sorted(summed) == sorted(keys * 4)  # One put, and three loads.


@pytest.mark.parametrize("was", ["stored", "received", "stored in bulk"])
def test_a_block_that_rots_is_refused_dropped_by_its_holder_and_counted(node, was):
    layout = Layout(4 << 20 if was == "stored in bulk" else BLOCK_BYTES)
    holder, client, keys = node(8, layout), node(8, layout), prompt("a")
    put(client if was == "received" else holder, keys)
    if was == "received":
        load(holder, keys, client.address)
        client.clear()
    wait_until(lambda: all(holder.client.pool.sums))
    rot(holder, keys[5])

    result = load(client, keys, holder.address)
    assert (result.reason, result.usable) == (Reason.CORRUPT, 5)
    wait_until(lambda: holder.status().counts.get("rotten_blocks") == 1)
    assert (intact(holder, keys), holder.status().pool.stored) == (5, 7)
    put(holder, keys)
    assert load(node(8, layout), keys, holder.address).reason is Reason.COMPLETE


def test_a_key_stored_again_with_other_bytes_gets_a_new_sum(node):
    holder, client = node(1), node(1)
    for fill in (b"1", b"2"):
        holder.put([b"other"], [bytes(BLOCK_BYTES)])
        holder.put([b"key"], [fill * BLOCK_BYTES])
        client.clear()
        with client.load([b"key"], holder.address) as loading:
            assert loading.result().reason is Reason.COMPLETE
            assert client.get([b"key"])[0].tobytes() == fill * BLOCK_BYTES


def test_a_sum_taken_without_a_pin_is_not_kept_if_the_slot_was_refilled():
    def store(key):
        lease = blocks.lease()
        blocks.commit(lease, [key], [None], blocks.take(lease, 1))
        blocks.release(lease)

    blocks = bare_pool(1, 8)
    store(b"key")
    with blocks.read_unpinned([b"key"]) as seen:
        store(b"other")
        store(b"key")
        blocks.sum(seen)
    assert not any(blocks.sums)
    with blocks.read_unpinned([b"key"]) as seen:
        blocks.sum(seen)
    assert all(blocks.sums)
