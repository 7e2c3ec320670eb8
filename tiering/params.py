"""A request's `kv_transfer_params`, parsed once, at the edge.

There are two dialects. The nested one has an object for each role: `remote_decoder`,
`remote_prefiller` and `remote_kv_source`. The flat one has `do_remote_decode` or
`do_remote_prefill` beside `remote_*` fields, which mean nothing until a producer has filled them.
Both may list a producer's ranks in `remote_ranks`, which is our own addition.

A request's `kv_hints` can name a peer to pull from too, in a `kv.fetch` action.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from p2p.interface import id_for_tenant, plain_id
from tiering.node.offer import Remote, check_id
from transports.address import Address

MAX_RANKS = 1024
HINTS_PROTOCOL, FETCH_MAJOR_VERSION = "0.1", "1"

Fields = Mapping[object, object]
T = TypeVar("T")


@dataclass(frozen=True)
class Params:
    """The roles that a request asks of this engine. It may have several, or none."""

    produces: bool = False
    offer_id: str | None = None  # The id that the proxy chose for the offer, if it chose one.
    producers: tuple[Remote, ...] = ()  # On a consumer: the offer on each of the producer's ranks.
    pull: str | None = None  # A peer that may hold the prompt's prefix.
    is_flat: bool = False  # It asked for a prefill in the flat dialect, so the reply is flat.
    problems: tuple[str, ...] = ()  # Each names a bad field, whose role has been dropped.

    @property
    def handoff(self) -> Remote | None:
        """The offer to claim, on a consumer. With several ranks, use `producers`."""
        return self.producers[0] if self.producers else None

    def reply(self, *producers: Remote) -> dict[str, object]:
        """What the proxy gives the consumer, from the offer on each rank, in rank order."""
        if not 0 < len(producers) <= MAX_RANKS:
            raise ValueError(f"a reply names 1 to {MAX_RANKS} ranks, not {len(producers)}")
        first = producers[0]
        if any(producer.id != first.id for producer in producers):
            raise ValueError("every rank must offer under the same id")
        address = Address.parse(first.address)
        fields: dict[str, object] = {"remote_host": address.host, "remote_port": address.port}
        if len(producers) > 1:
            fields["remote_ranks"] = [producer.address for producer in producers]
        if self.is_flat:
            roles = {"do_remote_decode": False, "do_remote_prefill": True}
            return {**roles, "remote_request_id": first.id, **fields}
        return {"remote_prefiller": {"kv_request_id": plain_id(first.id), **fields}}


def parse_params(
    raw: object, flat: bool = True, hints: object = None, salt: str | None = None
) -> Params:
    """Never raises. Pass `flat=False` where the flat dialect belongs to another connector.

    `hints` is the request's `kv_hints`, as JSON or as an engine's own objects. A peer that `raw`
    names wins over it. `salt` is its tenant's, and keeps the ids that it chose apart from others'.
    """
    params = _parse_roles(raw, flat, salt)
    if hints is None or params.producers or params.pull:
        return params
    try:
        return replace(params, pull=_hinted_peer(hints))
    except ValueError as error:
        return replace(params, problems=(*params.problems, f"kv_hints.{error}"))


def _parse_roles(raw: object, flat: bool, salt: str | None) -> Params:
    if raw is None:
        return Params()
    if not isinstance(raw, Mapping):
        return Params(problems=(f"kv_transfer_params: expected an object, not {_kind(raw)}",))
    problems: list[str] = []

    def role(name: str, read: Callable[[Fields], T]) -> T | None:
        if (fields := raw.get(name)) is None:
            return None
        if not isinstance(fields, Mapping):
            problems.append(f"{name}: expected an object, not {_kind(fields)}")
            return None
        return attempt(lambda: read(fields), f"{name}.")

    def attempt(read: Callable[[], T], prefix: str = "") -> T | None:
        try:
            return read()
        except ValueError as error:
            problems.append(f"{prefix}{error}")
            return None

    def asks(flag: str) -> bool:
        return flat and bool(attempt(lambda: _field(raw, flag, _flag)))

    def own_id(fields: Fields) -> str:
        return id_for_tenant(_field(fields, "kv_request_id", _id), salt)

    offer_id = role("remote_decoder", own_id)
    is_flat = offer_id is None and asks("do_remote_decode")
    producers = role("remote_prefiller", lambda fields: _producers(own_id(fields), fields))
    if not producers and asks("do_remote_prefill"):
        producers = attempt(lambda: _producers(_field(raw, "remote_request_id", _id), raw))
    pull = None if producers else role("remote_kv_source", _address)
    produces = is_flat or offer_id is not None
    return Params(produces, offer_id, producers or (), pull, is_flat, tuple(problems))


def _hinted_peer(hints: object) -> str | None:
    """The source of the first `kv.fetch`. Other actions are meant for other parts of the engine."""
    envelope = _members(hints, "protocol_version", "actions")
    if not isinstance(actions := envelope["actions"], list | tuple):
        raise ValueError(f"actions: expected a list, not {_kind(actions)}")
    for item in actions:
        action = _members(item, "action_type", "action_version", "payload")
        if action["action_type"] != "kv.fetch":
            continue
        if envelope["protocol_version"] != HINTS_PROTOCOL:
            raise ValueError(f"protocol_version: expected {HINTS_PROTOCOL}")
        if _field(action, "action_version", _text).partition(".")[0] != FETCH_MAJOR_VERSION:
            raise ValueError(f"action_version: expected {FETCH_MAJOR_VERSION}.x")
        name = "source_control_endpoint"
        return _field(_members(action["payload"], name), name, _endpoint)
    return None


def _members(value: object, *names: str) -> Fields:
    if isinstance(value, Mapping):
        return {name: value.get(name) for name in names}
    return {name: getattr(value, name, None) for name in names}


def _producers(id: str, fields: Fields) -> tuple[Remote, ...]:
    first = _address(fields)
    # A proxy may know a better name for the first rank than the producer does.
    others = _field(fields, "remote_ranks", _ranks)[1:]
    return tuple(Remote(address, id) for address in [first, *others])


def _address(fields: Fields) -> str:
    return str(Address(_field(fields, "remote_host", _host), _field(fields, "remote_port", _port)))


def _field(fields: Fields, name: str, read: Callable[[object], T]) -> T:
    try:
        return read(fields.get(name))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _flag(value: object) -> bool:
    if value is not None and not isinstance(value, bool):
        raise ValueError(f"expected true or false, not {_kind(value)}")
    return bool(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text, not {_kind(value)}")
    return value


def _id(value: object) -> str:
    check_id(id := _text(value))
    return id


def _host(value: object) -> str:
    host = _text(value)
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    return Address(host, 0).host


def _port(value: object) -> int:
    if isinstance(value, str) and len(value) <= 5 and value.isdecimal():
        value = int(value)  # Proxies that cut it out of a header leave it as text.
    if type(value) is not int or not 0 < value <= 65535:
        raise ValueError("expected a number from 1 to 65535")
    return value


def _ranks(value: object) -> list[str]:
    if value is None:
        return []
    if not isinstance(value, list | tuple) or not 0 < len(value) <= MAX_RANKS:
        raise ValueError(f"expected a list of 1 to {MAX_RANKS} addresses")
    return [_peer(_text(item)) for item in value]


def _endpoint(value: object) -> str:
    return _peer(_text(value).removeprefix("tcp://"))


def _peer(text: str) -> str:
    address = Address.parse(text)
    return str(Address(address.host, _port(address.port)))


def _kind(value: object) -> str:
    return "null" if value is None else type(value).__name__
