"""Text files as editors, shells and loggers really save them."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kvpeer.console import BadInput, cause

_GZIP_MARK = b"\x1f\x8b"
_LFS_MARK = b"version https://git-lfs."
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PIECE_CHARS = 1 << 20  # Large enough that reading costs nothing, and small beside any limit.


def read_pieces(path: Path, max_bytes: int) -> Iterator[str]:
    """A file's text, gunzipped if need be, without a byte-order mark and with LF line endings.

    Bytes that are not UTF-8 come as lone surrogates, since they may be in a part that nobody reads.
    """
    too_large = BadInput(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
    with _open_text(path) as file:
        if os.fstat(file.fileno()).st_size > max_bytes:
            raise too_large
        total = 0
        while piece := file.read(_PIECE_CHARS):
            if (total := total + len(piece)) > max_bytes:  # A pipe or a gzip file has no size.
                raise too_large
            if "\0" in piece:
                raise BadInput(f"{path}: holds NUL bytes, so it is not text; save it as UTF-8")
            yield piece


def split_lines(pieces: Iterator[str], max_chars: int) -> Iterator[str]:
    """A line that is over the limit comes cut, though still over it, and is the last."""
    unfinished = ""
    for piece in pieces:
        *lines, unfinished = (unfinished + piece).split("\n")
        yield from lines
        if len(unfinished) > max_chars:
            break
    yield unfinished


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MARK) else file
            if (start := data.peek(len(_LFS_MARK))).startswith(_LFS_MARK):
                raise BadInput(f"{path}: a Git LFS pointer, not the file itself; run git lfs pull")
            names = (name for mark, name in _MARKS.items() if start.startswith(mark))
            yield io.TextIOWrapper(data, next(names, "utf-8-sig"), "surrogateescape")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}: not {error.encoding.upper()} text; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: not a complete gzip file ({cause(error)})") from None
    except OSError as error:
        raise BadInput(f"{path}: {cause(error)}") from None
