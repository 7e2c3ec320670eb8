"""Models with windows or recurrent state, and every way of asking for their tokens."""

import asyncio
import hashlib
import socket
from functools import cache as once

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from tests.support.command import run
from tests.support.patience import PATIENT
from tests.support.waiting import wait_until
from tests.tiering.test_transformers import build, compute, one_thread, open_cache  # noqa: F401
from tests.tiering.test_transformers_generate import LIVELY, assert_same, count_tokens, generate
from tiering import Reason
from tiering.transformers import PromptCache, UnsupportedCache

WINDOWS = {"sliding_window": 6, "head_dim": 8}
MIXED = {**WINDOWS, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**LIVELY),
    "gemma3": lambda: transformers.Gemma3TextConfig(**LIVELY, **MIXED),
    "gpt_oss": lambda: transformers.GptOssConfig(**LIVELY, **MIXED, **EXPERTS),
    "mistral": lambda: transformers.MistralConfig(**LIVELY, **WINDOWS),
    "llama4": lambda: transformers.Llama4TextConfig(
        **LIVELY, **EXPERTS, head_dim=8, attention_chunk_size=6, intermediate_size_mlp=16
    ),
    "qwen3_next": lambda: transformers.Qwen3NextConfig(
        **LIVELY,
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        head_dim=8,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "lfm2": lambda: transformers.Lfm2Config(**LIVELY, layer_types=["conv", "full_attention"]),
    "mamba2": lambda: transformers.Mamba2Config(
        **LIVELY, num_heads=8, head_dim=8, n_groups=1, state_size=8, chunk_size=8
    ),
}
WINDOWED, STATEFUL = ["gemma3", "gpt_oss", "mistral", "llama4"], ["qwen3_next", "lfm2", "mamba2"]
IDS = torch.tensor([[3 + n * n % 13 for n in range(23)]])  # Five blocks, and three tokens more.
OTHER = torch.full((1, 5), 40)


@once
def model_of(family):
    return build(CONFIGS[family]())


def assert_hit(cache, model, ids, tokens, peer=None):
    restored = cache.restore(ids, peer)
    assert restored.tokens == restored.past_key_values.get_seq_length() == tokens
    assert_same(generate(model, ids, restored.past_key_values), generate(model, ids))
    return restored.result


@pytest.mark.parametrize("family", WINDOWED)
def test_a_window_is_restored_at_every_block_boundary(family):
    model = model_of(family)
    with open_cache(model) as holder, open_cache(model) as cache:
        assert holder.save(IDS, holder.prefill(IDS)) == 20
        for tokens in (0, 4, 8, 12, 16, 20):
            ids = torch.cat([IDS[:, :tokens], OTHER], dim=1)
            assert_hit(cache, model, ids, tokens, holder.tier.address)
        assert_hit(cache, model, IDS[:, :16], 15)


def test_a_cache_that_has_dropped_tokens_is_refused():
    model = model_of("mistral")
    with open_cache(model) as cache:
        assert cache.save(IDS[:, :5], compute(model, IDS[0, :5].tolist())) == 4
        with pytest.raises(UnsupportedCache, match="dropped the tokens before its window"):
            cache.save(IDS, compute(model, IDS[0].tolist()))
        own = transformers.DynamicCache(config=model.config)
        assert cache.save(IDS, cache.prefill(IDS, own)) == 20


@pytest.mark.slow
@pytest.mark.parametrize("family", STATEFUL)
@pytest.mark.parametrize("named_by", ["hint", "setting"])
def test_the_latest_state_that_a_prompt_shares_is_restored(family, named_by):
    model = model_of(family)
    with open_cache(model) as holder:
        assert holder.save(IDS, holder.prefill(IDS)) == 20
        assert holder.save(IDS[:, :10], holder.prefill(IDS[:, :10])) == 8
        peer = holder.tier.address
        hint, settings = (peer, {}) if named_by == "hint" else (None, {"peers": [peer]})
        with open_cache(model, **settings) as cache:
            assert_hit(cache, model, torch.cat([IDS[:, :5], OTHER], dim=1), 0, hint)
            result = assert_hit(cache, model, torch.cat([IDS[:, :17], OTHER], dim=1), 8, hint)
            assert (result.requested, result.usable, result.reason) == (5, 2, Reason.MISS)
            assert assert_hit(cache, model, IDS, 20, hint).reason == Reason.COMPLETE
            wait_until(lambda: cache.tier.status().pool.pinned == 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", *STATEFUL])
@pytest.mark.parametrize("length", [16, 18])
def test_a_handoff(family, length):
    model, ids = model_of(family), IDS[:, :length]
    with open_cache(model) as producer, open_cache(model) as consumer:
        claimed = consumer.claim(ids, producer.offer(ids, producer.prefill(ids)))
        assert claimed.result.reason == Reason.COMPLETE
        assert claimed.tokens == (16 if length == 18 else 12 if family in STATEFUL else 15)
        assert_same(generate(model, ids, claimed.past_key_values), generate(model, ids))


def test_a_state_is_saved_only_under_its_own_tokens_and_only_if_it_fits():
    model = model_of("qwen3_next")
    with open_cache(model) as cache:
        past = cache.prefill(IDS)
        assert cache.save(IDS[:, :17], past) == 0
        with pytest.raises(UnsupportedCache, match="from other tokens"):
            cache.save(IDS + 1, past)
        assert cache.save(IDS[:, :8], compute(model, IDS[0, :8].tolist())) == 8
        assert_hit(cache, model, IDS, 8)
    with open_cache(model, capacity=6 * cache.identity.block_bytes) as small:
        assert small.save(IDS, past) == 0
        assert_hit(small, model, IDS, 0)


def test_states_keep_their_keys_and_bytes():
    """A sample of format 1. Each tensor is filled with its place in the state."""
    model = model_of("qwen3_next")
    with open_cache(model) as cache:
        past = compute(model, [1, 2, 3, 4])
        past.layers[0].conv_states[0].fill_(1)
        past.layers[0].recurrent_states[0].fill_(3)
        cache.save([1, 2, 3, 4], past)
        (key,) = cache.identity.keys([1, 2, 3, 4])
        names = [b"kvpeer state\0" + key + bytes([n, 0, 0, 0, 0, 0, 0, 0]) for n in range(5)]
        with cache.tier.get(hashlib.sha256(name).digest() for name in names) as blocks:
            stored = b"".join(map(bytes, blocks))
    parts = [np.full(64 * 4, 1, "<f4"), np.array([4], "<i8"), np.full(4 * 8 * 8, 3, "<f4")]
    assert stored == b"".join(map(bytes, parts)).ljust(5 * 512, b"\0")
    assert cache.identity.fields["state_format"] == "1"
    assert cache.identity.fields["state"] == (
        "1 layers of 2 heads of 8 in torch.float32, conv_states of (64, 4) in torch.float32, "
        "cumulative_length_linear of () in torch.int64, "
        "recurrent_states of (4, 8, 8) in torch.float32"
    )


WAYS = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "samples": {"do_sample": True, "num_return_sequences": 3},
    "prompt_lookup": {"prompt_lookup_num_tokens": 3},
    "assistant": {"assistant_model": "llama"},
    "chunks": {"prefill_chunk_size": 5},
    "guidance": {"guidance_scale": 1.5},
    "no_cache": {"use_cache": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_next"])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_generating(family, way):
    model, options = model_of(family), dict(WAYS[way])
    if way == "assistant":
        options["assistant_model"] = build(CONFIGS["llama"](), seed=1)
    expected = generate(model, IDS, **options)
    with open_cache(model) as cache:
        missed = cache.restore(IDS)
        cache.save(IDS, cache.prefill(IDS[:, :13]))
        hit = cache.restore(IDS)
        assert (missed.tokens, hit.tokens) == (0, 12)
        assert_same(generate(model, IDS, missed.past_key_values, **options), expected)
        assert_same(generate(model, IDS, hit.past_key_values, **options), expected)
        if way != "chunks":  # There, transformers raises for a cache with the whole prompt.
            assert_same(generate(model, IDS, cache.prefill(IDS), **options), expected)
        for _ in range(2):
            torch.manual_seed(1)
            output = cache.generate(IDS, max_new_tokens=6, **options)
            assert output.tolist() == expected.sequences.tolist()


@pytest.mark.parametrize("way", ["prompt_lookup", "assistant"])
def test_a_hybrid_model_hits_in_assisted_decoding(way):
    model, options = build(CONFIGS["qwen3_next"]()), {**WAYS[way], "max_new_tokens": 6}
    if way == "assistant":
        options["assistant_model"] = build(CONFIGS["llama"](), seed=1)
    expected = model.generate(IDS, **options).tolist()
    with open_cache(model) as cache:
        counts = count_tokens(model)
        assert cache.generate(IDS, **options).tolist() == expected
        cold, held = sum(counts), cache.restore(IDS).tokens
        assert held == (IDS.shape[1] - 1) // 4 * 4
        assert cache.generate(IDS, **options).tolist() == expected
    assert sum(counts) - cold <= cold - held


@pytest.mark.parametrize("family", ["gemma3", "qwen3_next"])
@pytest.mark.parametrize("beams", [1, 2])
def test_one_call_restores_learns_and_saves_with_default_settings(family, beams):
    model, options = build(CONFIGS[family]()), {"max_new_tokens": 4, "num_beams": beams}
    expected = model.generate(IDS, **options).tolist()
    with PromptCache(model) as cache:
        assert cache.generate(IDS[0].tolist(), **options).tolist() == expected
        assert cache.tier.status().prefill_tokens_per_s > 0
        counts = count_tokens(model)
        assert cache.generate(input_ids=IDS, **options).tolist() == expected
    assert counts == [7, 1, 1, 1]


@pytest.mark.parametrize(
    "arguments",
    [
        {"input_ids": torch.cat([IDS, IDS + 1])},
        {"input_ids": IDS, "attention_mask": (IDS != 3).long()},
        {"input_ids": IDS, "pad_token_id": 3},
        {"input_ids": IDS, "position_ids": torch.arange(23)[None] * 2},
        {"input_ids": IDS, "cache_implementation": "static"},
        {"inputs_embeds": torch.ones(1, 23, 32)},
    ],
    ids=lambda arguments: [*arguments][-1],
)
def test_a_call_that_keys_cannot_name_runs_without_the_cache(arguments):
    model = model_of("llama")
    with open_cache(model) as cache:
        output = cache.generate(**arguments, max_new_tokens=4)
        assert output.tolist() == model.generate(**arguments, max_new_tokens=4).tolist()
        assert cache.tier.status().pool.stored == 0


def test_what_a_tokenizer_or_a_chat_template_returns_is_a_prompt():
    words = Tokenizer(WordLevel({str(n): n for n in range(64)}, "0"))
    words.pre_tokenizer = WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    text = " ".join(map(str, IDS[0].tolist()))
    chat, model = [{"role": "user", "content": text}], model_of("llama")
    expected = model.generate(IDS, max_new_tokens=2).tolist()
    with open_cache(model) as cache:
        for prompt in [
            tokenizer(text),
            tokenizer(text, return_tensors="pt"),
            tokenizer.apply_chat_template(chat),
            tokenizer.apply_chat_template(chat, return_tensors="np"),
        ]:
            assert cache.save(prompt, cache.prefill(prompt)) == cache.restore(prompt).tokens == 20
            assert cache.generate(prompt, max_new_tokens=2).tolist() == expected
        with pytest.raises(UnsupportedCache, match="padded"):
            cache.restore(tokenizer(text, padding="max_length", max_length=32))
        with pytest.raises(ValueError, match="give the text to a tokenizer"):
            cache.generate(text)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_restore_async_leaves_the_loop_free_and_can_be_cancelled(family):
    model = model_of(family)

    async def use(cache, holder, silent):
        waiting = asyncio.create_task(cache.restore_async(IDS, silent))
        hit = await cache.restore_async(IDS[:, :13], holder)
        assert not waiting.done()
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        return hit

    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        open_cache(model) as holder,
        open_cache(model, **PATIENT) as cache,
    ):
        holder.save(IDS, holder.prefill(IDS[:, :13]))
        hit = asyncio.run(use(cache, holder.tier.address, f"127.0.0.1:{silent.getsockname()[1]}"))
        assert hit.tokens == 12
        assert_same(generate(model, IDS, hit.past_key_values), generate(model, IDS))
        wait_until(lambda: cache.tier.status().loads.get(Reason.CANCELLED))
        wait_until(lambda: cache.tier.status().pool.pinned == 0)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_tenants_blocks_and_states_are_evicted_by_its_salt(family):
    with open_cache(model_of(family)) as cache:
        cache.save(IDS, cache.prefill(IDS), salt="stays")
        before = cache.tier.status().pool.stored
        cache.generate(IDS, salt="goes", max_new_tokens=2)
        assert cache.restore(IDS, salt="goes").tokens > 0
        assert run("evict", cache.tier.address, "--salt", "goes")[0] == 0
        assert cache.tier.status().pool.stored == before
        assert cache.restore(IDS, salt="stays").tokens > 0
