"""Which servers share, at start-up and after their weights have changed."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_context, process_model_config

from tests.sglang.ranks import hashes, tiny_model
from tests.support.waiting import wait_until
from tiering.identity import files, weights
from tiering.identity.tensors import Sum
from tiering.sglang.identity import adapter_settings, describe

KEYS = hashes(8)
LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 512,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}


@pytest.fixture(autouse=True)
def as_if_started_later(monkeypatch):
    """These ranks run in a process that is older than their files."""
    monkeypatch.setattr(files, "_require_older", lambda path, time: None)
    monkeypatch.setattr(weights, "KNOWN_FILES_S", None)


def with_weights(folder, value, **entries):
    tiny_model(folder, **entries)
    save_file({"weight": torch.full((8,), value)}, folder / "model.safetensors")
    return folder


def refusal(holder, reader):
    holder.store(KEYS)
    assert reader.storage.batch_exists(KEYS) == reader.fetch(KEYS) == 0
    return wait_until(lambda: " ".join(peer.detail for peer in reader.tier.status().peers))


@pytest.mark.parametrize(
    ("flags", "field"),
    [
        ({"hicache_mem_layout": "layer_first"}, "cache.layout"),
        ({"dtype": "float16"}, "compute.dtype"),
        ({"json_model_override_args": '{"rms_norm_eps": 0.5}'}, "config.rms_norm_eps"),
        ({"page_size": 32}, "tokens_per_key"),
    ],
)
def test_a_server_whose_kv_would_differ_is_refused_by_name(rank, flags, field):
    holder = rank()
    assert field in refusal(holder, rank({"peers": holder.tier.address}, **flags))


def test_weights_that_cannot_be_read_go_by_their_files_and_only_then_by_a_revision(rank, tmp_path):
    """These ranks have no model in memory."""

    def shares(holder, entry, *model, **flags):
        holder.store(KEYS)
        return rank({"peers": holder.tier.address, **entry}, *model, **flags).fetch(KEYS) == 8

    old, new, copy = (
        with_weights(tmp_path / str(n), value) for n, value in enumerate([1.0, 2.0, 1.0])
    )
    holder = rank({"revision": "v1"}, old, load_format="auto")
    assert not shares(holder, {"revision": "v1"}, new, load_format="auto")
    assert shares(holder, {"revision": "v2"}, copy, load_format="auto", weight_version="v2")
    holder = rank({"revision": "v1"})
    assert [shares(holder, {"revision": name}) for name in ("v1", "v2", None)] == [
        True,
        False,
        False,
    ]


def test_what_does_not_change_kv_makes_no_difference(rank, tmp_path):
    here, there = (with_weights(tmp_path / host / "model", 1.0) for host in ("here", "there"))
    holder = rank(model=here, load_format="auto")
    flags = {"context_length": 1024, "served_model_name": "other", "random_seed": 5}
    reader = rank({"peers": holder.tier.address}, there, load_format="safetensors", **flags)
    holder.store(KEYS)
    assert reader.fetch(KEYS) == 8


def test_the_context_length_counts_with_long_rope(rank, tmp_path):
    model = tiny_model(tmp_path / "long", rope_scaling=LONG_ROPE)
    holder = rank(model=model, context_length=512)
    reader = rank({"peers": holder.tier.address}, model, context_length=2048)
    assert "compute.context_length" in refusal(holder, reader)


def test_drafts_scales_adapters_and_media_settings_count(rank, tmp_path):
    """No CPU server can have these, so they are set after the rank is built."""
    server = rank(model=with_weights(tmp_path / "target", 1.0), load_format="auto")
    process_model_config().is_multimodal = True
    for scale in "12":
        (tmp_path / scale).write_text(scale)

    def layout(**flags):
        get_context().override("test", **flags)
        return describe(server.storage._config, server.pool, 8192)

    layout(speculative_algorithm="EAGLE", enable_lora=True)
    for flag, values, field in [
        (
            "speculative_draft_kv_cache_dtype",
            ["auto", "bf16"],
            "draft.speculative_draft_kv_cache_dtype",
        ),
        ("quantization_param_path", [tmp_path / "1", tmp_path / "2"], "compute.kv_scales"),
        ("mm_process_config", [{"fps": 1}, {"fps": 2}], "multimodal.mm_process_config"),
    ]:
        one, other = (layout(**{flag: value}) for value in values)
        assert field in one.differences(other)

    plain, before = layout(enable_lora=False), adapter_settings()
    assert layout(enable_lora=True, lora_target_modules={"q_proj"}) == plain
    assert adapter_settings() != before  # That is part of each adapter's digest.


def fail_in(method, *arguments):
    """Enter one of SGLang's own methods with no model, so that it fails part of the way."""
    with pytest.raises((AttributeError, TypeError)):
        method(None, *arguments)


@pytest.mark.parametrize(
    "update",
    [
        "update_weights_from_disk",
        "update_weights_from_ipc",
        "begin_weight_update",
        "release_memory_occupation",
    ],
)
def test_nothing_is_shared_once_an_update_has_begun(rank, update):
    server = rank()
    server.store(KEYS, "old")
    fail_in(getattr(SchedulerWeightUpdaterManager, update), SimpleNamespace(tags=None))
    server.storage._weights.flushed()
    assert server.storage.batch_exists(KEYS) == server.fetch(KEYS) == 0
    assert server.store(KEYS, "new") == [False] * 8


@pytest.mark.parametrize("session", [None, "open"])
def test_a_refused_call_leaves_an_update_as_open_as_it_was(rank, session, monkeypatch):
    server = rank()
    monkeypatch.setattr(server.storage._weights, "_sum", lambda: Sum("readable"))
    updater = SimpleNamespace(_session=session, offload_tags=set())
    updater._weight_update_error = lambda *_: "refused"
    call = SimpleNamespace(selector="all")
    assert not SchedulerWeightUpdaterManager.begin_weight_update(updater, call).success
    server.storage._weights.flushed()
    assert server.store(KEYS) == [session is None] * 8


def test_releasing_only_the_kv_cache_is_no_update(rank):
    server = rank()
    server.store(KEYS)
    request = SimpleNamespace(tags=["kv_cache"])
    fail_in(SchedulerWeightUpdaterManager.release_memory_occupation, request)
    assert server.fetch(KEYS) == 8
