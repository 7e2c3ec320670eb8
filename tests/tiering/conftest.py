from contextlib import ExitStack
from itertools import count

import pytest

from tests.support.caches import host
from tiering import Tier, attach


@pytest.fixture(params=["embedded", "attached"])
def open_tier(request, tmp_path_factory):
    """Makes a `Tier`, or its equal that is attached to a node of its own."""
    folder, numbers = tmp_path_factory.mktemp("s"), count()
    with ExitStack() as stack:

        def open_tier(layout, capacity, **settings):
            if request.param == "embedded":
                return stack.enter_context(Tier(layout, capacity, **settings))
            path = folder / str(next(numbers))
            stack.enter_context(host(path, capacity, **settings))
            return stack.enter_context(attach(layout, path))

        yield open_tier
