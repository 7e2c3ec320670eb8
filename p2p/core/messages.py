"""The wire: vLLM's P2P messages, and the extensions that two kvpeer nodes add to them.

A message is one msgpack map. Fields with a default are extensions, left out when unused.
p2p/README.md is the reference.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from p2p.core.layout import ID_BYTES, MAX_FIELD_CHARS, MAX_FIELDS, Layout
from p2p.core.reasons import Cause, Reason
from transports import Endpoint
from transports.control import MAX_FRAME_BYTES
from transports.data import Path, Reach
from transports.log import printable

VERSION = 1
MAX_KEYS = 1 << 20
MAX_KEY_BYTES = 256
MAX_ID_CHARS = 512
MAX_READERS = 1024
MAX_NUMBER = (1 << 63) - 1
LONGEST_S = 86_400.0
CHECKSUM_BYTES, ORIGIN_BYTES = 8, 16
KEPT = 31  # As a block's uses: `kvpeer pin` has named it.
MAX_ENTRIES = 1 << 16  # In one message, which they fill to at most a half.

# What a server takes from one client at once. The keys bound that client's pins too.
MAX_ROUNDS_PER_PEER = 2048
MAX_KEYS_PER_PEER = 2 * MAX_KEYS

# Every kvpeer node serves a block of zeros under any key that begins with this.
PING_KEY = b"\0kvpeer: is the data path open?\0"

Number = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Size = Annotated[int, Meta(ge=1, le=MAX_NUMBER)]
Seconds = Annotated[float, Meta(ge=0, le=LONGEST_S)]
Id = Annotated[str, Meta(max_length=MAX_ID_CHARS)]
Text = Annotated[str, Meta(max_length=MAX_FIELD_CHARS)]
Key = Annotated[bytes, Meta(max_length=MAX_KEY_BYTES)]
Keys = Annotated[list[Key], Meta(max_length=MAX_KEYS)]
FullKey = Annotated[bytes, Meta(min_length=ID_BYTES, max_length=ID_BYTES + MAX_KEY_BYTES)]
Metadata = Annotated[bytes, Meta(max_length=1 << 20)]


_FAILURES = {reason.value: reason for reason in Reason if reason is not Reason.COMPLETE}


class Message(Struct, tag_field="type", omit_defaults=True, kw_only=True):
    # Between kvpeer nodes: the sender's session token, the receiver's, and a running count.
    stamp: tuple[Number, Number, Number] | None = None


class Hello(Struct, omit_defaults=True):
    """The extensions' offer. They are used only when both sides' `connect` carries one."""

    version: Size
    incarnation: Number  # Random for each run of a node.
    token: Number  # Names one session, and grows within an incarnation.
    stall_timeout_s: Seconds
    fields: Annotated[dict[Text, Text], Meta(max_length=MAX_FIELDS)] = {}
    fingerprint: Text = ""  # If it is not the one for stock peers, which `connect` has.
    answers: Number = 0  # The token of the `connect` that this one replies to.
    doubts: bool = False  # The sender has another session with us, and wants an answer first.
    inquiry: bool = False  # The sender wants a description, not a session.
    reach: Reach | None = None  # Without it, blocks go only through windows.


class Connect(Message, tag="connect"):
    peer_id: Id
    agent_metadata: Metadata
    base_addr: Number
    num_blocks: Size
    block_len: Size
    hash_seed: Text
    config_fingerprint: Text = ""
    kvpeer: Hello | None = None

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.agent_metadata, self.base_addr, self.num_blocks, self.block_len)

    @property
    def layout(self) -> Layout:
        fields, own = (self.kvpeer.fields, self.kvpeer.fingerprint) if self.kvpeer else ({}, "")
        return Layout(self.block_len, own or self.config_fingerprint, self.hash_seed, fields)


class ConnectAck(Message, tag="connect_ack"):
    peer_id: Id


class Disconnect(Message, tag="disconnect"):
    answers: Number = 0  # Set when a `connect` is turned away. By itself, the node is full.
    nearest: Layout | None = None  # It lacks that model, and this is the most like it.


class Described(Message, tag="status"):
    """Follows the `connect` that answers an inquiry."""

    status: Annotated[bytes, Meta(max_length=MAX_FRAME_BYTES)]  # A `Status`, as JSON.


class RoundMessage(Message):
    kv_request_id: Id


class Lookup(RoundMessage, tag="lookup"):
    keys: Keys
    round_seq: Number
    pin: bool = True
    damaged: bool = False  # These failed their checksums, so the server should check its own.


class LookupResp(RoundMessage, tag="lookup_resp"):
    keys: Keys  # Empty when the lookup pinned nothing: the hits are in the order asked.
    hits: Annotated[list[bool], Meta(max_length=MAX_KEYS)]


class NewWindow(Struct):
    metadata: Metadata
    base_addr: Number


class FetchBlocks(RoundMessage, tag="fetch"):
    keys: Keys
    block_indexes: Annotated[list[Number], Meta(max_length=MAX_KEYS)]
    round_seq: Number
    timeout_s: Seconds = 0.0
    verify: bool = False
    offer: Id | None = None  # Wait for this hand-off's blocks, if they are not there yet.
    window: NewWindow | None = None  # Replaces the one in `connect`, after a fence.
    background: bool = False  # A copy, which does not count as a use of the blocks.
    tcp_only: bool = False  # The client will not fence its window for this round.


class SliceDone(RoundMessage, tag="slice_done"):
    start: Number
    count: Size
    checksums: bytes = b""
    path: Path | None = None
    origins: bytes = b""  # When each block was computed, and for which tenant.


class Ending(RoundMessage, kw_only=True):
    reason: Id = ""
    detail: Text = ""

    def cause(self, server: str) -> Cause:
        """Why the round fell short. A stock server gives no reason."""
        return _cause(server, self.reason, self.detail)


class Failing(Ending, tag="failing"):
    """The round is lost, but some of its writes have not ended."""


class TransferDone(Ending, tag="transfer_done"):
    success: bool
    round_seq: Number
    settled: bool = True  # False: bytes may still land, so the client must fence.


class AbortFetch(RoundMessage, tag="abort_fetch"):
    round_seq: Number


class AbortAck(RoundMessage, tag="abort_ack"):
    round_seq: Number
    settled: bool = True


class Working(Message, tag="working"):
    """These rounds are alive, though they may be queued or waiting for the engine."""

    ids: Annotated[list[Id], Meta(max_length=1 << 16)]
    writing: Annotated[list[Id], Meta(max_length=MAX_ROUNDS_PER_PEER)] = []  # Those that are not.


class Keep(Message, tag="keep"):
    offer: Id
    for_s: Seconds


class Release(Message, tag="release"):
    offer: Id
    reader: Annotated[int, Meta(ge=0, lt=MAX_READERS)] = 0
    readers: Annotated[int, Meta(ge=1, le=MAX_READERS)] = 1


class Push(RoundMessage, tag="push"):
    """A round that the server starts, on an ordered transport."""

    offer: Id
    keys: Keys
    verify: bool = False


class Announce(RoundMessage, tag="announce"):
    """On an ordered transport: the next slice on the link, for which a receive must be posted."""

    number: Number
    start: Number
    count: Annotated[int, Meta(ge=1, le=MAX_KEYS)]


class Entry(Struct, array_like=True, gc=False):
    """A block that a node holds, and how valuable it is. Its keys begin with its model's id."""

    key: FullKey
    parent: FullKey | None  # The block before it in its prompt.
    used_at: Number  # The last use of it or of one that extends it, in microseconds since 1970.
    uses: Annotated[int, Meta(ge=0, le=KEPT)] = 0  # The count stops just short of `KEPT`.
    computed_at: Number = 0  # With 0, nobody knows.
    tenant: Number = 0  # A digest of its salt, if it had one.
    value: Number = 0  # What it is worth to the node that lists it.


Entries = Annotated[list[Entry], Meta(max_length=MAX_ENTRIES)]
ModelIds = Annotated[list[Key], Meta(max_length=MAX_ENTRIES)]  # With none, it is every model.


class AdminRequest(Message):
    """It needs no session, since the two nodes may not share a layout. It gets one reply."""

    id: Id


class ListBlocks(AdminRequest, tag="list"):
    """A page of what a node holds: the most valuable first, and heads before tails."""

    listing: Id  # The asker's name for the list, which is made for the page that starts at 0.
    start: Number
    count: Annotated[int, Meta(ge=1, le=MAX_ENTRIES)]
    models: ModelIds = []


class Fill(AdminRequest, tag="fill"):
    """Load these from `source` in the background. With none, only say how much room there is."""

    source: Id
    layout: Layout
    entries: Entries
    timeout_s: Seconds
    evacuation: bool = False


class Evict(AdminRequest, tag="evict"):
    keys: Annotated[list[FullKey], Meta(max_length=MAX_KEYS)] = []  # With all that extends them.
    unused_for_s: Annotated[float, Meta(ge=0)] | None = None
    everything: bool = False
    models: ModelIds = []
    tenant: Number = 0


class Pin(AdminRequest, tag="pin"):
    """Keep these whatever the pressure. The reply lists those that it has pinned, or unpinned."""

    keys: Annotated[list[FullKey], Meta(max_length=MAX_ENTRIES)] = []
    undo: bool = False  # With no keys, it is every pin of these models.
    models: ModelIds = []


class AdminReply(Message, tag="admin_reply"):
    id: Id
    reason: Id = ""  # Why it was refused, or fell short.
    detail: Text = ""
    entries: Entries = []  # Those listed, or the first of those evicted.
    total: Number = 0  # Blocks in the whole list, or evicted.
    held: Number = 0  # How many of a fill's entries, from the first, are now there.
    fetched: Number = 0
    room: Number = 0  # Unused bytes.
    busy: bool = False  # It has loads to run or to serve, which come first.
    again: bool = False  # It has dropped the list, or has more to evict, so ask again.

    def cause(self, node: str) -> Cause:
        return _cause(node, self.reason, self.detail)


class BadRequest(RoundMessage, tag=""):
    """Never sent: a lookup or fetch that broke a bound, with enough left of it to refuse it."""

    round_seq: int
    problem: str


class WireError(ValueError):
    """The peer's mistake, never ours."""


class _Envelope(Struct):
    type: str
    kv_request_id: Id
    round_seq: Number
    stamp: tuple[Number, Number, Number] | None = None


def _cause(node: str, said: str, detail: str) -> Cause:
    reason = _FAILURES.get(said, Reason.TRANSFER_FAILED)
    return Cause(reason, f"{node}: {printable(detail) or reason}")


def too_long_for_a_frame(keys: list[bytes]) -> str:
    """Why no message can carry these keys, or nothing."""
    # Each key also has a header and a slot, and a fetch may describe a window.
    room = MAX_FRAME_BYTES - (2 << 20) - 13 * len(keys)
    if len(keys) * MAX_KEY_BYTES <= room or sum(map(len, keys)) <= room:
        return ""
    return f"the keys do not fit a message of {MAX_FRAME_BYTES >> 20} MiB"


encode = msgspec.msgpack.encode
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    Connect | ConnectAck | Disconnect | Described
    | Lookup | LookupResp | FetchBlocks | SliceDone | Failing | TransferDone
    | AbortFetch | AbortAck | Working | Keep | Release | Push | Announce
    | ListBlocks | Fill | Evict | Pin | AdminReply
)  # fmt: skip
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError)


def decode(frame: bytes) -> Message:
    try:
        return _decoder.decode(frame)
    except _UNDECODABLE as error:
        problem = str(error)[:200]
    try:
        header = msgspec.msgpack.decode(frame, type=_Envelope)
    except _UNDECODABLE:
        raise WireError(problem) from None
    if header.type not in ("lookup", "fetch"):
        raise WireError(problem)
    return BadRequest(header.kv_request_id, header.round_seq, problem, stamp=header.stamp)
