"""A `PromptCache` follows its model's weights and adapters, and stores only what keys name."""

import copy

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model

from tests.tiering.test_transformers import PROMPT, build, compute, one_thread, open_cache  # noqa: F401
from tiering.transformers import UnsupportedCache

IDS = torch.tensor([PROMPT])


def logits(model, cache, peer=None):
    """Those after the prompt, and how many of its tokens were restored."""
    restored = cache.restore(PROMPT, peer and peer.tier.address)
    with torch.no_grad():
        rest = IDS[:, restored.tokens :]
        return model(rest, past_key_values=restored.past_key_values).logits[0, -1], restored.tokens


def assert_right(model, cache, tokens, peer=None):
    got, restored = logits(model, cache, peer)
    with torch.no_grad():
        torch.testing.assert_close(got, model(IDS).logits[0, -1])
    assert restored == tokens


def train(model):
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


def edit_rows(model):
    with torch.no_grad():
        model.get_input_embeddings().weight[5:13] += 1


def replace_layer(model):
    model.model.layers[0] = build(seed=1).model.layers[0]


CHANGES = {
    "an optimizer step": train,
    "load_state_dict": lambda model: model.load_state_dict(build(seed=1).state_dict()),
    "eight rows": edit_rows,
    "through data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data.neg_(),
    "a new layer": replace_layer,
    "stretched RoPE": lambda model: model.model.rotary_emb.inv_freq.div_(4),
    "its config": lambda model: setattr(model.config, "num_experts_per_tok", 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_weights_parts_two_models_until_both_have_it(change):
    changed, same = build(), build()
    with open_cache(changed) as here, open_cache(same, name="another name") as there:
        before = compute(changed, PROMPT)
        here.save(PROMPT, before)
        change(changed)
        assert_right(changed, here, 0)
        with pytest.raises(UnsupportedCache, match="other weights"):
            here.save(PROMPT, before)
        here.generate(IDS, max_new_tokens=1)
        assert_right(same, there, 16, peer=here)  # These are the blocks from before.

        change(same)
        assert_right(same, there, 0)
        assert_right(same, there, 16, peer=here)


def adapted(seed, name="default", model=None):
    torch.manual_seed(seed)
    config = LoraConfig(r=2, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    if model is None:
        model = get_peft_model(build(), config, name)
    else:
        model.add_adapter(name, config)
    for path, weight in model.named_parameters():
        if f".{name}." in path:
            weight.data.copy_(
                torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
            )
    return model.eval()


def test_a_peft_model_is_known_by_the_adapter_that_is_active():
    model = adapted(2, "second", adapted(1, "first"))
    with open_cache(model) as cache:
        cache.generate(IDS, max_new_tokens=1)
        model.set_adapter("second")
        assert_right(model, cache, 0)
        cache.generate(IDS, max_new_tokens=1)
        with model.disable_adapter():
            assert_right(model, cache, 0)
            cache.generate(IDS, max_new_tokens=1)
        model.set_adapter("first")
        assert_right(model, cache, 16)

        for other in (adapted(2, "renamed"), build()):
            with open_cache(other) as its_cache:
                assert_right(other, its_cache, 16, peer=cache)
        model.base_model.model.model.layers[0].self_attn.v_proj.scaling["first"] *= 2
        assert_right(model, cache, 0)
        model.merge_adapter()
        assert_right(model, cache, 0)


@pytest.mark.parametrize(
    "config",
    [
        PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], alora_invocation_tokens=[5]),
    ],
    ids=["prefix", "prompt", "activated"],
)
def test_an_adapter_that_does_more_than_change_weights_is_refused(config):
    with pytest.raises(UnsupportedCache, match="the adapter 'default' adds to the prompt"):
        open_cache(get_peft_model(build(), config).eval())


def test_an_adapter_that_was_off_for_some_tokens_spoils_their_cache():
    model = adapted(1)
    with open_cache(model) as cache:
        past = compute(model, PROMPT[:8])
        with model.disable_adapter():
            model(IDS[:, 8:], past_key_values=past)
        with pytest.raises(UnsupportedCache, match="tokens do not name"):
            cache.save(PROMPT, past)
        assert cache.save(PROMPT[:8], past) == 8


NOT_PLAIN = {
    "left padding": lambda model: model(IDS, attention_mask=(IDS > 5).long()),
    "embeddings": lambda model: model(inputs_embeds=model.get_input_embeddings()(IDS) + 1),
    "positions": lambda model: model(IDS, position_ids=IDS),
    "other tokens": lambda model: model(IDS + 1),
}


@pytest.mark.parametrize("call", NOT_PLAIN.values(), ids=NOT_PLAIN)
@torch.no_grad()
def test_a_cache_that_its_tokens_do_not_name_is_refused_or_computed_again(call):
    model = build()
    unseen = call(model).past_key_values
    with open_cache(model) as cache:
        with pytest.raises(UnsupportedCache, match="was computed"):
            cache.save(PROMPT, copy.deepcopy(call(model).past_key_values))
        assert_right(model, cache, 0)
        assert cache.save(PROMPT, unseen) == 16
        assert_right(model, cache, 16)


def test_a_revision_names_only_weights_that_cannot_be_read():
    def key(revision, seed=0, is_readable=False):
        model = build(seed=seed)
        if not is_readable:
            model.offloaded = torch.nn.Linear(1, 1, device="meta")
        with open_cache(model, revision=revision) as cache:
            return cache.identity.keys(PROMPT)[0]

    assert key("v1") == key("v1") not in (key("v2"), key("v1", seed=1))
    assert key("v1", is_readable=True) == key(None, is_readable=True)
    with pytest.raises(ValueError, match=r"cannot read offloaded\.bias; name the weights"):
        key(None)
