"""What an engine and its host's node say to each other. tiering/README.md is the reference.

Blocks never cross the socket. The engine maps the node's pool, and is given slot numbers. It names
each lease, load and offer with a *handle* of its own choice, so it can release one even if it
never heard the answer.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from p2p import Layout, Settings
from p2p.interface import TURN_KEYS, Number
from tiering.loading.gain import Reuse
from tiering.node.load import Key, Keys, LoadOrder, Name
from tiering.node.offer import Remote
from tiering.results import LoadResult, LookupResult

VERSION = 3
BEATS_PER_STALL = 4  # So three can be late before an engine gives its node up.
MAX_EVICTIONS = 4096  # Notices kept for an engine that is idle or frozen.

Turn = Annotated[list[Key], Meta(max_length=TURN_KEYS)]


class Version(Struct):
    """All that is read of another release's hello."""

    version: int


class Attach(Version):
    layout: Layout
    # An engine's processes share a group. Its workers write to the slots that it is given.
    group: Name = ""
    is_worker: bool = False  # It is welcomed once its engine has been, whose layout counts.
    wants_evictions: bool = False


class Welcome(Struct, tag=True):
    """It comes with two descriptors: the pool's memory, and the socket for events."""

    incarnation: str  # Of one engine's attachment. Its workers use no other's slots.
    address: str
    num_slots: int
    block_bytes: int
    settings: Settings


class Refusal(Struct, tag=True):
    problem: str
    is_wrong_setting: bool = False  # Only then does an engine refuse to start.


class Request(Struct, tag=True, array_like=True):
    """One with a serial number above 0 gets a `Reply`."""

    serial: int


class Reply(Struct, array_like=True):
    serial: int
    value: Any


class FindSlots(Request):
    keys: Turn


class PinSlots(Request):
    handle: int
    keys: Turn
    leading: bool


class Take(Request):
    handle: int
    count: Annotated[int, Meta(ge=0, le=TURN_KEYS)]


class Commit(Request):
    handle: int
    keys: Turn
    parents: list[Key | None]
    slots: list[int]
    tenant: Number = 0


class Forget(Request):
    keys: Turn


class Unpin(Request):
    """The lease keeps the slots that it has taken and not yet filled."""

    handle: int


class StartLoad(Request):
    handle: int
    order: LoadOrder


class AskProgress(Request):
    handle: int


class Cancel(Request):
    handle: int


class StartLookup(Request):
    handle: int
    keys: Keys
    peer: Name | None
    fleet: bool = False


class OpenOffer(Request):
    handle: int
    id: Name
    will_end: bool = False


class AddToOffer(Request):
    handle: int
    keys: Turn


class EndOffer(Request):
    handle: int
    aborted: bool


class ReleaseHandle(Request):
    """The engine has done with this handle, and no longer touches its slots."""

    handle: int


class ReleaseRemote(Request):
    remote: Remote


class Prefilled(Request):
    tokens: Annotated[int, Meta(ge=0, le=1 << 40)]
    seconds: float


class Reused(Request):
    reuse: Reuse


class NameWeights(Request):
    weights: Annotated[str, Meta(max_length=4096)]


class AskStatus(Request):
    pass


class Clear(Request):
    pass


class Mapped(Request):
    """From a worker, once it can copy to and from the pool."""


class Alive(Struct, tag=True):
    workers: int  # Those of this engine's group that have mapped the pool.


class Evicted(Struct, tag=True):
    keys: list[bytes] | None  # None if there were too many to name, so any block may have gone.


class Loaded(Struct, tag=True):
    handle: int
    result: LoadResult


class Retired(Struct, tag=True):
    handle: int


class LookedUp(Struct, tag=True):
    handle: int
    result: LookupResult


Event = Alive | Evicted | Loaded | Retired | LookedUp | Refusal

encode = msgspec.msgpack.encode
read_version = msgspec.msgpack.Decoder(Version).decode
read_hello = msgspec.msgpack.Decoder(Attach).decode
read_reply = msgspec.msgpack.Decoder(Reply).decode
_greetings: msgspec.msgpack.Decoder[Welcome | Refusal] = msgspec.msgpack.Decoder(Welcome | Refusal)
_events: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(
    FindSlots | PinSlots | Take | Commit | Unpin | StartLoad | AskProgress | Cancel | StartLookup
    | OpenOffer | AddToOffer | EndOffer | ReleaseHandle | ReleaseRemote | Prefilled | Reused
    | AskStatus | Clear | Mapped | Forget | NameWeights
)  # fmt: skip
read_greeting, read_event, read_request = _greetings.decode, _events.decode, _requests.decode
