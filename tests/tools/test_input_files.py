import os
import re

import pytest

from kvpeer.console import BadInput
from kvpeer.files.keyfile import read_keys
from kvpeer.files.textfile import MAX_PROMPT_BYTES, read_prompt
from tests.support.command import make_snapshot

KEYS = [bytes.fromhex("00ab12cd"), bytes.fromhex("ffee0011")]


@pytest.mark.parametrize(
    "data",
    [
        b"00ab12cd\nffee0011\n",
        b"0x00AB12CD\r\n0XffEE0011",
        b"00ab12cd\rffee0011\r",
        b"\xef\xbb\xbf# caf\xe9\n\n  00ab12cd\t# first\n\xef\xbb\xbfffee0011 \n\n",
        b'"00ab12cd",\n"ffee0011";;\n,,\n',
        "00ab12cd\r\nffee0011\r\n".encode("utf-16"),
        "00ab12cd\nffee0011\n".encode("utf-32"),
    ],
)
def test_key_files_as_people_save_them(tmp_path, data):
    (tmp_path / "keys").write_bytes(data)
    assert read_keys(tmp_path / "keys") == KEYS


def test_keys_come_from_a_snapshot_whatever_its_name(tmp_path):
    keys, _ = make_snapshot(tmp_path / "keys.txt")
    assert read_keys(tmp_path / "keys.txt") == keys


def test_keys_come_from_a_pipe(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"00ab12cd\nffee0011\n")
    os.close(writer)
    assert read_keys(tmp_path / f"/dev/fd/{reader}") == KEYS
    os.close(reader)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"00ab\n\n00zz\n", "keys:3: 'z' in '00zz' is not a hex digit"),
        (b"00ab 00cd\n", "keys:1: ' ' in '00ab 00cd' is not a hex digit; expected one key a line"),
        (b"00ab\r\nabc\r\n", "keys:2: a key needs two hex digits for each byte, but this has 3"),
        (b"0x\n", "keys:1: a key needs two hex digits"),
        (b"00ab\n00abcd\n", "keys:2: this key has 3 bytes, but the first has 2"),
        (b"ab" * 5000, "keys:1: this key has 5000 bytes; the limit is"),
        (b"# nothing\n", "keys: holds no keys"),
        (b"\x93NUMPY\x01\x00", "keys: holds NUL bytes"),
    ],
    ids=range(8),
)
def test_a_bad_key_file_names_the_place_and_cause(tmp_path, data, message):
    (tmp_path / "keys").write_bytes(data)
    with pytest.raises(BadInput, match=re.escape(message)):
        read_keys(tmp_path / "keys")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["café\n\n  b", "café\r\n\r\n  b\r\n", "café\r\r  b\r\r"])
def test_prompts_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "prompt").write_bytes(text.encode(encoding))
    assert read_prompt(tmp_path / "prompt") == "café\n\n  b"


def test_bad_prompts_are_refused(tmp_path):
    path = tmp_path / "prompt"
    for data, message in [
        (b"fine\ncaf\xe9\n", "prompt:2: not UTF-8"),
        (b" \n", "the prompt is empty"),
        (b"a" * (MAX_PROMPT_BYTES + 1), "larger than the limit of 16 MiB"),
    ]:
        path.write_bytes(data)
        with pytest.raises(BadInput, match=message):
            read_prompt(path)
