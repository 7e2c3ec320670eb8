"""Servers of several ranks, each over a real host pool."""

import pytest

from tests.sglang.ranks import hashes, hinting
from tests.support.command import serving
from tests.support.ports import reserved_ports
from tests.support.waiting import wait_until

KEYS = hashes(20)
NAMED = {"revision": "v1"}  # Dummy weights would differ with the number of ranks.


@pytest.fixture
def firsts():
    """The addresses of two servers, each with four free ports."""
    with reserved_ports(8) as port:
        yield f"127.0.0.1:{port}", f"127.0.0.1:{port + 4}"


def port_of(address):
    return int(address.rpartition(":")[2])


def asked_by(rank):
    return {peer.address for peer in rank.tier.status().peers}


def test_each_rank_has_a_port_and_gets_its_own_shard_from_its_counterpart(rank, firsts):
    shape = {"tp_size": 2, "pp_size": 2}
    holders, readers = (
        [rank({"listen": first, "peers": firsts}, rank=n, **shape) for n in range(4)]
        for first in firsts
    )
    for n, holder in enumerate(holders):
        holder.store(KEYS, f"shard {n}")
    for n, reader in enumerate(readers):
        assert port_of(reader.tier.address) == port_of(firsts[1]) + n
        assert reader.storage.batch_exists(KEYS) == reader.fetch(KEYS, f"shard {n}") == 20
        assert asked_by(reader) == {holders[n].tier.address}


def test_a_hint_names_a_replica_and_no_rank_takes_another_s_shard(rank, firsts):
    holders, readers = (
        [rank({"listen": first}, rank=n, tp_size=2) for n in range(2)] for first in firsts
    )
    assert [bool(holder.storage.get_kv_hint_source()) for holder in holders] == [True, False]
    for n, holder in enumerate(holders):
        holder.store(KEYS, f"shard {n}")
    assert readers[0].fetch(KEYS, extra_info=hinting(holders[1].tier.address)) == 0
    assert readers[1].fetch(KEYS, extra_info=hinting("127.0.0.1:65535")) == 0
    for n, reader in enumerate(readers):
        assert reader.fetch(KEYS, f"shard {n}", hinting(firsts[0])) == 20


@pytest.mark.parametrize(
    "shape",
    [{"tp_size": 2, "dp_size": 2}, {"tp_size": 4, "attn_dp_size": 2}],
    ids=["replicas", "attention"],
)
def test_data_parallel_replicas_find_each_other_unasked(rank, firsts, shape):
    def place(n):
        return {"rank": n % 2, "replica": n // 2} if "dp_size" in shape else {"rank": n}

    ranks = [rank({"listen": firsts[0]}, **place(n), **shape) for n in range(4)]
    for n in range(2):
        ranks[n].store(KEYS, f"shard {n}")
        assert ranks[n + 2].fetch(KEYS, f"shard {n}") == 20
        assert asked_by(ranks[n + 2]) == {ranks[n].tier.address}


def test_mla_is_stored_by_one_rank_and_read_by_all(rank, firsts):
    shape, keys = {"tp_size": 2, "is_mla": True}, hashes(550)
    holders, readers = (
        [rank({"listen": first, "peers": firsts, **NAMED}, rank=n, **shape) for n in range(2)]
        for first in firsts
    )
    assert [holder.is_writer for holder in holders] == [True, False]
    assert holders[1].tier.num_slots < len(keys) < holders[0].tier.num_slots
    holders[0].store(keys)
    for reader in [*holders, *readers]:
        assert reader.storage.batch_exists(keys) == 550
        for start in range(0, 550, 128):
            assert reader.fetch(batch := keys[start : start + 128]) == len(batch)
    assert rank({"peers": firsts[0], **NAMED}, is_mla=True).fetch(KEYS) == 20  # Whatever its ranks.


@pytest.mark.parametrize(("is_mla", "copies"), [(False, 2), (True, 1)])
def test_one_node_holds_all_the_ranks_that_attach(rank, tmp_path_factory, is_mla, copies):
    path, shards = tmp_path_factory.mktemp("s") / "node", ["", "" if is_mla else "second"]
    with serving("--socket", path, "--capacity", "8MiB"):
        ranks = [rank({"attach": str(path)}, rank=n, tp_size=2, is_mla=is_mla) for n in range(2)]
        for each, shard in zip(ranks, shards, strict=True):
            if each.is_writer:
                each.store(KEYS, shard)
        assert [each.fetch(KEYS, shard) for each, shard in zip(ranks, shards, strict=True)] == [
            20
        ] * 2
        wait_until(lambda: ranks[0].tier.status().pool.stored == 20 * copies)


def test_each_rank_s_pages_outlast_it_on_the_disk(rank, firsts, tmp_path):
    entry = {"listen": firsts[0], "disk": str(tmp_path / "disk"), "disk_capacity": "8MiB"}
    for n in range(2):
        before = rank(entry, rank=n, tp_size=2)
        before.store(KEYS, f"shard {n}")
        wait_until(lambda: before.tier.status().disk.stored == 20)  # noqa: B023
        before.storage.close()
    for n in range(2):
        after = rank(entry, rank=n, tp_size=2)
        assert after.storage.batch_exists(KEYS) == after.fetch(KEYS, f"shard {n}") == 20


def test_a_rank_that_is_closed_gives_its_pages_to_its_counterpart(rank, firsts):
    leaving, staying = (
        rank({"listen": first, "peers": firsts}, rank=1, tp_size=2) for first in firsts
    )
    leaving.store(KEYS)
    leaving.storage.close()
    assert staying.fetch(KEYS) == 20
