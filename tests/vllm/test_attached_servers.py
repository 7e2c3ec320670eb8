"""Real `vllm serve` processes on real nodes, with default settings. Two run at a time."""

from contextlib import ExitStack

import pytest

from p2p import inquire
from tests.support.command import serving
from tests.support.waiting import wait_until
from tests.vllm.servers import BLOCK_TOKENS, START_LIMIT_S, AttachedServer
from tests.vllm.test_default_servers import story

pytestmark = [pytest.mark.long, pytest.mark.timeout(2 * START_LIMIT_S + 180)]


def test_the_cache_outlives_a_server_and_is_shared_near_and_far(vllm_variables, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with ExitStack() as stack:

        def start(name, socket):
            server = AttachedServer(folder / socket, vllm_variables, folder / f"{name}.log")
            stack.callback(server.kill)
            return server

        def stored_by(server):
            """A prompt and its text, once its blocks are in the pool."""
            before = inquire(here.address).status.pool.stored
            text, _ = server.complete(prompt := story())
            wait_until(lambda: inquire(here.address).status.pool.stored > before)
            return prompt, text

        def is_cached(server, prompt, text):
            again, cached = server.complete(prompt)
            assert again == text
            return cached >= 4 * BLOCK_TOKENS

        here = stack.enter_context(serving("--socket", folder / "here"))
        there = stack.enter_context(serving("--socket", folder / "there", "--peers", here.address))
        first, neighbour = start("first", "here"), start("neighbour", "here")
        for server in (first, neighbour):
            server.wait_until_ready()
        assert is_cached(neighbour, *stored_by(first))
        assert not inquire(here.address).status.counts.get("blocks_sent")
        wait_until(lambda: neighbour.metric("kvpeer_attached") == 1)

        prompt, text = stored_by(first)
        for server in (first, neighbour):
            server.kill()
        successor, far = start("successor", "here"), start("far", "there")
        for server in (successor, far):
            server.wait_until_ready()
        assert is_cached(successor, prompt, text)

        wait_until(lambda: is_cached(far, *stored_by(successor)), timeout_s=90)  # CI may pause.
        wait_until(lambda: far.metric("kvpeer_blocks_total", direction="received") >= 4)
        assert inquire(there.address).status.counts["blocks_received"] >= 4
        for server, source in ((successor, "pool"), (far, "peer")):
            found = server.metric("kvpeer_tokens_found_total", source=source)
            assert 4 * BLOCK_TOKENS <= found <= server.metric("kvpeer_tokens_asked_total")
        assert inquire(there.address).status.gain.tokens_found["peer"] == found
