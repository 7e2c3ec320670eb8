"""A timeline's entries as text."""

from collections.abc import Iterable, Iterator

import msgspec

from kvpeer.lab.simulation.timeline import Entry
from p2p.core.messages import Connect, Message
from tiering import LoadResult
from transports import Completion, Lost, Write

_LISTED_IN_FULL = 6


def lines(entries: Iterable[Entry]) -> Iterator[str]:
    for at, node, verb, subject in entries:
        yield from f"{at:9.4f}  {node}  {verb} {_describe(subject)}".rstrip().splitlines()


def message_type(message: Message) -> str:
    return str(message.__struct_config__.tag)


def _describe(subject: object) -> str:
    match subject:
        case Connect(kvpeer=hello) if hello:
            return f"connect token={hello.token:x} answers={hello.answers:x}"
        case Message():
            return " ".join([message_type(subject), *_fields(subject)])
        case Write(id, target, sources, destinations):
            slots = f"{_describe(sources)} to {_describe(destinations)}"
            return f"#{id}, slots {slots} of {target.metadata.decode()}"
        case Completion(id, outcome, detail):
            return f"#{id} is {outcome.name} {detail}"
        case Lost(peer, _, detail):
            return f"{peer}: {detail}"
        case LoadResult(requested, usable, reason=reason, detail=detail):
            return f"{usable} of {requested} blocks: {reason} {detail}"
        case list([bool(), *_]):
            return "".join("1" if hit else "0" for hit in subject)
        case list():
            shown = subject if len(subject) <= _LISTED_IN_FULL else [*subject[:3], "…", subject[-1]]
            return f"[{' '.join(map(_describe, shown))}]"
        case bytes():
            return subject.decode(errors="backslashreplace")
        case float():
            return f"{subject:.3f}"
    return str(subject)


_UNSHOWN = ("stamp", "round_seq", "checksums", "origins")  # The last has the real time.


def _fields(message: Message) -> Iterator[str]:
    for field in msgspec.structs.fields(message):
        value = getattr(message, field.name)
        if field.name == "kv_request_id":
            yield value
        elif field.name not in _UNSHOWN and value != field.default:
            yield f"{field.name}={_describe(value)}"
    if message.stamp:
        yield "({:x}>{:x} #{})".format(*message.stamp)
