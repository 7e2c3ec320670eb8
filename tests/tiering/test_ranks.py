"""Hand-offs between engines whose ranks are processes, over real NIXL, ZMQ and gloo."""

import os
import signal
from contextlib import ExitStack

import numpy as np
import pytest

from kvpeer.console import Failure
from tests.support.caches import host
from tests.support.forked import forked, together
from tests.support.handoff import STALL, WAIT_S, prompt
from tests.support.paged import paged
from tests.support.patience import PATIENT
from tests.support.rank import BLOCKS, Rank, block_table, model_kv
from tests.support.waiting import wait_until
from tiering import Layout, Ranks, Reason, Shard, Tier, parse_params
from tiering.staging import HEAD_MAJOR, LATENT, TOKEN_MAJOR
from transports.faults import Fault, Rule

pytestmark = pytest.mark.slow  # Each rank is a process.

KEYS = prompt("main", BLOCKS)


def launch(stack, folder, size):
    store = folder / "store"
    return [stack.enter_context(forked(Rank, store, rank, size)) for rank in range(size)]


class Engines:
    def __init__(self, producers, consumers):
        self.producers, self.consumers = producers, consumers

    def start(self, kv_heads, heads_per_group=1, slots=64, timeout_s=WAIT_S, **settings):
        """The two sides have different layouts and block tables. One head stands for MLA."""
        self.kv_heads = kv_heads
        source, self.layout = (LATENT, LATENT) if kv_heads == 1 else (TOKEN_MAJOR, HEAD_MAJOR)
        together(
            self.producers, "start", kv_heads, source, heads_per_group, True, 64, WAIT_S, settings
        )
        options = heads_per_group, False, slots, timeout_s, settings
        together(self.consumers, "start", kv_heads, self.layout, *options)

    def prefill(self, id="main", keys=KEYS):
        replies = together(self.producers, "prefill", id, keys)
        assert replies == [replies[0]] * len(replies)
        return replies[0]

    def claim(self, params):
        together(self.consumers, "claim", params, KEYS)

    def ask(self, method, *arguments):
        return together(self.consumers, "on_load", method, *arguments)

    def decode(self):
        """What all ranks agreed, once every element of every rank's tensors has been checked."""
        answers = together(self.consumers, "decode", KEYS)
        (agreed,) = {(result.reason, result.usable, result.failed) for result, _ in answers}
        self.details = [result.detail for result, _ in answers]
        heads = model_kv(self.kv_heads, self.layout)
        if self.kv_heads < len(answers):
            heads = heads.repeat_interleave(len(answers) // self.kv_heads, dim=-2)
        for share, (_, layers) in zip(heads.chunk(len(answers), dim=-2), answers, strict=True):
            expected = paged(share, block_table("consumer")[: agreed[1]], self.layout)
            np.testing.assert_array_equal(np.stack(layers), np.stack(expected), strict=True)
        return agreed

    def blocks_sent(self):
        return [s.counts.get("blocks_sent", 0) for s in together(self.producers, "status")]

    def await_idle(self):
        """No offer expires within a test, so only the consumer's notices can have freed them."""
        together(self.producers + self.consumers, "await_idle")


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    launched = {}

    def processes(role, size):
        if (role, size) not in launched:
            launched[role, size] = launch(stack, tmp_path_factory.mktemp(role), size)
        return launched[role, size]

    with ExitStack() as stack:
        yield processes


@pytest.fixture
def start(processes):
    def start(producing, consuming, *arguments, **options):
        engines = Engines(processes("producer", producing), processes("consumer", consuming))
        engines.start(*arguments, **options)
        running.extend(engines.producers + engines.consumers)
        return engines

    running = []
    yield start
    together(running, "close")


@pytest.fixture
def doomed(tmp_path):
    """Two ranks that no other test will use."""
    with ExitStack() as stack:
        yield launch(stack, tmp_path, 2)


@pytest.mark.parametrize(
    ("producing", "consuming", "kv_heads", "heads_per_group"),
    [(2, 1, 4, 1), (1, 2, 4, 1), (4, 2, 8, 1), (4, 2, 8, 2), (4, 2, 2, 1), (1, 4, 2, 1)],
)
def test_each_rank_gets_exactly_its_heads(start, producing, consuming, kv_heads, heads_per_group):
    engines = start(producing, consuming, kv_heads, heads_per_group)
    engines.claim(engines.prefill())
    assert engines.decode() == (Reason.COMPLETE, BLOCKS, False)
    assert sum(engines.blocks_sent()) == BLOCKS * max(kv_heads, consuming) // heads_per_group
    engines.await_idle()


def test_mla_reads_from_one_rank_and_releases_the_others_without_waiting_for_it(start):
    engines = start(4, 1, kv_heads=1, **PATIENT)
    params = engines.prefill()
    together(engines.producers, "inject", STALL)
    assert together(engines.producers, "leftovers") == [{"offers": 1, "pinned": BLOCKS}] * 4
    engines.claim(params)
    wait_until(lambda: together(engines.producers, "leftovers").count({}) == 3)
    assert engines.ask("agree", 0) == [None]

    together(engines.producers, "inject")
    assert engines.decode() == (Reason.COMPLETE, BLOCKS, False)
    assert sorted(engines.blocks_sent()) == [0, 0, 0, BLOCKS]
    engines.await_idle()


def test_a_release_frees_every_producer_rank_and_has_no_result(start):
    engines = start(4, 2, kv_heads=2)
    together(engines.consumers, "release", engines.prefill())
    engines.await_idle()
    assert [status.loads for status in together(engines.consumers, "status")] == [{}, {}]


@pytest.mark.parametrize(("policy", "usable"), [("recompute", 4), ("fail", 0)])
def test_ranks_agree_on_the_shortest_prefix(start, policy, usable):
    engines = start(2, 2, kv_heads=4, failure_policy=policy)
    params = engines.producers[0].call("prefill", "main", KEYS)
    engines.producers[1].call("prefill", "main", KEYS[:4])
    engines.claim(params)
    assert engines.decode() == (Reason.MISS, usable, policy == "fail")
    assert [detail.partition(":")[0] for detail in engines.details] == ["on rank 1"] * 2
    engines.await_idle()


def test_a_rank_that_gets_nothing_ends_the_others_waiting(start):
    engines = start(2, 2, kv_heads=4)
    engines.producers[1].call("inject", Rule(Fault.REFUSE))
    engines.claim(engines.producers[1].call("prefill", "main", KEYS))  # Rank 0 has not begun.
    assert engines.decode() == (Reason.TRANSFER_FAILED, 0, False)
    assert "injected fault" in engines.details[1]
    engines.producers[0].call("prefill", "main", KEYS)
    engines.await_idle()


def test_a_cancelled_hand_off_is_retired_only_when_every_ranks_transfer_has_ended(start):
    engines = start(2, 2, kv_heads=4, **PATIENT)
    (quick, slow), (first, second) = engines.producers, engines.consumers
    slow.call("inject", STALL)
    engines.claim(engines.prefill())
    slow.call("await_fault", Fault.STALL)
    quick.call("await_idle")
    assert engines.ask("agree", 0.05) == [None, None]

    first.call("on_load", "cancel")  # On the rank whose own part is complete.
    assert engines.decode() == (Reason.CANCELLED, 0, False)
    first.call("await_idle")
    assert second.call("status").pool.quarantined == 2 * BLOCKS
    assert engines.ask("wait_until_retired", 0.05) == [False, False]

    slow.call("inject")
    assert engines.ask("wait_until_retired", WAIT_S) == [True, True]
    assert second.call("status").pool.quarantined == 0
    engines.await_idle()


def test_no_rank_counts_on_blocks_that_one_has_released(start):
    engines = start(1, 2, kv_heads=4)
    engines.claim(engines.prefill())
    engines.producers[0].call("await_idle")
    engines.consumers[1].call("on_load", "release")
    assert engines.decode() == (Reason.CANCELLED, 0, False)
    engines.await_idle()


def test_a_hand_off_is_refused_if_only_its_parts_would_fit(start):
    engines = start(2, 1, kv_heads=4, slots=3 * BLOCKS)
    engines.claim(engines.prefill())
    assert engines.decode() == (Reason.TOO_LARGE, 0, False)
    assert engines.blocks_sent() == [0, 0]
    engines.await_idle()


def test_a_part_that_is_cached_does_not_take_the_room_of_an_earlier_hand_off(start):
    engines = start(2, 1, kv_heads=4)
    small, filler = prompt("small", 2), prompt("filler", 22)
    offers = {"main": engines.prefill(), "small": engines.prefill("small", small)}
    layout = engines.producers[0].call("layout")
    with Tier(layout, 26 * layout.block_bytes) as tier:  # The first needs 24 slots.
        ranks, zeros = Ranks(tier, Shard(4)), bytes(layout.block_bytes)
        tier.put(Shard(4, 0, 2).keys(small), [zeros] * 4)
        tier.put(filler, [zeros] * 22)
        with tier.get(filler):
            first = ranks.claim(parse_params(offers["main"]).producers, KEYS)
            second = ranks.claim(parse_params(offers["small"]).producers, small)
            assert tier.status().tables["queued_handoffs"] == 4
        for load in (first, second):
            with load:
                result = load.agree(WAIT_S)
                assert result and result.reason is Reason.COMPLETE
        engines.await_idle()


@pytest.mark.parametrize(
    ("order", "reason"),
    [([0, 1, 1], Reason.INCOMPATIBLE), ([0], Reason.MISS), ([0, 0], Reason.MISS)],
)
def test_a_wrong_list_of_ranks_gives_no_wrong_heads(start, order, reason):
    engines = start(2, 2, kv_heads=4)
    params = engines.prefill()
    engines.claim(params | {"remote_ranks": [params["remote_ranks"][rank] for rank in order]})
    assert engines.decode() == (reason, 0, False)
    together([engines.producers[rank] for rank in set(order)] + engines.consumers, "await_idle")


def test_a_dead_producer_rank_fails_the_hand_off_on_every_rank(processes, doomed):
    engines = Engines(doomed, processes("consumer", 2))
    engines.start(kv_heads=4)
    params = engines.prefill()
    doomed[1].kill()
    engines.claim(params)
    assert engines.decode() == (Reason.UNREACHABLE, 0, False)
    together([doomed[0], *engines.consumers], "await_idle")
    together(engines.consumers, "close")


@pytest.mark.parametrize(("fate", "timeout_s"), [("SIGKILL", 600), ("SIGSTOP", 2)])
def test_a_lost_consumer_rank_gives_the_others_a_failure(processes, doomed, fate, timeout_s):
    engines = Engines(processes("producer", 2), doomed)
    engines.start(kv_heads=4, timeout_s=timeout_s)
    params = engines.prefill()
    survivor, victim = doomed
    os.kill(victim.pid, signal.Signals[fate])
    for _ in range(2):
        survivor.call("claim", params, KEYS)
        result = survivor.call("on_load", "agree")
        assert (result.reason, result.usable, result.failed) == (Reason.UNREACHABLE, 0, True)
        assert "a rank has died or stopped answering" in result.detail
        assert not survivor.call("on_load", "wait_until_retired")
    together([survivor, engines.producers[0]], "await_idle")
    together(engines.producers, "close")


def test_ranks_that_ask_about_different_hand_offs_are_told(processes, doomed):
    engines = Engines(processes("producer", 1), doomed)
    engines.start(kv_heads=4)
    for id, consumer in zip("ab", doomed, strict=True):
        consumer.call("claim", engines.prefill(id), KEYS)
        consumer.begin("on_load", "agree")
    for consumer in doomed:
        with pytest.raises(Failure, match="the ranks are out of step"):
            consumer.finish()
    together(engines.producers, "close")


def test_a_shard_must_match_its_group():
    with Tier(Layout(64), 64) as tier:
        with pytest.raises(ValueError, match="rank 1 of 2, but this is rank 0 of a group of 1"):
            Ranks(tier, Shard(4, 1, 2))
        with pytest.raises(ValueError, match="a claim needs the offer"):
            Ranks(tier, Shard(4)).claim((), KEYS)


def test_ranks_name_their_hosts_node_though_it_starts_later_or_moves(doomed, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "node"
    together(doomed, "attach", path)
    for _ in range(2):
        with host(path, 4096) as server:
            both = [server.node.address] * 2
            wait_until(lambda both=both: together(doomed, "addresses") == [both, both])
