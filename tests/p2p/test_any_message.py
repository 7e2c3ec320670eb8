"""Nothing that a peer sends raises in the decoder or the node, or stays in a table."""

from functools import partial

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvpeer.lab.simulation.network import Place, Wires
from kvpeer.lab.simulation.tables import table_sizes
from kvpeer.lab.simulation.world import World
from p2p.core import ordering
from p2p.core.messages import (
    VERSION,
    AbortAck,
    AbortFetch,
    Announce,
    Connect,
    ConnectAck,
    Described,
    Disconnect,
    Failing,
    FetchBlocks,
    Hello,
    Keep,
    Lookup,
    LookupResp,
    Message,
    NewWindow,
    Push,
    Release,
    SliceDone,
    TransferDone,
    WireError,
    Working,
    decode,
    encode,
)
from p2p.core.server import offers, server
from tiering import Remote
from transports import Received

SEEDED = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
HELD, WANTED = [b"held0", b"held1", b"held2"], [b"wanted0", b"wanted1", b"wanted2"]
LARGEST = (1 << 63) - 1
LIVE = "the id of the node's latest request"

pick = st.sampled_from
ids = pick([LIVE, LIVE, LIVE, "x", "offer", ""])
numbers = pick([0, 0, 1, 2, 3, 31, 1 << 20, LARGEST])
counts = pick([1, 2, 3, 1 << 20])
seconds = pick([0.0, 0.3, 500.0])
keys = pick([[], HELD, HELD[:1], WANTED, HELD + WANTED, [b""], HELD[:1] * 3])
flags = st.booleans()
reasons = pick(["", "miss", "complete", "\x1b[2J"])

hellos = st.builds(
    Hello,
    version=pick([VERSION, 99]),
    incarnation=pick([7, 8, LARGEST]),
    token=numbers,
    stall_timeout_s=seconds,
    answers=numbers,
    doubts=flags,
    inquiry=pick([False, False, True]),
)
messages = st.one_of(
    st.builds(
        Connect, ids, pick([b"", b"x"]), numbers, counts, pick([64, 1]), st.just(""),
        kvpeer=st.none() | hellos,
    ),
    st.builds(ConnectAck, ids),
    st.builds(Disconnect, numbers),
    st.builds(Described, st.binary(max_size=4)),
    st.builds(Lookup, ids, keys, pick([0, 1]), flags),
    st.builds(LookupResp, ids, keys, st.lists(flags, max_size=4)),
    st.builds(
        FetchBlocks, ids, keys, pick([[], [0], [0, 1, 2], [1, 1, 1], [0, 1, LARGEST]]),
        pick([0, 1]), seconds, flags, st.none() | ids,
        st.none() | st.builds(NewWindow, pick([b"", b"x"]), numbers),
    ),
    st.builds(SliceDone, ids, numbers, counts, pick([b"", b"short", bytes(24)])),
    st.builds(Failing, ids, reason=reasons),
    st.builds(TransferDone, ids, flags, numbers, flags, reason=reasons),
    st.builds(AbortFetch, ids, pick([0, 1])),
    st.builds(AbortAck, ids, numbers, flags),
    st.builds(Working, st.lists(ids, max_size=2)),
    st.builds(Keep, ids, seconds),
    st.builds(Release, ids, pick([0, 5]), pick([1, 2])),
    st.builds(Push, ids, ids, keys, flags),
    st.builds(Announce, ids, pick([0, 1]), numbers, counts),
)  # fmt: skip
junk = st.recursive(
    st.none() | flags | st.integers(-(1 << 63), (1 << 64) - 1) | st.floats() | st.binary() | ids,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ids, inner, max_size=2),
    max_leaves=4,
)


@st.composite
def damaged_frames(draw):
    """A real message with a field of any type, or with any bytes spliced in."""
    frame = encode(draw(messages))
    if draw(flags):
        fields = msgspec.msgpack.decode(frame)
        return encode(fields | {draw(pick([*fields, "stamp", "unknown"])): draw(junk)})
    start = draw(st.integers(0, len(frame)))
    return frame[:start] + draw(st.binary(max_size=4)) + frame[start + draw(st.integers(0, 4)) :]


@settings(SEEDED, max_examples=300)
@given(st.binary() | damaged_frames())
def test_any_bytes_decode_to_a_message_or_a_wire_error(frame):
    try:
        assert isinstance(decode(frame), Message)
    except WireError as error:
        assert 0 < len(str(error)) <= 200


@pytest.mark.parametrize("opener", [b"\x91", b"\x81\xa1x", b"\xdd\xff\xff\xff\xff"])
def test_deep_nesting_and_false_lengths_are_wire_errors(opener):
    with pytest.raises(WireError):
        decode(b"\x82\xa4type\xa5fetch\xa1x" + opener * 100_000)


class Stranger:
    """A peer that shakes hands with a node, and then says whatever it is told to."""

    def __init__(self, world, node, is_stock=False):
        self._world, self._node = world, node
        is_ordered = world.network.wires.is_ordered
        self._link = world.network.memory.link("stranger:1")
        memory = world.network.memory
        open_transport = memory.ordered_transport if is_ordered else memory.transport
        transport = open_transport(memoryview(bytearray(32 * 64)), 64)
        self._window = transport.start(lambda: None).metadata
        world.network.places |= dict.fromkeys([self._link, transport], Place("stranger"))
        self.address = self._link.address
        self._hello = None if is_stock else Hello(VERSION, 7, 1, 0.75)
        self._their_token, self._live_id, self._sent = 0, "none yet", 0
        self.shake_hands()

    def shake_hands(self):
        self.say(Connect(self.address, self._window, 0, 32, 64, "", kvpeer=self._hello))
        self.listen(0.005)
        self.say(ConnectAck(self.address))

    def say(self, message):
        if isinstance(message, Message):
            message = msgspec.structs.replace(message)
            if getattr(message, "kv_request_id", None) == LIVE:
                message.kv_request_id = self._live_id
            if self._hello and not isinstance(message, Connect):
                self._sent += 1
                message.stamp = (self._hello.token, self._their_token, self._sent)
            message = encode(message)
        self._link.send(self._node.address, message)
        self.listen(0.002)  # Too short for a write to end, so that the next message finds it live.

    def listen(self, for_s):
        self._world.timeline.run(for_s)
        for news in self._link.receive():
            message = decode(news.frame) if isinstance(news, Received) else None
            if isinstance(message, Connect):
                self._their_token = message.kvpeer.token or self._their_token
            elif isinstance(message, Lookup | FetchBlocks) and message.keys:
                self._live_id = message.kv_request_id


# A peer can lie about blocks that it is asked for, reuse ids, and name its own slots as it likes.
INVITED = ("wrong bytes", "missing or wrong", "ended twice", "after its end", "not taken for it")


def node_with_a_stranger(world, is_stock=False):
    node = world.start("node")
    node.put(HELD)

    def fail_unless_invited(problem, fail=node.process.fail):
        if not any(harm in problem for harm in INVITED):
            fail(problem)

    node.process.fail = node.pool.fail = node.process.audit.fail = fail_unless_invited
    return node, Stranger(world, node, is_stock)


ENGINE_ACTIONS = {
    "load": lambda node, stranger: node.load(WANTED, stranger.address),
    "claim": lambda node, stranger: node.claim(Remote(stranger.address, "offer"), WANTED),
    "look up": lambda node, stranger: node.lookup(WANTED, stranger.address),
    "offer": lambda node, stranger: node.add(node.tier.offer("offer"), HELD),
    "clear": lambda node, stranger: node.clear(),
    "shake hands": lambda node, stranger: stranger.shake_hands(),
    "wait": lambda node, stranger: stranger.listen(1.0),
}
# Without some requests that are sound, the wrong ones would find no round to upset.
sound_requests = st.one_of(
    st.builds(Lookup, ids, st.just(HELD), st.just(0)),
    st.builds(
        FetchBlocks, ids, pick([HELD, WANTED]), st.just([0, 1, 2]), st.just(0), seconds, flags,
        pick([None, "offer"]),
    ),
)  # fmt: skip
kinds_of_step = [messages, messages, sound_requests, damaged_frames(), pick(list(ENGINE_ACTIONS))]
steps = pick(kinds_of_step).flatmap(lambda kind: kind)  # `one_of` would weigh each type alike.


@pytest.mark.parametrize("kind", ["kvpeer", "stock", "ordered"])
@settings(SEEDED, max_examples=40)
@given(first=pick(["load", "claim"]), script=st.lists(steps, min_size=10, max_size=30))
def test_no_conversation_raises_or_leaves_anything_behind(kind, first, script):
    with World(Wires(is_ordered=kind == "ordered")) as world:
        node, stranger = node_with_a_stranger(world, is_stock=kind == "stock")
        for step in [first, *script]:
            if isinstance(step, str):
                ENGINE_ACTIONS[step](node, stranger)
                stranger.listen(0.005)
            else:
                stranger.say(step)
        world.drain(within_s=1000, poll_s=20)
        world.settle()
        assert all(load.done() for load in node.loads)


FLOODS = {
    "held lookups": (lambda id: Lookup(id, HELD, 0), "server_rounds"),
    "waiting fetches": (lambda id: FetchBlocks(id, WANTED, [0, 1, 2], 0, 9.0, offer=id), "offers"),
    "keeps": (partial(Keep, for_s=9.0), "offers"),
    "releases": (Release, "offers"),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_fills_a_table_only_to_its_bound(monkeypatch, flood):
    monkeypatch.setattr(server, "MAX_ROUNDS_PER_PEER", 20)
    monkeypatch.setattr(offers, "MAX_OFFERS", 20)
    make, table = FLOODS[flood]
    with World() as world:
        node, stranger = node_with_a_stranger(world)
        for n in range(100):
            stranger.say(make(f"id{n}"))
        assert node.process.core.tables()[table] == 20
        world.settle()


def test_a_flood_of_announcements_posts_a_bounded_number_of_receives(monkeypatch):
    monkeypatch.setattr(ordering, "MAX_RECEIVES_PER_LINK", 20)
    with World(Wires(is_ordered=True)) as world:
        node, peer = world.start("node"), world.start("peer")
        node.lookup(HELD, peer.address)
        world.drain()
        [session] = peer.process.core.sessions.all()
        for number in range(100):
            peer.process.driver.call(partial(session.send, Announce("nobody", number, 0, 1)))
        world.timeline.run(1.0)
        assert node.process.core.tables()["receives"] == 20
        world.settle()


def test_a_flood_of_strangers_leaves_max_peers_sessions():
    with World() as world:
        node = world.start("node", max_peers=4)
        process = node.process
        for n in range(50):
            hello = Hello(VERSION, n, n + 1, 0.75) if n % 2 else None
            frame = encode(Connect(f"s{n}:1", b"", 0, 32, 64, "", kvpeer=hello))
            process.driver.call(partial(process.core.receive, f"s{n}:1", frame))
        world.timeline.run(0.0005)
        assert max(table_sizes(process.core).values()) == 4
        world.settle()
