"""One rank's lookups, gets and sets, between real nodes."""

import logging
import threading
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest

from kvpeer.lab.bench.tiers import Throttle
from tests.sglang.ranks import hashes, hinting, info, tiny_model
from tests.support.command import serving
from tests.support.patience import PATIENT
from tests.support.waiting import wait_until
from tiering import Reason
from tiering.sglang import config

KEYS = hashes(40)
BLOCK_BYTES = 8192
LAYOUTS = ("page_first", "page_first_direct", "layer_first")


@pytest.mark.parametrize(
    ("layout", "is_mla", "page_size"),
    [*product(LAYOUTS, [False, True], [16]), ("page_head", False, 16), ("layer_first", False, 1)],
)
def test_pages_from_a_peer_are_exact_in_every_layout(rank, layout, is_mla, page_size):
    shape = {"hicache_mem_layout": layout, "is_mla": is_mla, "page_size": page_size}
    shape["hicache_io_backend"] = "direct" if layout == "page_first_direct" else "kernel"
    holder = rank(**shape)
    reader = rank({"peers": holder.tier.address}, **shape)
    assert reader.pool.layout == layout
    assert holder.store(KEYS[5:10]) == [True] * 5
    assert holder.store(KEYS[:30]) == [True] * 30
    assert reader.storage.batch_exists(KEYS) == 30
    assert reader.fetch(KEYS) == holder.fetch(KEYS) == 30


def test_a_prefix_may_be_partly_here_and_ends_at_its_first_gap(rank):
    holder = rank()
    reader = rank({"peers": holder.tier.address})
    reader.store(KEYS[:10])
    holder.store(KEYS[10:20] + KEYS[21:])
    assert reader.storage.batch_exists(KEYS) == reader.fetch(KEYS) == 20
    assert reader.storage.batch_exists(hashes(5, "other")) == 0


@pytest.fixture
def crawling(rank, monkeypatch):
    """A rank that answers at once, but sends a byte a second."""
    link = Throttle()
    with monkeypatch.context() as patch:
        patch.setattr(config, "Tier", partial(config.Tier, parts=link.parts))
        holder = rank(PATIENT)
    link.set(1)
    return holder


def test_a_lookup_starts_the_transfer_and_does_not_wait_for_it(rank, crawling):
    holder = crawling
    reader = rank({"peers": holder.tier.address, **PATIENT})
    holder.store(KEYS)
    assert reader.storage.batch_exists(KEYS) == 40
    wait_until(lambda: holder.tier.status().pool.pinned)

    fetched = []
    get = threading.Thread(target=lambda: fetched.append(reader.fetch(KEYS)))
    get.start()
    assert reader.storage.batch_exists(KEYS[:20]) == 20  # Nor does it wait behind that get.
    assert reader.tier.status().pool.stored == 0
    holder.tier.close()
    get.join()
    assert fetched == [0]


def test_loads_ahead_leave_room_for_a_get(rank, crawling):
    quick, reader = rank(), rank({"capacity": 20 * BLOCK_BYTES, **PATIENT})
    quick.store(KEYS)
    for prompt in "bcd":
        crawling.store(keys := hashes(10, prompt))
        assert reader.storage.batch_exists(keys, hinting(crawling.tier.address)) == 10
    wait_until(lambda: crawling.tier.status().pool.pinned)
    assert reader.fetch(KEYS, extra_info=hinting(quick.tier.address)) == 40


def test_a_get_that_never_comes_leaves_nothing_pinned(rank):
    holder = rank()
    reader = rank({"peers": holder.tier.address})
    holder.store(KEYS)
    assert reader.storage.batch_exists(KEYS) == 40
    wait_until(lambda: reader.tier.status().pool.stored == 40)
    wait_until(lambda: reader.tier.status().pool.pinned == 0)
    holder.tier.close()
    assert reader.fetch(KEYS) == 40


@pytest.mark.parametrize("looks_up", [True, False])
def test_a_prompt_longer_than_the_pool_comes_whole_with_or_without_a_lookup(rank, looks_up):
    holder = rank()
    reader = rank({"peers": holder.tier.address, "capacity": 12 * BLOCK_BYTES})
    holder.store(KEYS)
    if looks_up:
        assert reader.storage.batch_exists(KEYS) == 40
    assert reader.fetch(KEYS) == 40


def test_a_full_pool_keeps_a_prompt_s_head(rank):
    small = rank({"capacity": 40 * BLOCK_BYTES})
    small.store(KEYS[:20])
    small.store(KEYS[20:], extra_info=info(prefix_keys=KEYS[:20]))
    small.store(hashes(5, "other"))
    assert small.fetch(KEYS) == 35
    assert small.store(hashes(50, "long")) == [True] * 40 + [False] * 10


@pytest.mark.parametrize("looks_up", [True, False])
def test_a_prompt_that_was_pulled_in_batches_keeps_its_head_too(rank, looks_up):
    holder = rank()
    small = rank({"peers": holder.tier.address, "capacity": 60 * BLOCK_BYTES})
    holder.store(KEYS)
    for batch, before in (KEYS[:20], []), (KEYS[20:], KEYS[:20]):
        assert not looks_up or small.storage.batch_exists(batch, info(prefix_keys=before)) == 20
        assert small.fetch(batch, extra_info=info(prefix_keys=before)) == 20
    wait_until(lambda: not small.tier.status().pool.pinned)
    holder.tier.close()
    small.store(hashes(25, "other"))
    assert small.fetch(KEYS) == 35


def test_clear_forgets_every_page(rank):
    alone = rank()
    alone.store(KEYS)
    alone.storage.clear()
    assert alone.storage.batch_exists(KEYS) == alone.fetch(KEYS) == 0


def test_a_hint_names_a_peer_and_a_bad_one_is_ignored(rank, caplog):
    holder, reader = rank(), rank()
    holder.store(KEYS)
    assert reader.storage.consumes_kv_hints()
    with caplog.at_level(logging.WARNING, "kvpeer"):
        for _ in range(2):
            assert reader.storage.batch_exists(KEYS, hinting("no\nwhere")) == 0
    [line] = [record.message for record in caplog.records if record.name == "kvpeer"]
    assert "source_control_endpoint" in line
    assert "\n" not in line

    peer = holder.storage.get_kv_hint_source()["source_control_endpoint"].removeprefix("tcp://")
    assert reader.fetch(KEYS[:10], extra_info=hinting(peer)) == 10
    assert reader.storage.batch_exists(KEYS, hinting(peer)) == 40


def test_an_attached_rank_finds_the_node_s_peers_and_outlives_the_node(rank, tmp_path_factory):
    holder, path = rank(), tmp_path_factory.mktemp("s") / "node"
    holder.store(KEYS)
    flags = ("--peers", holder.tier.address, "--capacity", "8MiB")
    with serving("--socket", path, *flags):
        reader = rank({"attach": str(path)})
        assert reader.storage.batch_exists(KEYS) == reader.fetch(KEYS) == 40
        wait_until(lambda: reader.tier.status().pool.pinned == 0)
    wait_until(lambda: reader.tier.load([b"any"]).result().reason is Reason.UNREACHABLE)
    assert reader.storage.batch_exists(KEYS) == reader.fetch(KEYS) == 0
    assert reader.store(KEYS) == [False] * 40


@pytest.mark.parametrize("is_attached", [False, True])
def test_each_page_counts_once_in_the_gain(rank, tmp_path_factory, is_attached):
    holder, path = rank(), tmp_path_factory.mktemp("s") / "node"
    holder.store(KEYS[:30])
    holder.store(never_got := hashes(5, "never got"))
    flags = ("--peers", holder.tier.address, "--capacity", "8MiB")
    with serving("--socket", path, *flags) if is_attached else nullcontext():
        reader = rank({"attach": str(path)} if is_attached else {"peers": holder.tier.address})
        reader.store(KEYS[:10])
        assert reader.storage.batch_exists(never_got) == 5
        assert reader.storage.batch_exists(KEYS) == reader.fetch(KEYS[:30]) == 30
        assert reader.storage.batch_exists(hashes(7, "cold")) == 0

        def gain():
            gain = reader.tier.status().gain
            return gain.blocks_asked, gain.blocks_found, gain.prompts

        expected = 47, {"pool": 10, "disk": 0, "peer": 20}, {"hit": 2, "miss": 1}
        wait_until(lambda: gain() == expected)


@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        ({"pers": "a:1"}, {}, "did you mean 'peers'"),
        ({"capacity": "lots"}, {}, "'lots' is not a size"),
        ({"attach": "node", "capacity": "1GiB"}, {}, "give `kvpeer serve` --capacity"),
        ({"revision": 7}, {}, "bad setting 'revision'"),
        ({}, {"extra_config": {"interface_v1": 0}}, "interface_v1"),
        ({}, {"extra_config": {"peers": "a:1"}}, "'peers' belongs inside"),
        ({}, {"extra_config": {"kvpeer": "a:1"}}, "must be an object"),
        ({}, {"hicache_storage_backend": None}, "must be named when SGLang is launched"),
        ({}, {"tp_size": 2}, "several ranks need a port other than 0"),
    ],
)
def test_a_bad_configuration_is_refused_with_its_cause(rank, entry, options, message):
    with pytest.raises(ValueError, match=message):
        rank(entry, **options)


def test_a_hybrid_model_s_second_pool_is_refused(rank):
    with pytest.raises(ValueError, match="also has a 'swa' pool"):
        rank().storage.register_mem_host_pool_v2(rank().pool, "swa")


def test_a_pool_whose_keys_and_values_lie_apart_is_refused(rank, tmp_path):
    with pytest.raises(ValueError, match="cannot copy the pages of SGLang's AsymmetricMHA"):
        rank(model=tiny_model(tmp_path / "uneven", v_head_dim=16))
