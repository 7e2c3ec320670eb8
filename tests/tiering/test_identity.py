"""Digests of weights, from their files and from memory."""

import hashlib
import json
import math
import shutil
import time
from pathlib import Path

import pytest
import torch

from tiering.identity import files
from tiering.identity.tensors import Sum, fold, sum_tensors
from tiering.identity.weights import Checkpoints, Weights

CONTENT = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kvpeer"


@pytest.fixture
def reads(monkeypatch):
    read, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *a: read.append(a) or file_digest(*a))
    return read


def folder(path, content=CONTENT, name="model.safetensors"):
    path.mkdir(parents=True, exist_ok=True)
    (path / name).write_bytes(content)
    return path


def digest(path, loaded_after=math.inf):
    return files.digest_weights(files.find_model(str(path)), loaded_after)


def later():
    """A time that all earlier changes precede and all later ones follow, on the coarse clock."""
    time.sleep(0.02)
    now = time.time()
    time.sleep(0.02)
    return now


def test_only_the_bytes_count_and_every_one_does(tmp_path):
    first = digest(folder(tmp_path / "a"))
    (folder(tmp_path / "b", name="other.safetensors") / "README.md").write_text("Notes")
    assert digest(f"{tmp_path}/b/") == first
    assert digest(folder(tmp_path / "a", CONTENT[:70_001] + b"!" + CONTENT[70_002:])) != first


def test_a_folder_is_read_once_until_it_changes(tmp_path, reads):
    model = folder(tmp_path / "a")
    first = digest(model)
    assert (digest(model), len(reads)) == (first, 1)
    later()
    assert digest(folder(model, CONTENT[::-1])) != first


def test_a_digest_noted_in_format_1_is_used(tmp_path, cache, reads):
    model = folder(tmp_path / "a", b"abc")
    noted = json.loads((Path(__file__).parent / "data" / "digest-format-1.json").read_text())
    expected, (note,) = digest(model), cache.iterdir()
    note.write_text(json.dumps(noted | {"stamp": files.stamp(model / "model.safetensors")}))
    assert (digest(model), len(reads)) == (expected, 1)
    note.write_text("damaged")
    assert (digest(model), len(reads)) == (expected, 2)


def test_a_hub_model_is_not_read_and_equals_its_copy(tmp_path, monkeypatch, reads):
    repository, commit = tmp_path / "hub" / "models--org--name", "c" * 40
    blob = folder(repository / "blobs", name=(name := hashlib.sha256(CONTENT).hexdigest())) / name
    snapshot = folder(repository / "snapshots" / commit, b"{}", "config.json")
    (snapshot / "model.safetensors").symlink_to(blob)
    folder(repository / "refs", commit.encode(), "main")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    from_hub = digest("org/name", loaded_after=0)  # An engine downloads it after it has started.
    assert not reads
    assert from_hub == digest(shutil.copytree(snapshot, tmp_path / "copy"))
    later()
    blob.write_bytes(b"edited in the cache")
    assert digest("org/name") != from_hub


@pytest.mark.parametrize("how", ["rewritten", "relinked", "moved"])
def test_files_that_changed_after_the_engine_started_prove_nothing(tmp_path, how):
    old, new = folder(tmp_path / "old" / "m").parent, folder(tmp_path / "new" / "m", b"new").parent
    (link := tmp_path / "current").symlink_to(old)
    started_at = later()
    (tmp_path / "beside").touch()
    assert digest(link / "m", started_at)
    if how == "rewritten":
        folder(old / "m", b"new")
    elif how == "relinked":
        link.unlink(), link.symlink_to(new)
    else:
        old.rename(tmp_path / "older"), new.rename(old)
    with pytest.raises(OSError, match="has changed since the engine started"):
        digest(link / "m", started_at)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_change_to_a_tensor_shows_on_its_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    weight = torch.randn(301, 77, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    swapped, signs, one = weight.clone(), weight.clone(), weight.clone()
    swapped[[3, 4]] = weight[[4, 3]]
    signs.view(-1)[[3, 7]] *= -1  # Each is the top bit of a 64-bit word.
    one[-1, -1] += 1
    versions = [weight, weight.clone(), swapped, signs, one]
    folds = [fold(each.view(-1).view(torch.uint8)).cpu().numpy().tobytes() for each in versions]
    for sums in (folds, list(map(sum_tensors, versions))):
        assert sums[0] == sums[1] and len(set(sums)) == 4


def test_files_name_packed_weights_only_while_they_are_as_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_require_older", lambda path, time: None)
    packed = Checkpoints([(str(folder(tmp_path / "model")), None)], ["auto"], are_repacked=True)
    one_rank, two_ranks = (Weights(Sum(s), packed, None) for s in ("1", "2"))
    for weights in (one_rank, two_ranks):
        weights._reader.join()
    assert one_rank.name == two_ranks.name not in ("1", "2")
    one_rank.observe(Sum("3"), was_updated=True)
    assert one_rank.name == "3"
    one_rank.observe(Sum("1"), was_updated=True)
    assert one_rank.name == two_ranks.name


def test_files_do_not_name_weights_that_a_loader_may_have_taken_from_elsewhere(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "_require_older", lambda path, time: None)
    models = [(str(folder(tmp_path / "model")), None)]
    weights = Weights(Sum("1"), Checkpoints(models, ["auto", "dummy"], are_repacked=True), None)
    weights._reader.join()
    assert weights.name == "1"
