"""Real `vllm serve` processes with PeerConnector, on real nodes with default settings."""

import pytest

from kvpeer.lab.bench.servers import attached_to
from p2p import inquire
from tests.support.command import serving
from tests.support.waiting import wait_until
from tests.vllm.prompts import handoff_from
from tests.vllm.servers import (
    BLOCK_TOKENS,
    START_LIMIT_S,
    in_multi_connector,
    ready,
    shares,
    story,
)

pytestmark = pytest.mark.timeout(2 * START_LIMIT_S + 180)


def is_cached(server, prompt, text):
    again, cached = server.complete(prompt)
    assert again == text
    return cached >= 4 * BLOCK_TOKENS


def attach(server):
    def is_attached():
        server.complete("Hello", max_tokens=1)  # vLLM collects metrics in its steps.
        return server.metric("kvpeer_attached") == 1

    wait_until(is_attached, timeout_s=90)


def test_the_cache_outlives_a_server_and_a_server_outlives_its_node(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    with (
        serving("--socket", folder / "here") as here,
        serving("--socket", folder / "there", "--peers", here.address) as there,
    ):
        first, far = ready(*(serve(attached_to(folder / name)) for name in ("here", "there")))
        attach(first), attach(far)
        assert shares(first, far)
        wait_until(lambda: far.metric("kvpeer_blocks_total", direction="received") >= 4)
        found = far.metric("kvpeer_tokens_found_total", source="peer")
        assert inquire(there.address).status.gain.tokens_found["peer"] == found >= 4 * BLOCK_TOKENS

        prefill, decode = handoff_from(there.address)
        text, _ = far.complete(prompt := story(), prefill)
        again, cached = first.complete(prompt, decode)
        assert again == text and cached >= 4 * BLOCK_TOKENS

        before = inquire(here.address).status.pool.stored
        text, _ = first.complete(prompt := story())
        wait_until(lambda: inquire(here.address).status.pool.stored >= before + 4)
        first.kill(), far.kill()
        (successor,) = ready(serve(in_multi_connector(attached_to(folder / "here"))))
        attach(successor)
        assert is_cached(successor, prompt, text)

        here.kill()
        successor.forget_on_device()
        assert successor.complete(prompt) == (text, 0)

    with serving("--socket", folder / "here") as here:
        attach(successor)
        text, _ = successor.complete(prompt := story())
        wait_until(lambda: inquire(here.address).status.pool.stored >= 4)
        successor.forget_on_device()
        assert is_cached(successor, prompt, text)
