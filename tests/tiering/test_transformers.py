import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from tests.support.caches import host
from tiering import Reason
from tiering.hf import layers
from tiering.transformers import PromptCache, UnsupportedCache

SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PROMPT = list(range(3, 22))  # Four blocks of four tokens, and three more.


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def build(config=None, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config or LlamaConfig(**SHAPE), dtype=dtype).eval()


def open_cache(model, capacity="1MiB", **settings):
    # Without a stated speed, these tiny models would rightly be recomputed instead.
    return PromptCache(model, capacity, block_tokens=4, prefill_tokens_per_s=0.1, **settings)


def compute(model, tokens):
    return model(torch.tensor([tokens], device=model.device), use_cache=True).past_key_values


def assert_is_prefix(restored, computed, tokens):
    assert restored.tokens == restored.past_key_values.get_seq_length() == tokens
    for got, want in zip(restored.past_key_values.layers, computed.layers, strict=True):
        torch.testing.assert_close(got.keys, want.keys[:, :, :tokens], rtol=0, atol=0)
        torch.testing.assert_close(got.values, want.values[:, :, :tokens], rtol=0, atol=0)


CUDA = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU")]
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_kv_from_a_peer_is_exact(dtype, device, monkeypatch):
    model = build(dtype=dtype).to(device)
    with open_cache(model) as holder, open_cache(model) as cache:
        computed = compute(model, PROMPT)
        monkeypatch.setattr(layers, "_BATCH_BYTES", 2 * holder.identity.block_bytes)
        assert holder.save(PROMPT[:5], computed) == 4
        assert holder.save(PROMPT, computed) == 16
        restored = cache.restore(PROMPT, holder.tier.address)
    assert restored.result.reason == Reason.COMPLETE
    assert_is_prefix(restored, computed, 16)


@pytest.mark.parametrize(
    "config",
    [
        LlamaConfig(**SHAPE, initializer_range=0.3),
        transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=4),
        transformers.DeepseekV3Config(
            **{**SHAPE, "num_key_value_heads": 4},
            kv_lora_rank=8,
            q_lora_rank=8,
            qk_rope_head_dim=4,
            qk_nope_head_dim=8,
            v_head_dim=6,
        ),
    ],
    ids=lambda config: config.model_type,
)
def test_generate_continues_from_a_miss_and_from_a_full_hit(config):
    model = build(config)
    input_ids = torch.tensor([PROMPT[:16]])
    expected = model.generate(input_ids, max_new_tokens=6)
    with open_cache(model) as cache:
        for tokens in (0, 15):  # A full hit leaves one token to compute.
            restored = cache.restore(input_ids)
            assert restored.tokens == tokens
            past = restored.past_key_values
            output = model.generate(input_ids, past_key_values=past, max_new_tokens=6)
            assert output.tolist() == expected.tolist()
            assert cache.save(output, past) >= 16


def test_an_attached_cache_reuses_what_an_earlier_one_stored(tmp_path_factory):
    model, path = build(LlamaConfig(**SHAPE, initializer_range=0.3)), tmp_path_factory.mktemp("s")
    input_ids, computed = torch.tensor([PROMPT]), []
    expected = model.generate(input_ids, max_new_tokens=6).tolist()
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: computed.append(inputs[0].shape[1])
    )
    with host(path / "node", 1 << 20):
        for uncached in (len(PROMPT), 3):
            with PromptCache(model, block_tokens=4, attach=path / "node") as cache:
                computed.clear()
                assert cache.generate(input_ids, max_new_tokens=6).tolist() == expected
            assert computed[0] == uncached


def test_only_the_shared_prefix_of_the_same_tenant_is_restored():
    model = build()
    with open_cache(model) as cache:
        computed = compute(model, PROMPT)
        cache.save(PROMPT, computed, salt="a")
        assert_is_prefix(cache.restore([*PROMPT[:9], *[1] * 9], salt="a"), computed, 8)
        assert cache.restore(PROMPT, salt="b").tokens == 0
        assert cache.restore(PROMPT[:3], salt="a").tokens == cache.restore([]).tokens == 0


def test_a_full_pool_keeps_the_leading_blocks():
    model = build()
    with open_cache(model, capacity=2 * 1024) as cache:
        computed = compute(model, PROMPT)
        assert cache.save(PROMPT, computed) == 8
        assert_is_prefix(cache.restore(PROMPT), computed, 8)


def test_prefill_computes_the_rest_and_reports_its_speed(monkeypatch):
    model = build()
    reported = []
    with open_cache(model) as cache:
        monkeypatch.setattr(cache.tier, "record_prefill", lambda tokens, _: reported.append(tokens))
        past = cache.prefill(PROMPT, cache.prefill(PROMPT[:8]))
    assert reported == [8, 11]
    torch.testing.assert_close(past.layers[1].keys, compute(model, PROMPT).layers[1].keys)


def test_a_handoff_is_exact():
    model = build()
    with open_cache(model) as producer, open_cache(model) as consumer:
        computed = compute(model, PROMPT)
        assert_is_prefix(consumer.claim(PROMPT, producer.offer(PROMPT, computed)), computed, 16)


def test_models_with_different_kv_never_share_keys(tmp_path):
    def first_key(model, **options):
        with open_cache(model, name="one name", **options) as cache:
            return cache.identity.keys(PROMPT)[0]

    model = build()
    nudged = copy.deepcopy(model)
    nudged.model.embed_tokens.weight.data[5, 7] += 1e-3
    other_rope = LlamaConfig(**SHAPE, rope_parameters={"rope_type": "default", "rope_theta": 5e2})
    others = [nudged, build(other_rope), build(dtype=torch.float16), build().half()]
    keys = [first_key(model), *map(first_key, others)]
    assert len(set(keys)) == len(keys)

    model.save_pretrained(tmp_path)
    assert first_key(AutoModelForCausalLM.from_pretrained(tmp_path)) == keys[0]


def remembering():
    model = build(transformers.MistralConfig(**SHAPE))
    layer = model.model.layers[0]
    layer.register_forward_pre_hook(lambda _, given: setattr(layer, "last_input", given[0]))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: build(transformers.RecurrentGemmaConfig(**{**SHAPE, "num_hidden_layers": 3})),
            "returns no cache",
        ),
        (lambda: build(transformers.MoshiConfig(**SHAPE, ffn_dim=32)), "leaves its window"),
        (remembering, "layers.0.last_input, outside its cache"),
        (lambda: build(transformers.MambaConfig(**SHAPE)), "ignores its recurrent_states"),
        (
            lambda: build(transformers.GemmaConfig(**SHAPE, use_bidirectional_attention=True)),
            "bidirectional",
        ),
        (
            lambda: transformers.T5Model(
                transformers.T5Config(vocab_size=8, d_model=8, num_layers=1)
            ),
            "encoder-decoder",
        ),
        (
            lambda: build(
                LlamaConfig(**SHAPE, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
            ),
            "dynamic RoPE",
        ),
        (lambda: build(dtype=torch.float64), "float64"),
        (lambda: build().train(), r"model\.eval"),
    ],
)
def test_unsupported_models_are_refused(make, message):
    with pytest.raises(UnsupportedCache, match=message):
        open_cache(make())


def test_unsupported_caches_are_refused():
    model = build()
    refusals = [
        (model(torch.tensor([PROMPT, PROMPT])).past_key_values, "batch of 2"),
        (transformers.StaticCache(model.config, max_cache_len=32), "not a StaticCache"),
        (transformers.EncoderDecoderCache(DynamicCache(), DynamicCache()), "EncoderDecoderCache"),
        (compute(build(dtype=torch.bfloat16), PROMPT), "bfloat16.*but the model's KV is.*float32"),
        (DynamicCache(), "empty"),
        (None, "NoneType"),
    ]
    with open_cache(model) as cache:
        for past_key_values, message in refusals:
            with pytest.raises(UnsupportedCache, match=message):
                cache.save(PROMPT, past_key_values)
        assert cache.restore(PROMPT).tokens == 0
