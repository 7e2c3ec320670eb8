"""Whatever `generate` is asked, a hit gives what a miss gives, or is refused with the cause."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import LlamaConfig

from tests.tiering.test_transformers import PROMPT, SHAPE, build, one_thread, open_cache  # noqa: F401
from tiering import Tier
from tiering.transformers import PromptCache, UnsupportedCache, cache_argument

IDS = torch.tensor([PROMPT])
LIVELY = {**SHAPE, "initializer_range": 0.3, "eos_token_id": None, "pad_token_id": None}
IMAGE, START, END = 60, 61, 62


def generate(model, inputs, past=None, **options):
    inputs = {"input_ids": inputs} if torch.is_tensor(inputs) else inputs
    options = {"max_new_tokens": 6, "output_logits": True, **options}
    torch.manual_seed(1)
    given = {} if past is None else cache_argument(model, past)
    return model.generate(**inputs, **given, **options, return_dict_in_generate=True)


def assert_same(got, want):
    assert got.sequences.tolist() == want.sequences.tolist()
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-3, atol=1e-3)


def count_tokens(model):
    """A list of how many tokens each later call computes."""
    counts = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: counts.append(given[0].shape[-1]))
    return counts


def test_a_cache_that_holds_the_whole_prompt_computes_its_last_token_again():
    model = build(LlamaConfig(**LIVELY))
    expected = generate(model, IDS)
    with open_cache(model) as cache:
        past = cache.prefill(IDS)
        counts = count_tokens(model)
        assert_same(generate(model, IDS, copy.deepcopy(past)), expected)
        assert_same(generate(model, IDS, past), expected)
    assert set(counts) == {1}


def test_without_positions_to_tell_by_that_is_refused():
    model = build(transformers.BloomConfig(vocab_size=64, hidden_size=32))
    with open_cache(model) as cache, pytest.raises(UnsupportedCache, match="all but the last"):
        generate(model, IDS, cache.prefill(IDS))


@pytest.mark.parametrize(
    "config",
    [LlamaConfig(**LIVELY), transformers.BloomConfig(vocab_size=64, hidden_size=32)],
    ids=lambda config: config.model_type,
)
def test_a_prompt_that_repeats_itself_is_not_taken_for_a_whole_one(config):
    model, twice = build(config), torch.tensor([PROMPT[:8] * 2])
    with open_cache(model) as cache:
        cache.save(PROMPT[:8], cache.prefill(PROMPT[:8]))
        past = cache.restore(twice).past_key_values
        assert_same(generate(model, twice, past), generate(model, twice))


def vision_model(family):
    text = {**LIVELY, "bos_token_id": None}
    tower = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
    clip = {**tower, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
    if family == "llava":
        config = transformers.LlavaConfig(
            text_config=text, vision_config=clip, image_token_id=IMAGE, vision_feature_layer=-1
        )
    elif family == "gemma3":
        config = transformers.Gemma3Config(
            text_config={**text, "head_dim": 8, "sliding_window": 20},
            vision_config=clip,
            image_token_index=IMAGE,
            mm_tokens_per_image=16,
            initializer_range=0.3,
        )
    else:
        config = transformers.Qwen2_5_VLConfig(
            text_config={**text, "rope_parameters": {"mrope_section": [2, 1, 1]}},
            vision_config={**tower, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
            image_token_id=IMAGE,
            vision_start_token_id=START,
            vision_end_token_id=END,
        )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def with_image(family, grid=(8, 8), seed=0):
    """What a processor gives for a prompt with one image of 16 tokens."""
    ids = torch.tensor([[*PROMPT[:5], START, *[IMAGE] * 16, END, *PROMPT[5:12]]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    random = torch.Generator().manual_seed(seed)
    if family == "qwen":
        return inputs | {
            "pixel_values": torch.randn(64, 24, generator=random),
            "image_grid_thw": torch.tensor([[1, *grid]]),
            "mm_token_type_ids": (ids == IMAGE).int(),
        }
    inputs["pixel_values"] = torch.randn(1, 3, 8, 8, generator=random)
    return inputs | ({"token_type_ids": (ids == IMAGE).long()} if family == "gemma3" else {})


def save_request(cache, model, inputs, salt, tokens=None):
    past = cache.restore([]).past_key_values
    output = generate(model, inputs, past)
    return output, cache.save(output.sequences[:, :tokens], past, salt=salt)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen", "llava", "gemma3"])
@pytest.mark.parametrize(("saved", "restored"), [(None, 28), (24, 24), (12, 0), (4, 0)])
def test_a_prompt_with_an_image_after_one_with_another(family, saved, restored):
    model, inputs = vision_model(family), with_image(family)
    with open_cache(model) as cache:
        expected, _ = save_request(cache, model, inputs, "a cat", saved)
        generate(model, with_image(family, (2, 32), seed=1))
        hit = cache.restore(inputs["input_ids"], salt="a cat")
        assert hit.tokens == restored
        assert ("images" in hit.result.detail) == (restored == 0)
        assert_same(generate(model, inputs, hit.past_key_values), expected)


@pytest.mark.parametrize("family", ["qwen", "llava", "gemma3"])
def test_one_call_tells_images_apart_by_itself(family):
    model, options = vision_model(family), {"max_new_tokens": 6, "num_beams": 2}
    requests = [with_image(family), with_image(family, (2, 32), seed=1), with_image(family)]
    expected = [model.generate(**inputs, **options).tolist() for inputs in requests]
    with open_cache(model) as cache:
        counts = count_tokens(model)
        assert [cache.generate(inputs, **options).tolist() for inputs in requests] == expected
    assert [count for count in counts if count > 1] == [30, 30, 2]


def test_text_after_a_prompt_with_an_image():
    model = vision_model("qwen")
    expected = generate(model, IDS)
    with open_cache(model) as cache:
        cache.save(IDS, cache.prefill(IDS[:, :8]))
        past = cache.restore(IDS).past_key_values
        generate(model, with_image("qwen"))
        assert_same(generate(model, IDS, cache.prefill(IDS[:, :-1], past)), expected)
        generate(model, with_image("qwen"))
        assert_same(generate(model, IDS, cache.restore(IDS).past_key_values), expected)


def test_an_image_without_a_salt_is_never_stored():
    model = vision_model("llava")
    with open_cache(model) as cache:
        assert save_request(cache, model, with_image("llava"), "")[1] == 4
        assert cache.restore(with_image("llava", seed=1)["input_ids"]).tokens == 0


def test_positions_that_cannot_be_known_are_refused():
    model, inputs = vision_model("qwen"), with_image("qwen")
    ids = inputs["input_ids"]
    with open_cache(model) as cache:
        save_request(cache, model, inputs, "a cat", 24)

        def hit():
            return cache.restore(ids, salt="a cat").past_key_values

        for use in [
            lambda: generate(model, ids, hit()),
            lambda: model(ids[:, 24:], **cache_argument(model, hit())),
            lambda: cache.prefill(ids, hit()),
        ]:
            with pytest.raises(UnsupportedCache, match="sizes of the prompt's images"):
                use()
        with pytest.raises(UnsupportedCache, match="takes no images"):
            cache.prefill(ids)
        past = hit()
        generate(model, with_image("qwen", (2, 32)))
        with pytest.raises(UnsupportedCache, match="another has run since"):
            generate(model, inputs, past)


def test_the_documented_loop_learns_the_prefill_rate_with_default_settings(monkeypatch):
    model, reported = build(LlamaConfig(**LIVELY)), []
    with PromptCache(model) as cache:
        record = cache.tier.record_prefill
        monkeypatch.setattr(
            cache.tier, "record_prefill", lambda *said: (reported.append(said[0]), record(*said))
        )
        generate(model, IDS)  # Not with one of its caches.
        past = cache.restore(IDS).past_key_values
        cache.save(generate(model, IDS, past, max_new_tokens=20).sequences, past)
        assert reported == [len(PROMPT), 0, 0]
        assert cache.tier.status().prefill_tokens_per_s > 0


def test_the_model_can_be_copied_and_is_left_as_it_was():
    model = vision_model("qwen")

    def hooks():
        return [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()]

    expected, before = generate(model, IDS), hooks()
    with open_cache(model) as cache:
        assert hooks() != before
        assert_same(generate(copy.deepcopy(model), IDS), expected)
    assert hooks() == before

    with open_cache(model := build()) as cache:
        past = pickle.loads(pickle.dumps(cache.prefill(IDS[:, :-1])))
        assert_same(generate(pickle.loads(pickle.dumps(model)), IDS, past), generate(model, IDS))


def test_every_method_asks_the_tier_first_so_that_a_forked_child_hears_at_once(monkeypatch):
    def elsewhere(_):
        raise RuntimeError("another process")

    with open_cache(build()) as cache, monkeypatch.context() as patch:
        patch.setattr(Tier, "address", property(elsewhere))
        for method in (cache.save, cache.restore, cache.prefill, cache.offer, cache.claim):
            with pytest.raises(RuntimeError, match="another process"):
                method(None, None)
        with pytest.raises(RuntimeError, match="another process"):
            cache.generate("not tokens")
