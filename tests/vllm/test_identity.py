"""Engines share only if they would compute the same KV, under vLLM's real scheduler."""

import json
from pathlib import Path

import pytest

from kvpeer.lab.vllm_host import STOCK
from p2p import inquire
from tests.support.command import kvpeer
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until
from tests.vllm.nodes import HASTY
from tests.vllm.prompts import handoff_from, loadable, prompt, pull_from

TINY_MODEL = Path(__file__).with_name("tiny-model")
LINEAR_ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}
LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 32,
        "long_factor": [2.0] * 32,
        "original_max_position_embeddings": 1024,
    }
}


def flags(**values):
    return {"flags": values}


def pulled(server, client):
    server.run(tokens := prompt(20))
    return client.run(tokens, pull_from(server.address())) / loadable(tokens)


def refusal(node, peer):
    rows = [row for row in node.status().peers if row.address == peer.address()]
    return rows[0].detail if rows and rows[0].state == "ready" else ""


# The field, words from its two values, and the two engines' options.
DIFFERENT = [
    ("kv_cache_layout", ["LBHNC", "LBNHC"], {}, {"kv_cache_layout": "LBNHC"}),
    ("config.rope_parameters", ["default", "linear"], {}, flags(hf_overrides=LINEAR_ROPE)),
    ("config.rms_norm_eps", ["1e-06", "0.1"], {}, flags(hf_overrides={"rms_norm_eps": 0.1})),
    (
        "compute.long_rope",
        ["False", "True"],
        flags(hf_overrides=LONG_ROPE, max_model_len=1024),
        flags(hf_overrides=LONG_ROPE, max_model_len=2048),
    ),
    ("compute.architecture", ["Llama", "Transformers"], {}, flags(model_impl="transformers")),
    ("cache.mamba_cache_dtype", ["auto", "float16"], {}, flags(mamba_cache_dtype="float16")),
]


@pytest.mark.parametrize(("field", "words", "a", "b"), DIFFERENT, ids=[row[0] for row in DIFFERENT])
def test_another_engine_is_a_miss_by_name_and_an_equal_one_hits(engine, field, words, a, b):
    server, other, equal = engine(**a), engine(**b), engine(**a)

    assert pulled(server, other) == 0
    assert other.status().loads == {"miss": 1}
    assert pulled(other, server) == 0  # Only the side that asks hears how they differ.
    for node, peer in [(other, server), (server, other)]:
        detail = wait_until(lambda node=node, peer=peer: refusal(node, peer))
        assert all(word in detail for word in [f"{field} is", *words]), detail
        assert any(detail in line for line in node.warnings())
    assert pulled(server, equal) == 1


def test_a_handoff_between_different_engines_is_recomputed(engine):
    producer, consumer = engine(), engine(kv_cache_layout="LBNHC")
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    producer.run(tokens, prefill)

    assert consumer.run(tokens, decode) == 0
    assert "kv_cache_layout" in refusal(consumer, producer)


def test_settings_that_do_not_change_kv_do_not_split_a_fleet(engine):
    harmless = flags(
        max_num_seqs=3,
        max_num_batched_tokens=512,
        max_model_len=1000,
        seed=5,
        load_format="safetensors",
        model_impl="vllm",
        served_model_name="alias",
        enable_lora=True,
        hf_overrides={"use_cache": False},
    )
    plain, other = engine(), engine(pool_blocks=64, device_blocks=100, **harmless)
    assert pulled(plain, other) == 1
    assert plain.status().models[0].id == other.status().models[0].id  # So they share a node too.


def test_what_the_stand_in_cannot_run_is_stated_too(engine):
    layout_with = engine().layout_with
    plain = layout_with()

    assert plain.differences(layout_with(speculative={"method": "ngram"})) == {}
    drafted = layout_with(speculative={"method": "draft_model", "model": str(TINY_MODEL)})
    assert plain.differences(drafted)["draft.method"] == (None, "draft_model")
    quantized = layout_with({"quantization": "fp8", "dtype": "bfloat16"})
    assert plain.differences(quantized)["compute.quantization"] == (None, "fp8")

    small, large = (layout_with(media={"mm_processor_kwargs": {"max_pixels": n}}) for n in (1, 2))
    assert small.differences(large) == {"multimodal.mm_processor_kwargs.max_pixels": (1, 2)}
    assert plain.differences(small) == {}


def test_status_and_doctor_name_the_entry_and_warn_about_a_stock_peer(engine):
    server, other, stock = engine(), engine(**flags(hf_overrides=LINEAR_ROPE)), engine(STOCK)
    patient = ("--peer-timeout-s", 60, "--load-timeout-s", 120)

    ran = kvpeer("doctor", server.address(), other.address(), *patient)
    [failure] = [line for line in ran.stdout.splitlines() if "FAIL" in line]
    assert all(word in failure for word in ["config.rope_parameters", "default", "linear"])

    ran = kvpeer("doctor", server.address(), stock.address(), *patient)
    assert ran.returncode == 0
    assert "only the first states its weights" in ran.stdout

    def status_shows_it():  # A refusal is forgotten after a while.
        assert pulled(server, other) == 0
        return "config.rope_parameters is" in kvpeer("status", other.address(), *patient).stdout

    wait_until(status_shows_it)
    assert json.loads(inquire(server.address()).layout.fields["config.*"])["hidden_size"] == 128


def test_a_directory_keeps_different_engines_from_dialling_each_other(engine, tmp_path):
    with RedisServer(tmp_path) as redis:
        tier = {**HASTY, "peers": redis.url}
        server, equal, other = engine(tier), engine(tier), engine(tier, kv_cache_layout="LBNHC")
        server.run(tokens := prompt(20))
        wait_until(lambda: len(redis.entries()) == 20)

        assert other.run(tokens) == 0
        assert "'LBNHC' here and 'LBHNC' there" in wait_until(lambda: refusal(other, server))
        assert "incompatible" not in other.status().loads

        def a_prompt_is_shared():
            server.run(tokens := prompt(2))
            return equal.run(tokens)

        wait_until(a_prompt_is_shared)
