"""A request to a real `vllm serve` that names a node outside the fleet, beside one inside it."""

import os

import pytest

from kvpeer.child import Child
from kvpeer.lab.bench.servers import attached_to
from p2p import inquire
from tests.support.command import kvpeer, serving
from tests.support.machines import BOB, Process
from tests.support.waiting import wait_until
from tests.vllm.prompts import handoff_from, pull_from
from tests.vllm.servers import BLOCK_TOKENS, START_LIMIT_S, ready, story, with_tier

pytestmark = pytest.mark.timeout(2 * START_LIMIT_S + 180)

NAMING = pull_from, lambda address: handoff_from(address)[1]


@pytest.fixture(scope="module")
def servers(serve, tmp_path_factory):
    if os.geteuid():
        pytest.skip("root is needed to act as a second user")
    socket = tmp_path_factory.mktemp("s") / "node"
    with serving("--socket", socket) as node:
        embedded, attached = ready(serve(with_tier()), serve(attached_to(socket)))
        attached.address = node.address
        wait_until(lambda: inquire(node.address).status.engines, timeout_s=90)
        yield {"PeerTier": embedded, "PeerConnector": attached}


@pytest.mark.parametrize("adapter", ["PeerTier", "PeerConnector"])
def test_a_request_that_names_an_outsider_is_recomputed(servers, adapter, tmp_path):
    server, dump = servers[adapter], tmp_path / "dump"

    def status():
        return inquire(server.address).status

    def ask_afresh(params):
        """The reply from a server that holds nothing of the prompt."""
        server.forget_on_device()
        wait_until(lambda: not status().pool.pinned)
        assert kvpeer("evict", server.address, "--all").returncode == 0
        return server.complete(prompt, params)

    text, _ = server.complete(prompt := story())
    server.forget_on_device()
    assert kvpeer("copy", server.address, dump).returncode == 0
    with serving("--load", dump) as member, Child(Process, BOB) as bob:
        outsider = bob.call("serve", "--load", dump)
        for refusals, naming in enumerate(NAMING):
            assert ask_afresh(naming(outsider)) == (text, 0)
            assert status().loads["denied"] > refusals
            assert status().counts["dials_refused"] > refusals
            assert f"user {BOB}'s" in status().failures[-1].detail

            again, cached = ask_afresh(naming(member.address))
            assert again == text and cached >= 4 * BLOCK_TOKENS
        assert "blocks_sent" not in inquire(outsider).status.counts
