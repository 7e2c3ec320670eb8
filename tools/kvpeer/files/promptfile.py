"""What `--prompt-file` takes: text, or the JSON of a request to an OpenAI-style server."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvpeer.console import BadInput, note
from kvpeer.files.textfile import read_pieces

MAX_PROMPT_BYTES = 16 << 20

_UNDECODED = re.compile("[\ud800-\udfff]")
_JSON_START = re.compile(r"\s*((```|//).*\n\s*)?(\[\s*)?\{")  # Perhaps after a fence or a comment.
_REQUEST_FIELD = re.compile(r"""["'](messages|prompt|role)["']\s*:""")
_FUNCTION_FIELDS = dict.fromkeys(["name", "description", "parameters"])  # In vLLM's order.

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class Request(msgspec.Struct):
    """The fields of a request that decide its keys, with vLLM's names and defaults."""

    prompt: str | list[TokenId] | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # Text gets them, and a chat's template has its own.
    cache_salt: str = ""


def read_prompt(path: Path, salt: str = "") -> Request:
    """`salt` is that of the command line."""
    text = "".join(read_pieces(path, MAX_PROMPT_BYTES))
    if undecoded := _UNDECODED.search(text):
        line = text.count("\n", 0, undecoded.start()) + 1
        raise BadInput(f"{path}:{line}: not UTF-8 text; save it as UTF-8")
    try:
        # Editors disagree about final newlines, so they are not part of a text.
        prompt = _as_request(path, text) or Request(text.rstrip("\n"))
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    if not text.strip() or not (prompt.messages or prompt.prompt):
        raise BadInput(f"{path}: the prompt is empty")
    if salt and prompt.cache_salt not in ("", salt):
        raise BadInput(f"{path}: its cache_salt differs from --salt")
    prompt.cache_salt = prompt.cache_salt or salt
    return prompt


def _as_request(path: Path, text: str) -> Request | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        # It may well be text, such as examples for the model. If not, it would only miss.
        if _JSON_START.match(text) and _REQUEST_FIELD.search(text):
            note(f"kvpeer: {path}: read as text; it looks like a request, but is not JSON: {error}")
        return None
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        value = {"messages": value}
    if not isinstance(value, dict) or not value.keys() & {"messages", "prompt"}:
        return None
    if _UNDECODED.search(json.dumps(value, ensure_ascii=False)):
        raise ValueError("holds half of a surrogate pair, which no tokenizer can read")
    try:
        request = msgspec.convert({n: v for n, v in value.items() if v is not None}, Request)
    except msgspec.ValidationError as error:
        raise ValueError(f"not a request for one prompt: {error}") from None
    for message in request.messages or []:
        _normalize(message)
    for tool in request.tools or []:
        if isinstance(function := tool.pop("function", None), dict):  # A template prints them.
            tool |= {"type": "function", "function": _FUNCTION_FIELDS | function}
    return request


def _normalize(message: dict[str, Any]) -> None:
    """Put a message as a server hands it to the chat template."""
    content = message.get("content") or ""
    try:
        message["content"] = (
            content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        )
    except (KeyError, TypeError):
        raise ValueError("a message holds more than text, and keys are for text only") from None
    with suppress(KeyError, TypeError, ValueError):  # Others may be objects already.
        for call in message["tool_calls"]:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
