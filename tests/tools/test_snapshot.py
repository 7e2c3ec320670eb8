from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvpeer.console import BadInput
from kvpeer.files import snapshot as snapshot_module
from kvpeer.files.snapshot import Snapshot, SnapshotWriter
from p2p.core.layout import Layout
from tests.support.command import make_snapshot

LAYOUT = Layout(16, "0123abcd", "7", {"model": "org/modèle", "block_tokens": "4"})
KEYS = [b"key0", b"key1", b"key\0"]
BLOCKS = np.arange(48, dtype=np.uint8).reshape(3, 16)
GOOD = {"keys": np.zeros((3, 4), np.uint8), "blocks": BLOCKS}


def test_format_1_stays_readable():
    """Users keep such files. If this fails, fix the code and not the file."""
    snapshot = Snapshot(Path(__file__).parent / "data" / "format-1.safetensors")
    assert (snapshot.layout, snapshot.keys) == (LAYOUT, KEYS)
    assert np.array_equal(list(snapshot.blocks()), BLOCKS)


def test_a_snapshot_made_with_numpy_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot_module, "_PIECE_BYTES", 3 * 1024)
    keys, blocks = make_snapshot(tmp_path / "s")
    snapshot = Snapshot(tmp_path / "s")
    assert (snapshot.layout, snapshot.keys) == (Layout(1024), keys)
    assert np.array_equal(list(snapshot.blocks()), blocks)


def test_a_leading_run_replaces_a_file_only_when_saved(tmp_path):
    path = tmp_path / "s"
    path.write_text("old")
    path.chmod(0o600)
    with SnapshotWriter(path, LAYOUT, KEYS) as writer:
        writer.append(BLOCKS[0])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"

    with SnapshotWriter(path, LAYOUT, KEYS) as writer:
        writer.append(BLOCKS[0])
        writer.append(BLOCKS[1])
        writer.save(path)
    assert np.array_equal(load_file(path)["blocks"], BLOCKS[:2])
    assert (Snapshot(path).layout, Snapshot(path).keys) == (LAYOUT, KEYS[:2])
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"blocks": BLOCKS}, None, "no tensor named 'keys'"),
        ({**GOOD, "blocks": BLOCKS.astype(np.float16)}, None, "'blocks' must be uint8"),
        ({**GOOD, "keys": np.zeros(3, np.uint8)}, None, "'keys' must be uint8 with one row each"),
        ({**GOOD, "blocks": BLOCKS[:2]}, None, "3 keys but 2 blocks"),
        ({**GOOD, "keys": np.zeros((3, 5000), np.uint8)}, None, "keys have 5000 bytes"),
        (GOOD, {"format_version": "2"}, "format version '2'"),
        (GOOD, {"fields": "[1]"}, "'fields' metadata"),
    ],
)
def test_a_bad_snapshot_names_the_cause(tmp_path, tensors, metadata, message):
    save_file(tensors, tmp_path / "s", metadata)
    with pytest.raises(BadInput, match=message):
        Snapshot(tmp_path / "s")


def test_a_cut_off_snapshot_is_refused(tmp_path):
    path = tmp_path / "s"
    make_snapshot(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(BadInput, match="not a complete safetensors file"):
        Snapshot(path)
