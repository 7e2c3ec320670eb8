"""Text files as editors and shells really save them."""

import codecs
from pathlib import Path

from kvpeer.console import BadInput, cause

MAX_PROMPT_BYTES = 16 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """A file's text, without a byte-order mark and with every line ending as LF."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"{path}: {cause(error)}") from None
    if len(data) > max_bytes:
        raise BadInput(f"{path}: larger than the limit of {max_bytes >> 20} MiB")

    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BadInput(f"{path}:{line}: not {encoding.upper()} text; save it as UTF-8") from None
    if "\0" in text:
        raise BadInput(f"{path}: holds NUL bytes, so it is not text; save it as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_prompt(path: Path) -> str:
    """Editors disagree about final newlines, so they are not part of the prompt."""
    prompt = read_text(path, MAX_PROMPT_BYTES).rstrip("\n")
    if not prompt.strip():
        raise BadInput(f"{path}: the prompt is empty")
    return prompt
