"""Request traces: a JSON object for each request, with an id for each block of its prompt."""

import json
import re
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvpeer.console import BadInput
from kvpeer.files.textfile import read_pieces, split_lines

MAX_TRACE_BYTES = 512 << 20  # Dynamo starts a new file when one has passed 256 MiB.
MAX_RECORD_CHARS = 16 << 20  # Room for the longest prompt's text beside its ids.
MAX_REQUEST_BLOCKS = 1 << 16  # A million tokens, in blocks of 16.

# Joining files leaves byte-order marks inside, and lines cut from a JSON array keep their commas.
_PADDING = " \t\xa0\u200b\ufeff\x1a,"
_COMMENT_MARKS = ("#", "//", "```")
_ARRAY_START = re.compile(rf"(\s*({'|'.join(_COMMENT_MARKS)}).*\n)*\s*\[\s*(?={{)")
_ARRAY_GAP = re.compile(r"[\s,]*")
_HINT = 'expected an object a line, like {"hash_ids": [0, 1]}'
_TOO_LONG = f"longer than the limit of {MAX_RECORD_CHARS >> 20} MiB; {_HINT}"

Request = list[bytes]  # Its blocks' keys.
Ids = list[int | str]


class Trace(NamedTuple):
    requests: list[Request]
    skipped: int  # Records that have no ids, such as a tool's events.


class _Replay(msgspec.Struct):
    input_sequence_hashes: Ids | None = None


class _DynamoRequest(msgspec.Struct):
    replay: _Replay | None = None


class _Record(msgspec.Struct):
    """Requests are replayed in the file's order, so timestamps and lengths play no part."""

    hash_ids: Ids | None = None  # Mooncake and Bailian.
    request: object = None  # Dynamo, whose file sink wraps each record as an `event`.
    event: object = None


def read_trace(path: Path, limit: int | None = None) -> Trace:
    requests: list[Request] = []
    known: dict[bytes, bytes] = {}  # So that the requests share one copy of each key.
    skipped = 0
    try:
        for place, record in _records(read_pieces(path, MAX_TRACE_BYTES)):
            if (ids := _ids_in(record, place)) is None:
                skipped += 1
                continue
            requests.append([known.setdefault(key, key) for key in _keys_of(ids)])
            if len(requests) == limit:
                break
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    if not any(requests):
        raise BadInput(f"{path}: holds no request with any hash_ids or input_sequence_hashes")
    return Trace(requests, skipped)


def _keys_of(ids: Ids) -> Iterator[bytes]:
    """In some traces an id names only a block's text. Its KV depends on all that came before."""
    key = bytes(16)
    for block in ids:
        key = blake2b(key + str(block).encode(errors="surrogatepass"), digest_size=16).digest()
        yield key


def _records(pieces: Iterator[str]) -> Iterator[tuple[str, object]]:
    """Each JSON value, after the words that tell a user where it is."""
    first = next(pieces, "")
    if start := _ARRAY_START.match(first):
        return _array_items(first[start.end() :], pieces)
    return _lines(chain([first], pieces))


def _lines(pieces: Iterator[str]) -> Iterator[tuple[str, object]]:
    for number, padded in enumerate(split_lines(pieces, MAX_RECORD_CHARS), start=1):
        if len(padded) > MAX_RECORD_CHARS:
            raise ValueError(f"line {number}: {_TOO_LONG}")
        if line := _content(padded):
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"line {number}: {_not_json(error)}") from None


def _array_items(text: str, pieces: Iterator[str]) -> Iterator[tuple[str, object]]:
    """One item at a time, so that an array takes no more memory than lines do."""
    decoder, at, number = json.JSONDecoder(), 0, 1
    while True:
        if gap := _ARRAY_GAP.match(text, at):
            at = gap.end()
        if text.startswith("]", at):
            break
        try:
            record, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:  # Most often, the rest is still unread.
            if len(text) - at > MAX_RECORD_CHARS:
                raise ValueError(f"request {number}: not JSON, or {_TOO_LONG}") from None
            if not (more := next(pieces, "")):
                raise ValueError(f"request {number}: {_not_json(error)}") from None
            text, at = text[at:] + more, 0
            continue
        yield f"request {number}", record
        number += 1
    if any(map(_content, split_lines(chain([text[at + 1 :]], pieces), MAX_RECORD_CHARS))):
        raise ValueError(f"more follows the end of its array; {_HINT}")


def _content(line: str) -> str:
    """Nothing, for a blank line or a comment."""
    line = line.strip(_PADDING)
    return "" if line.startswith(_COMMENT_MARKS) else line


def _not_json(error: Exception) -> str:
    return f"not JSON ({error.msg if isinstance(error, json.JSONDecodeError) else error}); {_HINT}"


def _ids_in(value: object, place: str) -> Ids | None:
    try:
        record = msgspec.convert(value, _Record, strict=False)
        if record.hash_ids is None and isinstance(record.event, dict):
            record = msgspec.convert(record.event, _Record, strict=False)
        ids = record.hash_ids
        if ids is None and isinstance(record.request, dict):
            replay = msgspec.convert(record.request, _DynamoRequest, strict=False).replay
            ids = replay.input_sequence_hashes if replay else None
    except msgspec.ValidationError as error:
        raise ValueError(f"{place}: {error}; {_HINT}") from None
    if ids and len(ids) > MAX_REQUEST_BLOCKS:
        raise ValueError(f"{place}: {len(ids)} blocks, but the limit is {MAX_REQUEST_BLOCKS}")
    return ids
