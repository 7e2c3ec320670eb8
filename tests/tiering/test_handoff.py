"""Hand-offs over real NIXL and ZMQ. The producer is in another process, the consumer in this."""

import pytest

from tests.support.forked import forked
from tests.support.handoff import STALL, WAIT_S, BlockSide, prompt
from tests.support.patience import PATIENT
from tests.support.waiting import wait_until
from tiering import Reason, Remote
from tiering.node import handoffs
from transports.faults import Fault, Rule

BLOCK_BYTES = 4096
KEYS = prompt("main")
POLICIES = pytest.mark.parametrize("policy", ["recompute", "fail"])


class Pair:
    def __init__(self, producer):
        self.producer = producer.call
        self.consumer = BlockSide()

    def start(self, slots=16, producer=None, **consumer):
        self.address = self.producer("start", BLOCK_BYTES, 64, producer or {})
        self.consumer.start(BLOCK_BYTES, slots, consumer)
        self.tier = self.consumer.tier

    def offer(self, id="main", keys=KEYS):
        return self.producer("offer", id, keys)

    def ending(self, load, keys=KEYS):
        """The reason and the usable blocks, once those have been checked and released."""
        with load:
            result = load.result(WAIT_S)
            assert self.consumer.intact(keys) >= result.usable
        return result.reason, result.usable

    def results(self):
        return self.tier.status().loads

    def fill_the_pool(self):
        """Pin every one of the consumer's slots."""
        keys = prompt("filler", self.tier.num_slots)
        self.consumer.put(keys)
        return self.tier.get(keys)

    def recovers(self):
        """Nothing is left held on either side, and the next hand-off works."""
        self.producer("inject")
        self.producer("await_idle")
        self.consumer.await_idle()
        keys = prompt("next", 4)
        load = self.tier.claim(self.offer("next", keys), keys)
        assert self.ending(load, keys) == (Reason.COMPLETE, 4)
        self.producer("await_idle")


@pytest.fixture(scope="module")
def process():
    with forked(BlockSide) as child:
        yield child


@pytest.fixture
def pair(process):
    pair = Pair(process)
    yield pair
    pair.consumer.close()
    pair.producer("close")


def test_an_offer_is_held_until_it_has_been_claimed(pair):
    pair.start()
    remote = pair.offer()
    assert pair.producer("leftovers") == {"offers": 1, "pinned": 8}
    assert pair.ending(pair.tier.claim(remote, KEYS)) == (Reason.COMPLETE, 8)
    pair.recovers()


def test_a_claim_may_come_first_and_gets_blocks_as_they_are_computed(pair):
    pair.start()
    load = pair.tier.claim(Remote(pair.address, "main"), KEYS)
    pair.producer("await_table", "server_rounds", 1)
    pair.producer("add", "main", KEYS[:3])
    wait_until(lambda: load.progress == 3)
    assert not load.done()
    pair.producer("add", "main", KEYS, 3)
    assert pair.ending(load) == (Reason.COMPLETE, 8)
    pair.producer("seal", "main")
    pair.recovers()


@pytest.mark.parametrize(("end", "reason"), [("abort", Reason.ABORTED), ("seal", Reason.MISS)])
@pytest.mark.parametrize("is_claimed_first", [True, False])
def test_a_producer_that_stops_half_way_says_so_at_once(pair, end, reason, is_claimed_first):
    pair.start()
    remote = pair.producer("add", "main", KEYS[:5])
    if is_claimed_first:
        load = pair.tier.claim(remote, KEYS)
        wait_until(lambda: load.progress == 5)
    pair.producer(end, "main")
    if not is_claimed_first:
        load = pair.tier.claim(remote, KEYS)
    assert pair.ending(load) == (reason, 5)
    pair.recovers()


def test_a_prefix_that_the_producer_had_cached_is_sent_too(pair):
    pair.start()
    pair.producer("put", KEYS[:5])
    remote = pair.producer("add", "main", KEYS, 5)
    pair.producer("seal", "main")
    assert pair.producer("leftovers")["pinned"] == 8
    assert pair.ending(pair.tier.claim(remote, KEYS)) == (Reason.COMPLETE, 8)
    pair.recovers()


def test_a_prefix_that_the_consumer_has_is_not_sent(pair):
    pair.start()
    pair.consumer.put(KEYS[:5])
    assert pair.ending(pair.tier.claim(pair.offer(), KEYS)) == (Reason.COMPLETE, 8)
    assert pair.producer("status").counts["blocks_sent"] == 3
    pair.recovers()


@pytest.mark.parametrize(("evicted", "reason"), [(0, Reason.COMPLETE), (3, Reason.MISS)])
def test_an_expired_offer_is_served_from_what_is_still_cached(pair, evicted, reason):
    pair.start(producer={"hold_timeout_s": 0.5})  # An expired id is remembered for ten of these.
    remote = pair.offer()
    pair.producer("await_count", "offers_expired")
    pair.producer("await_idle")
    pair.producer("put", prompt("other", 64 - 8 + evicted))
    assert pair.ending(pair.tier.claim(remote, KEYS)) == (reason, 8 - evicted)
    pair.producer("await_idle")


def test_an_offer_is_aborted_by_an_exception_and_then_takes_no_blocks(pair):
    pair.start()
    with pytest.raises(MemoryError), pair.tier.offer() as offer:
        offer.add(KEYS[:2], pair.consumer.blocks(KEYS[:2]))
        raise MemoryError
    with pytest.raises(ValueError, match="sealed or aborted"):
        offer.add(KEYS)
    pair.producer("claim", offer.remote, KEYS)
    result = pair.producer("result", offer.remote.id)
    assert (result.reason, result.usable) == (Reason.ABORTED, 2)


# Release without a receive


def test_a_release_frees_the_producer_and_has_no_result(pair):
    pair.start()
    pair.tier.release(pair.offer())
    pair.producer("await_idle")
    assert pair.results() == {}
    assert pair.tier.match(KEYS) == 0
    pair.recovers()


def test_a_release_may_come_before_the_offer(pair):
    pair.start()
    pair.tier.release(Remote(pair.address, "main"))
    pair.producer("await_table", "offers", 1)
    pair.offer()
    pair.recovers()


@POLICIES
def test_a_full_local_hit_releases_the_producer_and_receives_nothing(pair, policy):
    pair.start(failure_policy=policy)
    pair.consumer.put(KEYS)
    assert pair.ending(pair.tier.claim(pair.offer(), KEYS)) == (Reason.COMPLETE, 8)
    pair.producer("await_idle")
    assert "blocks_sent" not in pair.producer("status").counts
    pair.recovers()


@POLICIES
def test_a_release_that_cannot_be_delivered_is_only_logged(pair, policy, caplog):
    pair.start(failure_policy=policy)
    pair.producer("close")
    pair.producer("start", 2 * BLOCK_BYTES, 64, {})
    remote = pair.offer()
    pair.tier.release(remote)
    wait_until(lambda: "notice not delivered: 'main': miss" in caplog.text)
    assert (pair.results(), pair.tier.status().failures) == ({}, [])

    # Nor does it spoil a full local hit, which sends the same notice.
    pair.consumer.put(KEYS)
    assert pair.ending(pair.tier.claim(remote, KEYS)) == (Reason.COMPLETE, 8)
    pair.consumer.await_idle()
    assert pair.results() == {"complete": 1}


@pytest.mark.parametrize("notice", ["release", "claim", "refusal", "abort in the queue"])
def test_every_notice_carries_the_producers_id(pair, notice):
    """The consumer never tells its tier its own id, so only the named offer can be freed."""
    pair.start()
    remote = pair.offer("cmpl-1-producer")
    pair.offer("cmpl-1", prompt("other", 3))
    match notice:
        case "release":
            pair.tier.release(remote)
        case "claim":
            assert pair.ending(pair.tier.claim(remote, KEYS))[0] is Reason.COMPLETE
        case "refusal":
            assert pair.ending(pair.tier.claim(remote, prompt("main", 17)))[0] is Reason.TOO_LARGE
        case "abort in the queue":
            with pair.fill_the_pool():
                pair.tier.claim(remote, KEYS).release()
                pair.producer("await_table", "offers", 1)
    wait_until(lambda: pair.producer("leftovers") == {"offers": 1, "pinned": 3})


def test_a_release_after_a_failed_receive_changes_nothing(pair):
    pair.start()
    remote = pair.offer()
    pair.producer("inject", Rule(Fault.REFUSE, times=1))
    assert pair.ending(pair.tier.claim(remote, KEYS)) == (Reason.TRANSFER_FAILED, 0)
    pair.tier.release(remote)
    pair.tier.release(remote)
    pair.recovers()
    assert pair.results() == {"transfer_failed": 1, "complete": 1}


def test_a_release_never_ends_another_requests_live_round(pair):
    pair.start(producer=PATIENT, **PATIENT)
    remote = pair.offer()
    pair.producer("inject", STALL)
    load = pair.tier.claim(remote, KEYS)
    pair.producer("await_fault", Fault.STALL)
    pair.tier.release(remote)
    pair.tier.release(remote)
    # Messages keep their order, so the answer shows that the producer has had both.
    assert pair.tier.lookup(KEYS, pair.address).result(WAIT_S).reason is Reason.COMPLETE
    assert pair.producer("status").pool.pinned == 8
    assert not load.done()
    pair.producer("inject")
    assert pair.ending(load) == (Reason.COMPLETE, 8)
    assert pair.results() == {"complete": 1}
    pair.recovers()


def test_a_shared_offer_is_held_until_every_reader_has_finished(pair):
    pair.start()
    pair.offer()
    first, second = (Remote(pair.address, "main", reader, 2) for reader in range(2))
    pair.tier.release(first)
    pair.tier.release(first)
    pair.tier.lookup(KEYS, pair.address).result(WAIT_S)
    assert pair.producer("leftovers") == {"offers": 1, "pinned": 8}
    pair.tier.release(second)
    pair.recovers()


# The failure policy


@POLICIES
@pytest.mark.parametrize("fault", [Fault.REFUSE, Fault.BREAK, Fault.RAISE_BEFORE_SUBMIT])
def test_a_failed_receive_has_one_ending_and_is_then_retired(pair, policy, fault):
    pair.start(failure_policy=policy, drain_timeout_s=0.05)
    load, heard = pair.tier.claim(pair.producer("add", "main", KEYS[:3]), KEYS), []
    load.add_done_callback(heard.append)
    wait_until(lambda: load.progress == 3)
    pair.producer("inject", Rule(fault, times=1))
    pair.producer("add", "main", KEYS, 3)
    pair.producer("seal", "main")

    assert load.wait_until_retired(WAIT_S)
    assert [(r.reason, r.failed, r.fetched) for r in heard] == [
        (Reason.TRANSFER_FAILED, policy == "fail", 3)
    ]
    usable = 0 if policy == "fail" else 3
    assert pair.tier.status().pool.pinned == usable
    assert pair.ending(load) == (Reason.TRANSFER_FAILED, usable)
    assert pair.results() == {"transfer_failed": 1}
    pair.recovers()


def test_a_producer_that_never_offers_costs_one_timeout(pair):
    pair.start(producer={"hold_timeout_s": 0.2})
    load = pair.tier.claim(Remote(pair.address, "main"), KEYS, timeout_s=0.2)
    assert pair.ending(load) == (Reason.TIMEOUT, 0)
    pair.producer("await_idle")
    pair.consumer.await_idle()


# Admission


@POLICIES
@pytest.mark.parametrize(
    ("limit", "cause"),
    [({"slots": 7}, "a pool of 7"), ({"max_load_blocks": 7}, "max_load_blocks (7)")],
)
def test_a_hand_off_that_can_never_fit_is_refused_on_arrival(pair, policy, limit, cause):
    pair.start(failure_policy=policy, **limit)
    with pair.fill_the_pool() as filler:  # So anything that queued would stay there.
        result = pair.tier.claim(pair.offer(), KEYS).result(WAIT_S)
        assert (result.reason, result.failed) == (Reason.TOO_LARGE, policy == "fail")
        assert cause in result.detail
        pulled = pair.tier.load(KEYS, pair.address).result(WAIT_S)  # It would take what fits.
        assert pulled.reason is (Reason.NO_SPACE if "slots" in limit else Reason.TOO_LARGE)
        pair.producer("await_idle")
        assert pair.consumer.leftovers() == {"pinned": len(filler)}
    pair.recovers()


def test_hand_offs_wait_for_capacity_in_the_order_that_they_came(pair):
    pair.start(slots=10)
    prompts = {"first": prompt("first"), "second": prompt("second"), "small": prompt("small", 2)}
    first, second, small = (pair.tier.claim(pair.offer(*it), it[1]) for it in prompts.items())
    assert first.result(WAIT_S).usable == 8
    assert pair.tier.status().tables["queued_handoffs"] == 2  # Though the small one would fit.
    first.release()
    assert pair.ending(small, prompts["small"]) == (Reason.COMPLETE, 2)
    assert pair.ending(second, prompts["second"]) == (Reason.COMPLETE, 8)
    pair.recovers()


def test_the_queue_is_bounded(pair, monkeypatch):
    monkeypatch.setattr(handoffs, "MAX_QUEUED_HANDOFFS", 1)
    pair.start()
    with pair.fill_the_pool():
        queued = pair.tier.claim(pair.offer(), KEYS)
        keys = prompt("extra")
        extra = pair.tier.claim(pair.offer("extra", keys), keys)
        assert pair.ending(extra, keys) == (Reason.OVERLOADED, 0)
    assert pair.ending(queued) == (Reason.COMPLETE, 8)
    pair.recovers()


def test_a_queued_consumer_keeps_its_offer_alive(pair):
    pair.start(producer={"hold_timeout_s": 0.2})
    with pair.fill_the_pool():
        load = pair.tier.claim(Remote(pair.address, "main"), KEYS)
        pair.producer("await_table", "offers", 1)
        pair.offer()
        pair.offer("unclaimed", prompt("unclaimed", 3))
        pair.producer("await_count", "offers_expired")
        assert pair.producer("leftovers") == {"offers": 1, "pinned": 8}
    assert pair.ending(load) == (Reason.COMPLETE, 8)
    pair.producer("await_idle")


# Aborts


@POLICIES
def test_aborting_a_queued_hand_off_gets_one_reply_without_waiting_for_capacity(pair, policy):
    pair.start(failure_policy=policy)
    with pair.fill_the_pool():
        load = pair.tier.claim(pair.offer(), KEYS)
        pair.consumer.await_table("queued_handoffs", 1)
        load.cancel()
        load.cancel()
        assert load.wait_until_retired(WAIT_S)
        assert not load.result().failed
        assert pair.ending(load) == (Reason.CANCELLED, 0)
        pair.producer("await_idle")
    assert pair.results() == {"cancelled": 1}
    pair.recovers()


def test_aborting_a_moving_hand_off_replies_at_once_and_retires_when_its_writes_end(pair):
    pair.start(producer=PATIENT, **PATIENT)
    load = pair.tier.claim(pair.producer("add", "main", KEYS[:3]), KEYS)
    wait_until(lambda: load.progress == 3)
    pair.producer("inject", STALL)
    pair.producer("add", "main", KEYS, 3)
    pair.producer("seal", "main")
    pair.producer("await_fault", Fault.STALL)

    load.cancel()
    assert pair.ending(load) == (Reason.CANCELLED, 3)
    assert pair.tier.status().pool.quarantined == 5
    assert not load.wait_until_retired(0)
    others = prompt("other", 16)
    assert pair.consumer.put(others) == 16 - 5

    pair.producer("inject")
    assert load.wait_until_retired(WAIT_S)
    assert pair.consumer.intact(others) == 16 - 5
    assert pair.results() == {"cancelled": 1}
    pair.recovers()


def test_bad_ids_and_readers_are_named(pair):
    pair.start()
    for id in ("", "a\nb", "x" * 10_000, 7):
        with pytest.raises(ValueError, match="a hand-off's id"):
            pair.tier.offer(id)
    with pytest.raises(ValueError, match="no reader 2 of 2"):
        Remote(pair.address, "main", 2, 2)
    with pytest.raises(ValueError, match="only an ordered transport"), pair.tier.offer() as offer:
        offer.push(pair.address)
    pair.consumer.await_idle()
