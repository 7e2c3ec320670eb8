from dataclasses import replace

import numpy as np
import pytest
import torch

from p2p.core.layout import Layout
from tiering.keys import Model

MODEL = Model("org/model", block_bytes=4096, block_tokens=4, fields={"dtype": "float16"})


def test_keys_never_change():
    """Snapshots and disks hold these. If this fails, fix the code and not the test."""
    assert MODEL.layout.fingerprint == "c74d915369207bf5bfb9d4cee0593297"
    assert [key.hex() for key in MODEL.keys(range(9)) + MODEL.keys(range(4), "tenant")] == [
        "059dbe06482ced7165993df87b369590e60267064fb93ef19ae644dcfc3e9d06",
        "c0e36aa33d8aec0e097c33c5f77acfb6bd3f276d38e1eab29a886a427a0308ca",
        "36cdc1a109e1443fb6784e3d5736af2e2d117fbacb70599e9fe1b9bb280efd4f",
    ]


def test_a_key_covers_its_whole_prefix():
    first, second = MODEL.keys([1, 2, 3, 4, 5, 6, 7, 8])
    assert MODEL.keys([1, 2, 3, 4, 5, 6, 7]) == [first]
    assert second not in MODEL.keys([0, 2, 3, 4, 5, 6, 7, 8])
    assert MODEL.keys([]) == MODEL.keys([1, 2, 3]) == []


def test_every_part_of_the_identity_changes_the_keys():
    models = [
        MODEL,
        replace(MODEL, name="org/other"),
        replace(MODEL, block_bytes=2048),
        replace(MODEL, block_tokens=2),
        replace(MODEL, fields={"dtype": "bfloat16"}),
        replace(MODEL, fields={"dtypef": "loat16"}),
    ]
    keys = {model.keys(range(4), salt)[0] for model in models for salt in ("", "a", "b")}
    assert len(keys) == 3 * len(models)
    assert len({model.layout.fingerprint for model in models}) == len(models)


def test_the_order_of_fields_and_the_type_of_salt_do_not_matter():
    one, other = Model("m", 8, 1, {"a": "1", "b": "2"}), Model("m", 8, 1, {"b": "2", "a": "1"})
    assert one.keys([7], "é") == other.keys([7], "é".encode())


@pytest.mark.parametrize(
    "token_ids",
    [tuple(range(8)), np.arange(8, dtype=np.uint16), torch.arange(8), torch.arange(8)[None].int()],
)
def test_every_container_gives_the_same_keys(token_ids):
    assert MODEL.keys(token_ids) == MODEL.keys(list(range(8)))


@pytest.mark.parametrize(
    ("token_ids", "cause"),
    [("a prompt", "integers"), ([0.5] * 4, "integers"), (np.zeros((2, 4), int), "one prompt")],
)
def test_what_is_not_one_prompt_is_refused(token_ids, cause):
    with pytest.raises(ValueError, match=cause):
        MODEL.keys(token_ids)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": ""}, "name"),
        ({"block_tokens": 0}, "block_tokens"),
        ({"fields": {"layers": 3}}, "must be text"),
        ({"fields": {"model": "x"}}, "reserved"),
    ],
)
def test_a_bad_identity_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        replace(MODEL, **change)


def test_a_layout_gives_its_model_back():
    assert Model.from_layout(MODEL.layout) == MODEL
    with pytest.raises(ValueError, match="does not name a model"):
        Model.from_layout(Layout(4096))
