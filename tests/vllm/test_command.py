"""`kvpeer lookup` and `kvpeer fetch` against vLLM's own tier, and the keys that they derive."""

import json

import pytest

from kvpeer.client.vllm_keys import VllmFlags, vllm_keys
from kvpeer.console import BadInput, Failure
from kvpeer.lab.vllm_host import STOCK
from p2p import Layout, inquire
from tests.support.command import kvpeer, serving, write_keys
from tests.vllm.nodes import HASTY, assert_idle
from tests.vllm.prompts import BLOCK_TOKENS, prompt, pull_from


@pytest.mark.long  # Each command imports vLLM.
def test_lookup_asks_a_stock_server_about_a_prompt(engine, tmp_path):
    server = engine(STOCK)
    text = "A prompt whose bytes are its tokens. " * 10
    server.run(list(text.encode())[: 15 * BLOCK_TOKENS])
    (tmp_path / "prompt.txt").write_text(text)
    command = ["lookup", server.address(), "--model", "builtin"]
    command += ["--prompt-file", tmp_path / "prompt.txt"]

    ran = kvpeer(*command, "--vllm-block-size", BLOCK_TOKENS, "--json")
    assert (ran.returncode, ran.stderr) == (3, "")
    assert json.loads(ran.stdout)["hits"] == [True] * 15 + [False] * 8
    assert_idle(server)

    ran = kvpeer(*command)
    assert ran.returncode == 2
    assert "give --vllm-block-size" in ran.stderr


def test_blocks_fetched_from_a_stock_server_can_be_served_but_name_no_weights(engine, tmp_path):
    server, client = engine(STOCK), engine()
    server.run(tokens := prompt(40))
    keys, out = write_keys(tmp_path / "keys.txt", server.keys(tokens)), tmp_path / "kv"

    ran = kvpeer("fetch", server.address(), "--keys", keys, "--out", out)
    assert ran.returncode == 0, ran.stderr
    assert_idle(server)
    with serving("--load", out, "--capacity", "1MiB") as snapshot:
        assert kvpeer("lookup", snapshot.address, "--keys", keys).returncode == 0
        assert client.run(tokens, pull_from(snapshot.address)) == 0


@pytest.mark.parametrize(
    ("tier", "options", "flags", "count"),
    [
        (HASTY, {}, VllmFlags(), 12),
        (HASTY, {"window": 64}, VllmFlags(), 12 + 4),
        (HASTY, {"block_size": 48}, VllmFlags(), 4),
        (HASTY, {"hashing": "xxhash_cbor"}, VllmFlags(hash="xxhash_cbor"), 12),
        (STOCK, {"block_size": 48}, VllmFlags(BLOCK_TOKENS, 48), 4),
        (STOCK, {"environment": {"PYTHONHASHSEED": "7"}}, VllmFlags(BLOCK_TOKENS), 12),
        (HASTY, {"lookahead": 1}, VllmFlags(), 12),
        (STOCK, {"lookahead": 1}, VllmFlags(BLOCK_TOKENS, lookahead=1), 12),
    ],
    ids=[
        "plain",
        "groups",
        "chunks",
        "random_seed",
        "stock_chunks",
        "stock_seed",
        "draft",
        "stock_draft",
    ],
)
def test_derived_keys_are_those_that_the_scheduler_stored(engine, tier, options, flags, count):
    server = engine(tier, **options)
    server.run(tokens := prompt(12), salt="tenant")
    layout = inquire(server.address()).layout

    keys = server.derive_keys(tokens, "tenant", layout, flags)
    assert len(keys) == count
    assert server.holds(keys) == [True] * count
    assert not any(server.holds(server.derive_keys(tokens, "", layout, flags)))


@pytest.mark.parametrize("group_tokens", ["", "0:0", "-1:16", "0:16:1", "a:b"])
def test_a_peer_that_states_bad_block_sizes_is_named(group_tokens):
    layout = Layout(4096, "", "seed", {"tokens_per_hash": "16", "group_tokens": group_tokens})
    with pytest.raises(Failure, match="peer:1 states block sizes"):
        vllm_keys([1] * 64, "", "peer:1", layout, VllmFlags())


@pytest.mark.parametrize("flags", [(None, 32, None), (16, 40, None), (16, None, "md5")])
def test_bad_flags_are_refused(flags):
    with pytest.raises(BadInput, match="--vllm-"):
        VllmFlags(*flags)
