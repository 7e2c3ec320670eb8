"""Hand-offs between two processes on gloo, where sends and receives pair by order."""

import pytest

from tests.support.forked import forked, together
from tests.support.handoff import STALL, WAIT_S, BlockSide, prompt
from tests.support.patience import PATIENT
from tiering import Reason
from transports.faults import Fault, Rule

BLOCK_BYTES = 128 << 10  # So that each hand-off takes several slices.
SLOTS = 24
PROMPTS = {name: prompt(name) for name in ("first", "middle", "last")}
HOLDS_A_WRITE = pytest.mark.parametrize("link", [(PATIENT, PATIENT)], indirect=True, ids=[""])
# When a link breaks, the producer cannot vouch for its writes, so only a fence frees their slots.
FENCES_SOON = pytest.mark.parametrize(
    "link", [(PATIENT, PATIENT | {"drain_timeout_s": 0.05})], indirect=True, ids=[""]
)


class Link:
    def __init__(self, store, producer, consumer, producing, consuming):
        self.processes = producer, consumer
        self.producer, self.consumer = producer.call, consumer.call
        producer.begin("start_on_gloo", store, 0, BLOCK_BYTES, 4 * SLOTS, producing)
        self.address = self.consumer("start_on_gloo", store, 1, BLOCK_BYTES, SLOTS, consuming)
        producer.finish()
        self.remotes = {}

    def push(self, id, keys=None):
        self.remotes[id] = self.producer("offer", id, keys or PROMPTS[id])
        self.producer("push", id, self.address)

    def claim(self, id, keys=None):
        self.consumer("claim", self.remotes[id], keys or PROMPTS[id])

    def ending(self, id):
        result = self.consumer("result", id)
        assert self.consumer("intact", PROMPTS[id]) >= result.usable
        self.consumer("on_load", id, "release")
        return result.reason, result.usable

    def count(self, name):
        return self.consumer("status").counts.get(name, 0)

    def the_good_ones_arrive_unasked(self):
        self.consumer("await_count", "blocks_received", 16)
        for id in ("first", "last"):
            assert self.consumer("intact", PROMPTS[id]) == 8
            self.claim(id)
            assert self.consumer("result", id).fetched == 0
            assert self.ending(id) == (Reason.COMPLETE, 8)
        together(self.processes, "await_idle")


@pytest.fixture
def link(tmp_path, request):
    """A test's parameter, if it has one, is the producer's and the consumer's settings."""
    with forked(BlockSide) as producer, forked(BlockSide) as consumer:
        yield Link(tmp_path / "store", producer, consumer, *getattr(request, "param", ({}, {})))


def test_a_claim_needs_no_push(link):
    link.remotes["first"] = link.producer("offer", "first", PROMPTS["first"])
    link.claim("first")
    assert link.ending("first") == (Reason.COMPLETE, 8)
    together(link.processes, "await_idle")


def test_a_refused_push_keeps_its_turn_between_two_good_ones(link):
    too_many = prompt("middle", SLOTS + 1)
    # The producer does not hear of the refusal, so it sends every block regardless.
    link.consumer("inject", Rule(Fault.DROP, message_type="abort_fetch"))
    link.push("first")
    link.push("middle", too_many)
    link.push("last")
    link.producer("await_count", "blocks_sent", 8 + len(too_many) + 8)
    link.claim("middle", too_many)
    assert link.ending("middle") == (Reason.TOO_LARGE, 0)
    link.the_good_ones_arrive_unasked()
    assert (link.count("pushes_refused"), link.consumer("status").pool.stored) == (1, 16)


def test_a_push_that_was_released_beforehand_is_refused(link):
    link.push("first")
    link.consumer("release", link.producer("offer", "middle", PROMPTS["middle"]))
    link.producer("push", "middle", link.address)
    link.push("last")
    link.the_good_ones_arrive_unasked()
    assert (link.count("pushes_refused"), link.consumer("intact", PROMPTS["middle"])) == (1, 0)
    assert link.consumer("status").loads == {"complete": 2}


@HOLDS_A_WRITE
@pytest.mark.parametrize("is_claimed", [True, False], ids=["cancelled", "released"])
def test_an_aborted_push_keeps_its_turn_between_two_good_ones(link, is_claimed):
    link.push("first")
    link.consumer("await_count", "blocks_received", 8)
    link.producer("inject", STALL)
    link.push("middle")
    link.push("last")
    link.producer("await_fault", Fault.STALL)
    link.consumer("await_table", "client_rounds", 2)

    if is_claimed:
        link.claim("middle")
        link.consumer("on_load", "middle", "cancel")
        assert link.ending("middle") == (Reason.CANCELLED, 0)
        assert not link.consumer("on_load", "middle", "wait_until_retired", 0.05)
    else:
        link.consumer("release", link.remotes["middle"])
    assert link.consumer("status").pool.quarantined == 8

    link.producer("inject")
    if is_claimed:
        assert link.consumer("on_load", "middle", "wait_until_retired", WAIT_S)
    link.the_good_ones_arrive_unasked()
    assert link.consumer("intact", PROMPTS["middle"]) == 0


def test_a_push_that_its_producer_aborts_half_way_leaves_the_order_intact(link):
    link.push("first")
    link.remotes["middle"] = link.producer("add", "middle", PROMPTS["middle"][:5])
    link.producer("push", "middle", link.address)
    link.claim("middle")
    link.producer("abort", "middle")
    assert link.ending("middle") == (Reason.ABORTED, 5)
    link.push("last")
    link.consumer("await_count", "blocks_received", 8 + 5 + 8)
    link.the_good_ones_arrive_unasked()


@HOLDS_A_WRITE
def test_a_claim_joins_a_moving_push_and_fetches_what_was_offered_later(link):
    keys = PROMPTS["first"]
    link.producer("inject", STALL)
    link.remotes["first"] = link.producer("add", "first", keys[:5])
    link.producer("push", "first", link.address)
    link.consumer("await_table", "client_rounds", 1)
    link.claim("first")
    link.producer("add", "first", keys, 5)
    link.producer("seal", "first")
    link.producer("inject")
    assert link.ending("first") == (Reason.COMPLETE, 8)
    together(link.processes, "await_idle")
    assert link.count("blocks_received") == 8


def test_a_push_that_finds_no_room_is_fetched_by_its_claim_later(link):
    link.push("first", prompt("first", SLOTS))
    link.claim("first", prompt("first", SLOTS))
    assert link.consumer("result", "first").usable == SLOTS
    refused = link.count("pushes_refused")
    link.push("last")
    link.consumer("await_count", "pushes_refused", refused + 1)
    link.claim("last")
    link.consumer("await_table", "queued_handoffs", 1)
    link.consumer("on_load", "first", "release")
    assert link.ending("last") == (Reason.COMPLETE, 8)
    together(link.processes, "await_idle")


@FENCES_SOON
def test_a_failed_send_ends_the_link_and_fails_its_rounds_cleanly(link):
    link.push("first")
    link.consumer("await_count", "blocks_received", 8)
    link.producer("inject", Rule(Fault.REFUSE, times=1))
    for id in ("middle", "last"):
        link.push(id)
        link.claim(id)
        assert link.ending(id) == (Reason.TRANSFER_FAILED, 0)
    link.claim("first")
    assert link.ending("first") == (Reason.COMPLETE, 8)
    together(link.processes, "await_idle")


@FENCES_SOON
def test_a_producer_that_dies_in_a_push_fails_its_claim(link):
    link.producer("inject", STALL)
    link.push("first")
    link.consumer("await_table", "client_rounds", 1)
    link.claim("first")
    link.processes[0].kill()
    reason, usable = link.ending("first")
    # Gloo and ZMQ both notice, in either order.
    assert (reason in (Reason.TRANSFER_FAILED, Reason.UNREACHABLE), usable) == (True, 0)
    assert link.consumer("on_load", "first", "wait_until_retired", WAIT_S)
    link.consumer("await_idle")
