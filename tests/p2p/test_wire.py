"""What others fix: the frames that stock sends, the sums that disks hold, and the manual."""

import re
from pathlib import Path

import msgspec
import pytest

from p2p.checksums import on_the_wire, sums_of
from p2p.core import messages
from p2p.core.settings import Settings

DOCS = Path(__file__).parents[2] / "docs"


def test_stocks_frames_are_read_whole_and_written_the_same():
    lines = (Path(__file__).parent / "data" / "stock-0.35.0.hex").read_text().splitlines()
    frames = [bytes.fromhex(line) for line in lines if not line.startswith("#")]
    assert len(frames) >= 8
    for frame in frames:
        written = messages.encode(messages.decode(frame))
        assert msgspec.msgpack.decode(written) == msgspec.msgpack.decode(frame)


def test_every_kind_of_message_is_documented():
    structs = [kind for kind in vars(messages).values() if isinstance(kind, msgspec.StructMeta)]
    tags = {kind.__struct_config__.tag for kind in structs if issubclass(kind, messages.Message)}
    sent = {tag for tag in tags if tag.islower()}  # The rest are base classes.
    assert "fetch" in sent
    assert sent <= set(
        re.findall(r"^\| `(\w+)`", (DOCS.parent / "p2p/README.md").read_text(), re.MULTILINE)
    )


@pytest.mark.parametrize(
    ("block_bytes", "expected"),
    [(64, "ef3df20f70fde83298fa33c50d77dd91"), (1 << 20, "3104e295c83b5799684c504038ed5156")],
)
def test_checksums_stay_the_same(block_bytes, expected):
    pool = memoryview(bytes(range(256)) * 8192)
    assert on_the_wire(sums_of(pool, block_bytes, [b"a", b"b"], [1, 0])).hex() == expected


def test_the_reference_has_every_setting_with_its_default():
    rows = re.findall(r"^\| `(\w+)` \| `?(.*?)`? \|", (DOCS / "settings.md").read_text(), re.M)
    defaults = {
        name: "none" if value in (None, ()) else ",".join(value) if name == "backends" else value
        for name, value in msgspec.structs.asdict(Settings()).items()
    }
    assert {name: text.lower() for name, text in rows} == {
        name: str(value).lower() for name, value in defaults.items()
    }
