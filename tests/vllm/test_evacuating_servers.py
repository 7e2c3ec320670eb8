"""Real `vllm serve` processes that leave a fleet, with default settings. Two run at a time."""

from contextlib import ExitStack

import pytest

from kvpeer.lab.vllm_host import PEER_TIER, free_port
from p2p import inquire
from tests.support.command import serving
from tests.support.waiting import wait_until
from tests.vllm.servers import BLOCK_TOKENS, START_LIMIT_S, Server
from tests.vllm.test_default_servers import story

pytestmark = [pytest.mark.long, pytest.mark.timeout(2 * START_LIMIT_S + 180)]


def test_a_successor_has_what_was_evacuated_to_a_blank_node(vllm_variables, tmp_path):
    with ExitStack() as stack:

        def start(name, *flags):
            tier = {**PEER_TIER, "host": "127.0.0.1", "port": ports[name], "peers": [blank.address]}
            server = Server(tier, vllm_variables, tmp_path / f"{name}.log", flags)
            stack.callback(server.kill)
            return server

        def last_words(server):
            """A prompt that it alone computed, and its text."""
            server.wait_until_ready()
            text, cached = server.complete(prompt := story())
            assert cached == 0
            wait_until(lambda: inquire(server.address).status.pool.stored >= 4)
            server.terminate()
            return prompt, text

        ports = {name: free_port() for name in ("hurried", "patient", "successor")}
        fleet = ",".join(f"127.0.0.1:{port}" for port in ports.values())
        blank = stack.enter_context(serving("--peers", fleet))
        hurried, patient = start("hurried"), start("patient", "--shutdown-timeout", "60")
        lost, lost_text = last_words(hurried)  # By default vLLM kills its engine at once.
        kept, kept_text = last_words(patient)
        assert "PeerTier is stopping, and gave away" in patient.log()

        (successor := start("successor")).wait_until_ready()
        text, cached = successor.complete(kept)
        print(f"cached with evacuation: {cached} tokens")
        assert text == kept_text and cached >= 4 * BLOCK_TOKENS
        assert successor.complete(lost) == (lost_text, 0)

        def reported():
            successor.complete("Hello")  # vLLM collects metrics in its steps.
            return successor.metric("kvpeer_tokens_found_total", source="peer")

        assert wait_until(reported) == cached
        assert successor.metric("kvpeer_stored_blocks") >= cached / BLOCK_TOKENS
