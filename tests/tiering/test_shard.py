from collections import Counter, defaultdict
from itertools import product

import pytest

from tiering import Remote, Shard
from tiering.ranks.shard import route

SIZES = (1, 2, 4, 8)


def offers(ranks, id="main"):
    return [Remote(f"127.0.0.1:{1000 + rank}", id) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("kv_heads", "heads"),
    [
        (8, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (2, [[0], [0], [1], [1]]),
        (1, [[0], [0], [0], [0]]),
    ],
)
def test_the_heads_of_four_ranks(kv_heads, heads):
    assert [list(Shard(kv_heads, rank, 4).heads) for rank in range(4)] == heads


def test_keys_name_the_heads_and_not_the_rank():
    halves = [Shard(4, rank, 2).keys([b"block"]) for rank in range(2)]
    assert halves[0] + halves[1] == Shard(4).keys([b"block"])
    assert len({*Shard(4).keys([b"block"]), *Shard(4, heads_per_group=2).keys([b"block"])}) == 6


def test_every_rank_gets_exactly_its_heads_and_every_producer_is_released_once():
    for kv_heads, producing, consuming, id in product(SIZES, SIZES, SIZES, "abcd"):
        producers = offers(producing, id)
        holds = {p.address: Shard(kv_heads, r, producing).heads for r, p in enumerate(producers)}
        notices = defaultdict(list)
        for rank in range(consuming):
            shard = Shard(kv_heads, rank, consuming)
            mine = route(shard, producers)
            assert sorted(g for groups in mine.reads.values() for g in groups) == [*shard.heads]
            for remote, groups in mine.reads.items():
                assert set(groups) <= set(holds[remote.address])
            for remote in [*mine.reads, *mine.unread]:
                notices[remote.address].append((remote.id, remote.reader, remote.readers))
        for producer in producers:
            readers = len(notices[producer.address]) or 1
            assert notices[producer.address] == [(id, n, readers) for n in range(readers)]


def test_replicas_share_the_requests():
    reads = (route(Shard(1), offers(4, f"request-{number}")).reads for number in range(400))
    served = Counter(remote.address for (remote,) in reads)
    assert len(served) == 4
    assert min(served.values()) > 50


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((0,), "kv_heads must be an int"),
        ((8, 2, 2), "no rank 2 of 2"),
        ((8, 0, 3), "3 ranks cannot share 8 KV heads"),
        ((8, 0, 4, 4), "holds 2 KV heads, which do not make groups of 4"),
    ],
)
def test_an_impossible_shard_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Shard(*arguments)
