import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvpeer.console import BadInput
from kvpeer.files import snapshot as snapshot_module
from kvpeer.files.snapshot import Snapshot, SnapshotWriter, fit
from p2p.core.layout import Layout
from tests.support.command import make_snapshot

LAYOUT = Layout(16, "0123abcd", "7", {"model": "org/modèle", "block_tokens": "4"})
KEYS = [b"key0", b"key1", b"key\0"]
BLOCKS = np.arange(48, dtype=np.uint8).reshape(3, 16)
GOOD = {"keys": np.zeros((3, 4), np.uint8), "blocks": BLOCKS}


def test_format_1_stays_readable():
    """Users keep such files. If this fails, fix the code and not the file."""
    snapshot = Snapshot(Path(__file__).parent / "data" / "format-1.safetensors")
    assert (snapshot.layouts, snapshot.keys) == ([LAYOUT], KEYS)
    assert np.array_equal(list(snapshot.blocks()), BLOCKS)


def test_a_snapshot_made_with_numpy_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot_module, "_PIECE_BYTES", 3 * 1024)
    keys, blocks = make_snapshot(tmp_path / "s")
    snapshot = Snapshot(tmp_path / "s")
    assert (snapshot.layouts, snapshot.keys) == ([Layout(1024)], keys)
    assert np.array_equal(list(snapshot.blocks()), blocks)


def test_a_leading_run_replaces_a_file_only_when_saved(tmp_path):
    path = tmp_path / "s"
    path.write_text("old")
    path.chmod(0o600)
    with SnapshotWriter(path, [LAYOUT], KEYS) as writer:
        writer.append(BLOCKS[0])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"

    with SnapshotWriter(path, [LAYOUT], KEYS) as writer:
        writer.append(BLOCKS[0])
        writer.append(BLOCKS[1])
        writer.save(path)
    assert np.array_equal(load_file(path)["blocks"], BLOCKS[:2])
    assert (Snapshot(path).layouts, Snapshot(path).keys) == ([LAYOUT], KEYS[:2])
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"blocks": BLOCKS}, None, "no tensor named 'keys'"),
        ({**GOOD, "blocks": BLOCKS.astype(np.float16)}, None, "'blocks' must be uint8"),
        ({**GOOD, "keys": np.zeros(3, np.uint8)}, None, "'keys' must be uint8 with one row each"),
        ({**GOOD, "blocks": BLOCKS[:2]}, None, "3 keys but 2 blocks"),
        ({**GOOD, "keys": np.zeros((3, 5000), np.uint8)}, None, "keys have 5000 bytes"),
        (GOOD, {"format_version": "4"}, "format version '4'"),
        (GOOD, {"format_version": "3"}, "'models' metadata"),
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


def test_a_key_that_snapshots_share_takes_one_slot(tmp_path):
    for name, seed in [("a", 0), ("same", 0), ("b", 1)]:
        make_snapshot(tmp_path / name, seed=seed)
    snapshots = [Snapshot(tmp_path / name) for name in ("a", "same", "b")]
    assert (fit(snapshots, 16 * 1024), fit(snapshots, 15 * 1024)) == (True, False)


def test_25_million_blocks_are_known_not_to_fit_from_their_first_keys(tmp_path):
    count, header = 25_000_000, {}
    for name, start in [("keys", 0), ("blocks", 8 * count)]:
        offsets = [start, start + 8 * count]
        header[name] = {"dtype": "U8", "shape": [count, 8], "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (tmp_path / "s").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + np.arange(5000, dtype="<u8").tobytes())
        file.truncate(8 + len(text) + 16 * count)

    tracemalloc.start()
    try:
        assert not fit([Snapshot(tmp_path / "s")], 8 * 4096)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
