"""Two real `vllm serve` processes with SmolLM2, PeerTier and default settings."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from kvpeer.files.promptfile import read_prompt
from kvpeer.files.snapshot import Snapshot
from kvpeer.lab.vllm_host import STOCK, free_port
from kvpeer.models import tokenize
from p2p import inquire
from tests.support.command import kvpeer, serving
from tests.support.waiting import wait_until
from tests.vllm.prompts import handoff_from, pull_from
from tests.vllm.servers import BLOCK_TOKENS, MODEL, START_LIMIT_S, ready, shares, with_tier

pytestmark = pytest.mark.timeout(START_LIMIT_S + 180)

ANIMALS = ["otter", "heron", "badger", "lynx", "toad", "moth", "viper", "stoat", "crane", "newt"]

_random = random.Random(0)


@pytest.fixture(scope="module")
def spare_port():
    return free_port()


@pytest.fixture(scope="module")
def servers(serve, spare_port):
    """Only the first lists the other in `peers`, so the second loads only when it is told to."""
    spawned = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # As vLLM does by default.
    second = serve(with_tier(stock_peers=True), variables=spawned)
    peers = [second.address, f"127.0.0.1:{spare_port}"]
    return ready(serve(with_tier(peers=peers)), second)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def story(tokenizer):
    """A new prompt, whose answer is in its first block, and how many of its tokens can load."""

    def make():
        code = str(_random.randrange(10_000, 100_000))
        walks = (f"On day {day} we saw a {_random.choice(ANIMALS)}." for day in range(1, 25))
        text = f"The door's code is {code}. {' '.join(walks)} Remember: The door's code is"
        return text, code, (len(tokenizer.encode(text)) - 1) // BLOCK_TOKENS * BLOCK_TOKENS

    return make


def status(server):
    return inquire(server.address).status


def computed_on(server, prompt, code, params=None):
    text, cached = server.complete(prompt, params)
    assert cached == 0
    assert code in text  # So an equal text elsewhere shows that the KV arrived.
    return text


def test_a_pull_is_cached_and_gives_the_same_text(servers, story):
    (first, second), (prompt, code, loadable) = servers, story()
    text = computed_on(first, prompt, code)

    assert second.complete(prompt, pull_from(first.address)) == (text, loadable)


def test_a_handoff_with_prefill_first(servers, story):
    (first, second), (prompt, code, loadable) = servers, story()
    prefill, decode = handoff_from(first.address)
    text = computed_on(first, prompt, code, prefill)

    assert second.complete(prompt, decode) == (text, loadable)
    wait_until(lambda: status(first).pool.pinned == 0)


def test_a_handoff_with_decode_first(servers, story):
    (first, second), (prompt, code, loadable) = servers, story()
    prefill, decode = handoff_from(first.address)
    with ThreadPoolExecutor() as pool:
        decoding = pool.submit(second.complete, prompt, decode)
        wait_until(lambda: status(second).tables["loads"])
        text = computed_on(first, prompt, code, prefill)

        assert decoding.result() == (text, loadable)
    wait_until(lambda: status(first).pool.pinned == 0)


def test_peers_share_a_prefix_without_any_parameters(servers, story):
    (first, second), (prompt, code, loadable) = servers, story()
    text = computed_on(second, prompt, code)

    assert first.complete(prompt) == (text, loadable)


def test_with_its_peer_frozen_a_server_gives_the_same_text(servers, story):
    (first, second), (prompt, code, _) = servers, story()
    text = computed_on(first, prompt, code)
    with first.frozen():
        assert second.complete(prompt, pull_from(first.address)) == (text, 0)

    def a_pull_hits():
        prompt, _, loadable = story()
        text, _ = first.complete(prompt)
        return second.complete(prompt, pull_from(first.address)) == (text, loadable)

    wait_until(a_pull_hits, timeout_s=120)


def test_malformed_parameters_are_named_in_the_log(servers, story):
    (_, second), (prompt, code, _) = servers, story()
    computed_on(second, prompt, code, {"remote_kv_source": {"remote_host": 5}})

    wait_until(lambda: "remote_kv_source.remote_host" in second.log())


def test_metrics_appear_on_vllms_own_page(servers, story):
    (first, second), (prompt, code, loadable) = servers, story()
    computed_on(first, prompt, code)
    assert second.complete(prompt, pull_from(first.address))[1] == loadable

    counted = status(second)
    received = counted.counts["blocks_received"]
    wait_until(lambda: second.metric("kvpeer_blocks_total", direction="received") == received)
    assert second.metric("kvpeer_loads_total", reason="complete") == counted.loads["complete"]
    assert second.metric("kvpeer_load_seconds_count") == sum(counted.loads.values())
    assert second.metric("kvpeer_pool_slots") == counted.pool.slots
    by_source = second.metric("vllm:prompt_tokens_cached_by_source_total", source="p2p")
    assert by_source == received * BLOCK_TOKENS


def test_status_shows_an_idle_server(servers, story):
    (first, _), (prompt, code, _) = servers, story()
    computed_on(first, prompt, code)
    wait_until(lambda: first.metric("vllm:num_requests_running") == 0)

    ran = kvpeer("status", first.address, "--json")
    assert ran.returncode == 0, ran.stderr
    assert MODEL in ran.stdout
    shown = json.loads(ran.stdout)
    assert shown["address"] == first.address
    assert shown["pool"]["block_bytes"] == 30 * 2 * 3 * 64 * 4 * BLOCK_TOKENS
    assert shown["prefill_tokens_per_s"] > 0


def test_lookup_and_fetch_derive_the_servers_keys(servers, story, tmp_path):
    (first, second), (prompt, _, loadable) = servers, story()
    second.complete(prompt, cache_salt="tenant")
    (tmp_path / "prompt.txt").write_text(prompt)
    wanted = ["--model", MODEL, "--prompt-file", tmp_path / "prompt.txt", "--salt", "tenant"]

    ran = kvpeer("fetch", second.address, *wanted, "--out", tmp_path / "kv", "--json")
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["fetched"] >= loadable // BLOCK_TOKENS
    assert Snapshot(tmp_path / "kv").layouts[0].model_name == MODEL
    assert kvpeer("lookup", second.address, "--keys", tmp_path / "kv").returncode == 0
    assert kvpeer("lookup", first.address, "--keys", tmp_path / "kv").returncode == 3


def test_a_requests_json_gives_the_tokens_that_the_server_makes_of_it(servers, tmp_path):
    parts = [{"type": "text", "text": "Which animal"}, {"type": "text", "text": "did we see?"}]
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "content": "An otter"}]
    for request in [
        {"messages": chat[:1]},
        {"messages": chat, "add_generation_prompt": False, "continue_final_message": True},
        {"prompt": "<|im_start|>assistant\n"},
    ]:
        (tmp_path / "request.json").write_text(json.dumps(request))
        served = servers[0].post("/tokenize", model=MODEL, **request)["tokens"]
        assert tokenize(MODEL, read_prompt(tmp_path / "request.json")) == served


def test_a_stock_server_pulls_and_hands_off_in_both_directions(servers, serve, story):
    (_, ours), (stock,) = servers, ready(serve(with_tier(STOCK)))
    try:
        for holder, client in ((stock, ours), (ours, stock)):
            # Stock misses until its session is open.
            wait_until(lambda h=holder, c=client: shares(h, c, pull_from(h.address)), timeout_s=90)
            (prompt, code, loadable), (prefill, decode) = story(), handoff_from(holder.address)
            text = computed_on(holder, prompt, code, prefill)
            assert client.complete(prompt, decode) == (text, loadable)
    finally:
        stock.kill()  # Its NIXL thread spins on a core.


def test_a_server_that_stops_evacuates_to_a_blank_node(servers, story, spare_port):
    """It comes last, since it stops the first server."""
    (first, second), (prompt, code, loadable) = servers, story()
    text = computed_on(first, prompt, code)
    with serving("--listen", f"127.0.0.1:{spare_port}", "--peers", first.address) as blank:
        wait_until(lambda: "down" not in {peer.state for peer in status(first).peers[:2]})
        first.terminate()
        assert "PeerTier is stopping, and gave away" in first.log()
        assert second.complete(prompt, pull_from(blank.address)) == (text, loadable)
