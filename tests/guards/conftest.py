from contextlib import ExitStack, closing

import pytest

from tests.support.command import make_snapshot, serving
from tests.support.rogue import Rogue, Tripwire
from tiering import Layout, Reason, Tier

BLOCK_BYTES = 64
PATIENT = {"stall_timeout_s": 60, "load_timeout_s": 120, "peer_timeout_s": 120}
SETTINGS = PATIENT | {"allow_cma": False}  # Without CMA, a tier closes with no settling time.


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def tier(stack):
    def tier(slots=64, **settings):
        started = Tier(Layout(BLOCK_BYTES), slots * BLOCK_BYTES, **SETTINGS | settings)
        return stack.enter_context(started)

    return tier


@pytest.fixture
def serve(stack, tmp_path):
    """Starts `kvpeer serve`. Its `serves(tier)` says whether a tier gets its blocks, exactly."""

    def serve(*flags, num_blocks=8):
        keys, blocks = make_snapshot(tmp_path / "served", num_blocks, BLOCK_BYTES)
        flags = ("--load", tmp_path / "served", "--capacity", blocks.size, *flags)
        server = stack.enter_context(serving(*flags, "--peer-timeout-s", 120))

        def serves(client):
            client.clear()
            with client.load(keys, server.address) as load:
                assert load.result().reason is Reason.COMPLETE, load.result()
                with client.get(keys) as got:
                    return b"".join(got[i].tobytes() for i in range(len(keys))) == blocks.tobytes()

        server.keys, server.serves = keys, serves
        return server

    return serve


@pytest.fixture
def rogue(stack):
    def rogue(server, **link_options):
        return stack.enter_context(closing(Rogue(server.address, BLOCK_BYTES, **link_options)))

    return rogue


@pytest.fixture
def tripwire():
    with closing(Tripwire()) as tripwire:
        yield tripwire
