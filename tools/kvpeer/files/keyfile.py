"""What `--keys` takes: a snapshot, or text with one hex key a line."""

import re
from pathlib import Path

from kvpeer.console import BadInput
from kvpeer.files.snapshot import Snapshot, is_snapshot
from kvpeer.files.textfile import read_pieces, split_lines
from p2p.core.messages import MAX_KEY_BYTES

MAX_TEXT_BYTES = 256 << 20
MAX_LINE_CHARS = 1 << 20  # Far more than a key and a comment need.

_NOT_HEX = re.compile("[^0-9a-fA-F]")
# Spreadsheets add quotes and separators, and joining files leaves byte-order marks inside.
_PADDING = " \t\xa0\u200b\ufeff\x1a\"',;"


def read_keys(path: Path) -> list[bytes]:
    """At least one key, all of one length, in the file's order."""
    keys = Snapshot(path).keys if is_snapshot(path) else _read_hex_keys(path)
    if not keys:
        raise BadInput(f"{path}: holds no keys")
    return keys


def _read_hex_keys(path: Path) -> list[bytes]:
    # Only comments can hold other characters than ASCII, so their encoding does not matter.
    lines = split_lines(read_pieces(path, MAX_TEXT_BYTES), MAX_LINE_CHARS)
    keys: list[bytes] = []
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_LINE_CHARS:
            raise BadInput(f"{path}:{number}: this line is over 1 MiB; expected one key a line")
        if not (word := line.partition("#")[0].strip(_PADDING)):
            continue
        try:
            key = _parse_key(word)
            if keys and len(key) != len(keys[0]):
                raise ValueError(f"this key has {len(key)} bytes, but the first has {len(keys[0])}")
        except ValueError as error:
            raise BadInput(f"{path}:{number}: {error}") from None
        keys.append(key)
    return keys


def _parse_key(word: str) -> bytes:
    digits = word[2:] if word[:2] in ("0x", "0X") else word
    if wrong := _NOT_HEX.search(digits):
        start = word if len(word) <= 24 else f"{word[:24]}..."
        raise ValueError(f"{wrong[0]!r} in {start!r} is not a hex digit; expected one key a line")
    if not digits or len(digits) % 2:
        raise ValueError(f"a key needs two hex digits for each byte, but this has {len(digits)}")
    if len(digits) > 2 * MAX_KEY_BYTES:
        raise ValueError(f"this key has {len(digits) // 2} bytes; the limit is {MAX_KEY_BYTES}")
    return bytes.fromhex(digits)
