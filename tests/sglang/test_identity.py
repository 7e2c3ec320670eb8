"""Which servers share, at start-up and after their weights have changed."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_context, process_model_config

from tests.sglang.ranks import hashes, tiny_model
from tests.support.waiting import wait_until
from tiering.sglang.identity import describe

KEYS = hashes(8)
LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 512,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}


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
        ({"random_seed": 1}, "checkpoint"),
    ],
)
def test_a_server_whose_kv_would_differ_is_refused_by_name(rank, flags, field):
    holder = rank()
    assert field in refusal(holder, rank({"peers": holder.tier.address}, **flags))


def test_two_checkpoints_of_one_name_differ_unless_a_revision_says_not(rank, tmp_path):
    old, new = (with_weights(tmp_path / str(value) / "model", value) for value in (1.0, 2.0))
    holder = rank(model=old, load_format="auto")
    reader = rank({"peers": holder.tier.address}, new, load_format="auto")
    assert "checkpoint" in refusal(holder, reader)
    named = [rank({"revision": "v1"}, model, load_format="auto") for model in (old, new)]
    assert named[0].tier.layout == named[1].tier.layout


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
        return describe(server.storage._config, server.pool, 8192, None)

    layout(speculative_algorithm="EAGLE", enable_lora=True)
    drafts = [str(with_weights(tmp_path / f"draft {value}", value)) for value in (2.0, 3.0)]
    for flag, values, field in [
        ("speculative_draft_model_path", drafts, "draft.checkpoint"),
        ("quantization_param_path", [tmp_path / "1", tmp_path / "2"], "compute.kv_scales"),
        ("lora_target_modules", [{"q_proj"}, {"k_proj"}], "lora.lora_target_modules"),
        ("mm_process_config", [{"fps": 1}, {"fps": 2}], "multimodal.mm_process_config"),
    ]:
        one, other = (layout(**{flag: value}) for value in values)
        assert field in one.differences(other)


def test_servers_launched_with_different_weight_versions_share_nothing(rank):
    holder = rank(weight_version="v1")
    holder.store(KEYS)
    for version, expected in [("v2", 0), ("default", 0), ("v1", 8)]:
        assert rank({"peers": holder.tier.address}, weight_version=version).fetch(KEYS) == expected


def fail_in(method, *arguments):
    """Enter one of SGLang's own methods with no model, so that it fails part of the way."""
    with pytest.raises((AttributeError, TypeError)):
        method(None, *arguments)


def set_version(weights, version):
    get_context().override("test", weight_version=version)
    weights.read_version()


@pytest.mark.parametrize(
    "update",
    [
        lambda: fail_in(WeightUpdater.update_weights_from_disk, "path", "auto"),
        lambda: fail_in(WeightUpdater.update_weights_from_ipc, None),
        lambda: [
            fail_in(WeightUpdater.begin_weight_update),
            fail_in(WeightUpdater.end_weight_update),
        ],
        lambda: fail_in(
            SchedulerWeightUpdaterManager.release_memory_occupation, SimpleNamespace(tags=None)
        ),
    ],
    ids=["disk", "ipc", "session", "release"],
)
def test_any_update_stops_all_sharing_until_a_new_version_and_a_flush(rank, update):
    server = rank()
    weights = server.storage._weights
    server.store(KEYS, "old")
    update()
    weights.flushed()
    set_version(weights, "default")
    assert server.storage.batch_exists(KEYS) == server.fetch(KEYS) == 0
    set_version(weights, "v2")
    assert server.store(KEYS, "computed before the version") == [False] * 8
    weights.flushed()
    assert server.fetch(KEYS) == 0
    assert server.store(KEYS, "new") == [True] * 8
    assert server.fetch(KEYS, "new") == 8


def test_releasing_only_the_kv_cache_is_no_update(rank):
    server = rank()
    server.store(KEYS)
    request = SimpleNamespace(tags=["kv_cache"])
    fail_in(SchedulerWeightUpdaterManager.release_memory_occupation, request)
    assert server.fetch(KEYS) == 8


@pytest.mark.parametrize("runs_meanwhile", [False, True])
def test_a_trainer_may_flush_first_if_no_request_runs_until_it_ends(rank, runs_meanwhile):
    server = rank()
    weights = server.storage._weights
    server.store(KEYS, "old")
    weights.flushed()
    fail_in(WeightUpdater.begin_weight_update)
    set_version(weights, "v2")
    if runs_meanwhile:
        fail_in(Scheduler.run_batch, None)
    fail_in(WeightUpdater.end_weight_update)
    assert server.store(KEYS, "new") == [not runs_meanwhile] * 8
