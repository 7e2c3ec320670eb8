from unittest.mock import Mock

import pytest

from p2p.core.effects import Context
from p2p.core.reasons import Reason
from p2p.core.server.offers import Offers
from p2p.core.settings import Settings


@pytest.fixture
def context():
    return Context("me:1", 1, Settings(hold_timeout_s=10), Mock())


@pytest.fixture
def offers(context):
    return Offers(context)


@pytest.fixture
def live_after(context, offers):
    def live_after(seconds):
        context.clock.now += seconds
        while context.clock.fire_next():
            pass
        return len(offers)

    return live_after


def test_the_hold_of_an_offer_that_is_sure_to_end_begins_at_its_last_end(offers, live_after):
    offers.open("queued", will_end=True)
    offers.open("queued", will_end=True)
    offers.open("forgotten")

    for _ in range(2):
        assert (live_after(100), offers.ending("queued")) == (1, None)
        offers.end("queued", Reason.MISS)
    assert (live_after(9), live_after(2)) == (1, 0)


def test_a_producer_that_forgets_its_offer_does_not_keep_a_shared_id_for_ever(offers, live_after):
    offers.open("shared")
    offers.open("shared", will_end=True)
    offers.end("shared", Reason.MISS)
    assert (live_after(11), offers.ending("shared")) == (0, Reason.MISS)


@pytest.mark.parametrize(
    ("endings", "last"),
    [
        ([Reason.ABORTED, Reason.MISS], Reason.MISS),
        ([Reason.MISS, Reason.ABORTED], Reason.MISS),
        ([Reason.ABORTED, Reason.ABORTED], Reason.ABORTED),
    ],
)
def test_a_shared_id_is_aborted_only_by_all_of_its_producers(offers, endings, last):
    offers.open("shared")
    offers.open("shared")
    heard = []
    for ending in endings:
        offers.end("shared", ending)
        heard.append(offers.ending("shared"))
    assert (heard, len(offers)) == ([None, last], last is Reason.MISS)


def test_a_reset_ends_every_producer_of_an_id_and_it_can_be_opened_again(offers):
    offers.open("shared", will_end=True)
    offers.open("shared", will_end=True)
    offers.abort_all()
    assert (len(offers), offers.ending("shared")) == (0, Reason.ABORTED)

    offers.end("shared", Reason.ABORTED)
    offers.open("shared")
    offers.end("shared", Reason.MISS)
    assert (len(offers), offers.ending("shared")) == (1, Reason.MISS)


def test_each_reader_releases_a_shared_id_once_for_each_producer(offers):
    for _ in range(2):
        offers.open("shared")
        offers.end("shared", Reason.MISS)
    live = []
    for reader in (0, 0, 0, 1, 1):
        offers.release("shared", reader, readers=2)
        live.append(len(offers))
    assert live == [1, 1, 1, 1, 0]
