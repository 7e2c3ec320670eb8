"""Request traces in Mooncake's format: a JSON object a line, with an id for each prompt block."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from kvpeer.console import BadInput
from kvpeer.files.textfile import read_text

MAX_TRACE_BYTES = 256 << 20
MAX_REQUEST_BLOCKS = 1 << 16

# Joining files leaves byte-order marks inside, and lines cut from a JSON array keep their commas.
_PADDING = " \t\xa0\u200b\ufeff\x1a,"
_COMMENT_MARKS = ("#", "//", "```")
_HINT = 'expected an object a line, like {"hash_ids": [0, 1]}'

Request = list[str]  # Its blocks' ids. Equal ids stand for the same block of the same prefix.


class _Record(msgspec.Struct):
    """Requests are replayed in the file's order, so timestamps and lengths play no part."""

    hash_ids: list[int | str]


def read_trace(path: Path, limit: int | None = None) -> list[Request]:
    # Other fields may hold text in any encoding without changing the result.
    text = read_text(path, MAX_TRACE_BYTES, errors="surrogateescape")
    records = islice(_records(text), limit and min(limit, len(text)))
    try:
        requests = [_request_in(record, place) for place, record in records]
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    if not any(requests):
        raise BadInput(f"{path}: holds no request with any hash_ids")
    return requests


def _records(text: str) -> Iterator[tuple[str, object]]:
    """Each JSON value, after the words that tell a user where it is."""
    if array := _as_one_array(text):
        yield from ((f"request {number}", record) for number, record in enumerate(array, start=1))
        return
    for number, padded in enumerate(text.split("\n"), start=1):
        if (line := padded.strip(_PADDING)) and not line.startswith(_COMMENT_MARKS):
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise ValueError(f"line {number}: not JSON ({problem}); {_HINT}") from None


def _as_one_array(text: str) -> list[dict[str, object]]:
    if text.lstrip().startswith("["):
        with suppress(ValueError, RecursionError, msgspec.ValidationError):
            return msgspec.convert(json.loads(text), list[dict[str, object]])
    return []


def _request_in(record: object, place: str) -> Request:
    try:
        ids = msgspec.convert(record, _Record, strict=False).hash_ids
    except msgspec.ValidationError as error:
        raise ValueError(f"{place}: {error}; {_HINT}") from None
    if len(ids) > MAX_REQUEST_BLOCKS:
        raise ValueError(f"{place}: {len(ids)} hash_ids, but the limit is {MAX_REQUEST_BLOCKS}")
    request = [str(block) for block in ids]
    if len(set(request)) < len(request):
        raise ValueError(f"{place}: an id appears twice, but each stands for the prefix up to it")
    return request
