import gzip
import json
import os
import re

import pytest

from kvpeer.console import BadInput
from kvpeer.files.keyfile import MAX_TEXT_BYTES, read_keys
from kvpeer.files.promptfile import MAX_PROMPT_BYTES, Request, read_prompt
from kvpeer.models import tokenize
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
        gzip.compress(b"00ab12cd\nffee0011\n", mtime=0),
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
        (b"00\n" + b"ab" * (1 << 20), "keys:2: this line is over 1 MiB"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "keys: a Git LFS pointer"),
    ],
    ids=range(10),
)
def test_a_bad_key_file_names_the_place_and_cause(tmp_path, data, message):
    (tmp_path / "keys").write_bytes(data)
    with pytest.raises(BadInput, match=re.escape(message)):
        read_keys(tmp_path / "keys")


def test_a_key_file_is_refused_without_reading_on(tmp_path):
    """What follows the first megabytes is NUL bytes, which would be named if they were read."""
    with (tmp_path / "keys").open("wb") as file:
        file.write(b"zz\n" * (1 << 20))
        for size, cause in [(MAX_TEXT_BYTES, "keys:1: 'z'"), (MAX_TEXT_BYTES + 1, "256 MiB")]:
            file.truncate(size)
            with pytest.raises(BadInput, match=cause):
                read_keys(tmp_path / "keys")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["café\n\n  b", "café\r\n\r\n  b\r\n", "café\r\r  b\r\r"])
def test_prompts_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "prompt").write_bytes(text.encode(encoding))
    assert read_prompt(tmp_path / "prompt") == Request("café\n\n  b")


def test_bad_prompts_are_refused(tmp_path):
    path = tmp_path / "prompt"
    for data, message in [
        (b"fine\ncaf\xe9\n", "prompt:2: not UTF-8"),
        (b" \n", "the prompt is empty"),
        (b'{"messages": []}', "the prompt is empty"),
        (b'{"messages": [{"content": [{"type": "image_url"}]}]}', "more than text"),
        (b'{"prompt": ["one", "two"]}', "not a request for one prompt"),
        (b'{"prompt": "\\ud800"}', "half of a surrogate pair"),
        (b"a" * (MAX_PROMPT_BYTES + 1), "larger than the limit of 16 MiB"),
    ]:
        path.write_bytes(data)
        with pytest.raises(BadInput, match=message):
            read_prompt(path)


@pytest.mark.parametrize(
    ("text", "is_warned_of"),
    [
        ('{"messages": [{"role": "user",}]}', True),
        ('```json\n{"prompt": "Hi"}\n```', True),
        ('// Exported\n[{"role": "user", "content": "Hi"}]', True),
        ("{'prompt': 'Hi'}", True),
        ('{"prompt": "Hi"}\n{"prompt": "Bye"}', True),
        ('Mend this: {"prompt": "Hi",}', False),
        ('{"question": "Why?",}', False),
    ],
)
def test_a_broken_request_is_text_but_not_silently(tmp_path, capsys, text, is_warned_of):
    (tmp_path / "prompt").write_text(text)
    assert read_prompt(tmp_path / "prompt") == Request(text)
    assert ("looks like a request, but is not JSON" in capsys.readouterr().err) == is_warned_of


HELLO = [{"role": "user", "content": "Hello\nthere"}]
FUNCTION = {"name": "f", "description": None, "parameters": {}}
PARTS = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}]


@pytest.mark.parametrize(
    ("saved", "meant"),
    [
        ({"model": "m", "messages": HELLO, "tools": None}, Request(messages=HELLO)),
        (HELLO, Request(messages=HELLO)),
        ({"messages": [{"role": "user", "content": PARTS}]}, Request(messages=HELLO)),
        ({"prompt": "assistant\r\n", "cache_salt": "a"}, Request("assistant\r\n", cache_salt="a")),
        (
            {"messages": HELLO, "tools": [{"function": {"parameters": {}, "name": "f"}}]},
            Request(messages=HELLO, tools=[{"type": "function", "function": FUNCTION}]),
        ),
        ({"prompt": [5, 6]}, Request([5, 6])),
        ({"question": "Why?"}, Request('{"question": "Why?"}')),
    ],
)
def test_a_requests_json_is_read_as_a_request(tmp_path, saved, meant):
    (tmp_path / "prompt").write_text(json.dumps(saved) + "\n", encoding="utf-8-sig")
    assert read_prompt(tmp_path / "prompt") == meant


def test_two_salts_must_agree(tmp_path):
    (tmp_path / "prompt").write_text('{"prompt": "Hi", "cache_salt": "a"}')
    assert read_prompt(tmp_path / "prompt", "a").cache_salt == "a"
    with pytest.raises(BadInput, match="differs from --salt"):
        read_prompt(tmp_path / "prompt", "b")


def test_a_model_with_no_template_refuses_a_chat():
    with pytest.raises(BadInput, match="no chat template"):
        tokenize("builtin", Request(messages=HELLO))
