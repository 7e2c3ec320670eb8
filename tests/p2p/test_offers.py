from unittest.mock import Mock

from p2p.core.effects import Context
from p2p.core.reasons import Reason
from p2p.core.server.offers import Offers
from p2p.core.settings import Settings


def test_the_hold_of_an_offer_that_is_sure_to_end_begins_at_its_end():
    context = Context("me:1", 1, Settings(hold_timeout_s=10), Mock())
    offers = Offers(context)
    offers.open("queued", will_end=True)
    offers.open("forgotten")

    def live_after(seconds):
        context.clock.now += seconds
        while context.clock.fire_next():
            pass
        return len(offers)

    assert live_after(100) == 1
    offers.end("queued", Reason.MISS)
    assert (live_after(9), live_after(2)) == (1, 0)
