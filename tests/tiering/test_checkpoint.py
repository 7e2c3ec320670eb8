"""Telling checkpoints apart."""

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from tiering.checkpoint import identify_checkpoint

TENSORS = {f"layer{n}": np.arange(n, n + 100_000, dtype="float32") for n in range(4)}
TENSORS["k_scale"] = np.array(1, "float32")
COMMIT = "0123456789" * 4


@pytest.fixture
def identify(tmp_path_factory):
    def identify(*shards, metadata=None, files=()):
        folder = tmp_path_factory.mktemp("model")
        for number, tensors in enumerate(shards):
            save_file(tensors, folder / f"model-{number}.safetensors", metadata)
        for name, content in dict(files).items():
            (folder / name).write_bytes(content)
        return identify_checkpoint(str(folder))

    return identify


def test_the_path_the_sharding_and_other_files_make_no_difference(identify):
    shards = [{name: tensor} for name, tensor in TENSORS.items()]

    assert identify(TENSORS) == identify(*shards, metadata={"a": "b"}, files={"README.md": b"Hi"})


@pytest.mark.parametrize("name", TENSORS)
def test_a_change_to_any_one_tensor_shows(identify, name):
    assert identify(TENSORS) != identify({**TENSORS, name: np.asarray(TENSORS[name] * 2)})


def test_other_formats_and_a_models_own_code_count(identify):
    weights = [{"pytorch_model.bin": bytes(1 << 20) + bytes([n]) * (1 << 20)} for n in (1, 1, 2)]
    first, equal, other = (identify(files=files) for files in weights)

    assert first == equal != other
    assert identify(TENSORS) != identify(TENSORS, files={"modeling.py": b"SCALE = 2"})


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff" * 100, b"\x02" + bytes(7) + b"[]"],
    ids=["empty", "huge_header", "not_an_object"],
)
def test_a_damaged_file_is_named(identify, content):
    with pytest.raises(ValueError, match=r"bad\.safetensors is not a complete"):
        identify(files={"bad.safetensors": content})


def test_a_hub_model_is_known_by_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--org--model"
    for name, text in [("refs/main", COMMIT), (f"snapshots/{COMMIT}/config.json", "{}")]:
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)

    assert identify_checkpoint("org/model") == f"commit {COMMIT}"
    assert identify_checkpoint("org/model", "f" * 40) == f"commit {'f' * 40}"
    with pytest.raises(ValueError, match="neither a local path nor in the hub's cache"):
        identify_checkpoint("org/other")
    with pytest.raises(ValueError, match="holds no weights"):
        identify_checkpoint(str(tmp_path))
