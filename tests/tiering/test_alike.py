"""An embedded tier and an attached one answer misuse in the same way."""

from concurrent.futures import Future

import pytest

from tests.support.handoff import WAIT_S
from tests.support.waiting import wait_until
from tiering import Layout

LAYOUT, KEYS, BLOCKS = Layout(64), [b"a" * 32], [bytes(64)]


def test_a_closed_tier_stores_and_offers_nothing(open_tier):
    tier = open_tier(LAYOUT, 640)
    tier.close()
    for use in (lambda: tier.put(KEYS, BLOCKS), lambda: tier.reserve(KEYS), tier.offer):
        with pytest.raises(ValueError, match="this tier is closed"):
            use()


def test_a_callback_that_waits_for_a_lookup_is_told_why_it_cannot(open_tier):
    tier, producer, outcome = open_tier(LAYOUT, 640), open_tier(LAYOUT, 640), Future()

    def look_up(_):
        try:
            outcome.set_result(tier.lookup(KEYS, producer.address).result())
        except RuntimeError as error:
            outcome.set_exception(error)

    with producer.offer() as offer:  # The claim cannot end before its callback is in place.
        claim = tier.claim(offer.remote, KEYS)
        claim.add_done_callback(look_up)
    with pytest.raises(RuntimeError, match="cannot wait for a lookup"):
        outcome.result(WAIT_S)
    assert tier.lookup(KEYS, producer.address).result(WAIT_S).hits == [False]


def test_an_offer_that_was_promised_an_end_is_aborted_if_it_is_dropped(open_tier):
    tier = open_tier(LAYOUT, 640)
    offer = tier.offer(will_end=True)
    offer.add(KEYS, BLOCKS)
    wait_until(lambda: tier.status().pool.pinned == 1)
    del offer
    wait_until(lambda: tier.status().pool.pinned == 0)


def test_lists_and_sizes_may_be_text_as_in_a_flag(open_tier):
    text = {"allow": "127.0.0.0/8, ::1", "backends": "UCX", "max_queued_bytes": "2GiB"}
    settings = open_tier(LAYOUT, 640, **text).settings
    assert (settings.allow, settings.backends) == (("127.0.0.0/8", "::1"), ("UCX",))
    assert settings.max_queued_bytes == 2 << 30
