import msgspec
import pytest

from kvpeer.lab.memory import MemoryNetwork
from tests.support.waiting import wait_until
from transports import Loss, Outcome, Write
from transports.faults import Fault, FaultyLink, FaultyTransport, InjectedFault, Plan, Rule
from transports.ordered import OrderedTransport


class FakeTime:
    def __init__(self):
        self.now, self.timers = 0.0, []
        self.options = {"clock": lambda: self.now, "timer": self.call_later}

    def call_later(self, delay_s, callback):
        self.timers.append((self.now + delay_s, callback))

    def advance(self, seconds):
        self.now += seconds
        due = [callback for at, callback in self.timers if at <= self.now]
        self.timers = [(at, callback) for at, callback in self.timers if at > self.now]
        for callback in due:
            callback()


class Writer:
    """Writes the one-byte blocks `abcd` over `....`, and polls only when woken."""

    def __init__(self, *rules):
        network, self.time = MemoryNetwork(), FakeTime()
        self.source, self.landed = bytearray(b"abcd_"), bytearray(b"....")
        pool = memoryview(self.source)
        inner = network.transport(pool, 1)
        self.transport = FaultyTransport(
            inner, Plan(rules), pool=pool, spare_slots=[4], **self.time.options
        )
        self.wakes = []
        self.transport.start(lambda: self.wakes.append(None))
        self.target = network.transport(memoryview(self.landed), 1).start(lambda: None)

    def write(self, write_id=1, slots=(0, 1, 2, 3)):
        self.transport.submit(Write(write_id, self.target, slots, slots))

    def after(self, seconds=0):
        self.time.advance(seconds)
        outcomes = []
        while self.wakes:
            self.wakes.clear()
            outcomes += [completion.outcome for completion in self.transport.poll()]
        return outcomes, bytes(self.landed)


@pytest.mark.parametrize(
    ("fault", "at_once", "later"),
    [
        (Fault.REFUSE, ([Outcome.REFUSED], b"...."), ([], b"....")),
        (Fault.BREAK, ([], b"...."), ([Outcome.BROKEN], b"ab..")),
        (Fault.UNKNOWN, ([Outcome.UNKNOWN], b"...."), ([Outcome.DONE], b"abcd")),
        (Fault.STALL, ([], b"...."), ([], b"....")),
        (Fault.LATE_BROKEN, ([Outcome.BROKEN], b"...."), ([], b"abcd")),
        (Fault.LATE_DONE, ([Outcome.DONE], b"...."), ([], b"abcd")),
        (Fault.SKIP_WRITE, ([Outcome.DONE], b"...."), ([], b"....")),
    ],
)
def test_what_a_fault_does_to_a_write(fault, at_once, later):
    writer = Writer(Rule(fault, delay_s=5))
    writer.write()
    assert (writer.after(0), writer.after(5)) == (at_once, later)
    assert writer.transport.fired == {fault: 1}


@pytest.mark.parametrize(
    ("fault", "result"),
    [
        (Fault.RAISE_BEFORE_SUBMIT, ([Outcome.REFUSED], b"....")),
        (Fault.RAISE_AFTER_SUBMIT, ([Outcome.DONE], b"abcd")),
    ],
)
def test_submit_raises(fault, result):
    writer = Writer(Rule(fault))
    with pytest.raises(InjectedFault):
        writer.write()
    assert writer.after() == result


@pytest.mark.parametrize(("times", "raises"), [(1, 1), (None, 5)])
def test_a_poll_that_raises_keeps_its_news(times, raises):
    writer = Writer(Rule(Fault.RAISE_ON_POLL, times=times))
    assert writer.transport.poll() == []
    writer.write()
    for _ in range(raises):
        with pytest.raises(InjectedFault):
            writer.after(1)
    if times is None:
        writer.transport.set_plan(Plan())
    assert writer.after(1) == ([Outcome.DONE], b"abcd")


@pytest.mark.parametrize(
    ("end", "result"),
    [
        (lambda transport: transport.release(), ([Outcome.DONE], b"abcd")),
        (lambda transport: transport.set_plan(Plan()), ([Outcome.DONE], b"abcd")),
        (lambda transport: transport.fence_writes([1]), ([Outcome.BROKEN], b"....")),
        (lambda transport: transport.close(), ([Outcome.BROKEN], b"....")),
    ],
)
def test_a_stall_ends(end, result):
    writer = Writer(Rule(Fault.STALL))
    writer.write()
    writer.after(100)
    end(writer.transport)
    assert writer.after() == result


def test_writes_share_a_throttle_and_fenced_ones_give_it_back():
    writer = Writer(Rule(Fault.THROTTLE, bytes_per_s=2))
    writer.write(1, [0] * 1000)
    writer.transport.fence_writes([1])
    writer.write(2, [0, 1])
    writer.write(3, [2, 3])
    landed = [writer.after(0.5)[1] for _ in range(4)]
    assert landed == [b"....", b"ab..", b"ab..", b"abcd"]


def test_a_flipped_bit_arrives_and_the_source_is_never_touched():
    writer = Writer(Rule(Fault.FLIP_BIT))
    writer.write()
    assert writer.source.startswith(b"abcd")
    outcomes, landed = writer.after()
    assert (int.from_bytes(landed) ^ int.from_bytes(b"abcd")).bit_count() == 1
    assert outcomes == [Outcome.DONE]


def test_a_flip_waits_for_a_free_spare_slot():
    writer = Writer(Rule(Fault.FLIP_BIT, delay_s=1))
    writer.write(1, [0])
    writer.write(2, [1])
    _, landed = writer.after(1)
    assert landed[0] != ord("a") and landed[1:] == b"b.."
    writer.write(3, [2])
    assert writer.transport.fired == {Fault.FLIP_BIT: 2}


def test_a_swap_waits_for_a_write_with_two_blocks():
    writer = Writer(Rule(Fault.SWAP_BLOCKS, times=1))
    writer.write(1, [0])
    writer.write(2, [2, 3])
    assert writer.after() == ([Outcome.DONE] * 2, b"a.dc")


def test_wrapping_a_one_sided_transport_does_not_make_it_ordered():
    assert not isinstance(Writer().transport, OrderedTransport)


class Talker:
    def __init__(self, *rules, seed=0):
        network, self.time = MemoryNetwork(), FakeTime()
        self.link = FaultyLink(network.link("a:1"), Plan(rules, seed), **self.time.options)
        self.peer = network.link("b:1")

    def send(self, *frames):
        for frame in frames:
            self.link.send("b:1", frame)

    def after(self, seconds=0):
        self.time.advance(seconds)
        self.losses = [lost.loss for lost in self.link.receive()]
        return b"".join(news.frame for news in self.peer.receive())


@pytest.mark.parametrize(
    ("fault", "at_once", "later"),
    [
        (Fault.DROP, b"13", b""),
        (Fault.DELAY, b"1", b"23"),
        (Fault.REORDER, b"13", b"2"),
        (Fault.DUPLICATE, b"123", b"2"),
    ],
)
def test_what_a_fault_does_to_the_second_frame(fault, at_once, later):
    talker = Talker(Rule(fault, skip=1, times=1, delay_s=5))
    talker.send(b"1", b"2", b"3")
    assert (talker.after(4), talker.after(1)) == (at_once, later)
    assert talker.link.fired == {fault: 1}


def test_a_dropped_link_loses_what_was_queued_and_can_be_dialled_again():
    talker = Talker(Rule(Fault.DELAY, times=1, delay_s=5), Rule(Fault.DROP_LINK, skip=1, times=1))
    talker.send(b"1", b"2", b"3")
    talker.link.wait(None)
    assert (talker.after(), talker.losses) == (b"", [Loss.DROPPED])
    talker.send(b"4")
    assert (talker.after(5), talker.losses) == (b"4", [])


def test_a_rule_can_pick_a_message_type():
    talker = Talker(Rule(Fault.DROP, message_type="fetch"))
    fetch, lookup = (msgspec.msgpack.encode({"id": 1, "type": t}) for t in ("fetch", "lookup"))
    talker.send(lookup, fetch, b"\xc1 not msgpack")
    assert talker.after() == lookup + b"\xc1 not msgpack"


def test_a_seed_replays_its_faults():
    def survivors(seed):
        talker = Talker(Rule(Fault.DROP, probability=0.5), seed=seed)
        talker.send(*(bytes([n]) for n in range(100)))
        return talker.after()

    assert survivors(1) == survivors(1) != survivors(2)
    assert 25 < len(survivors(1)) < 75


def test_a_delay_wakes_the_link_on_real_time():
    network = MemoryNetwork()
    link = FaultyLink(network.link("a:1"), Plan([Rule(Fault.DELAY, delay_s=0.01)]))
    link.send("a:1", b"hello")
    assert wait_until(lambda: link.wait(None) or link.receive())[0].frame == b"hello"


@pytest.mark.parametrize(
    ("fault", "options", "cause"),
    [
        (Fault.DROP, {"probability": 2}, "probability"),
        (Fault.DROP, {"skip": -1}, "negative"),
        (Fault.THROTTLE, {}, "bytes_per_s"),
        (Fault.STALL, {"message_type": "fetch"}, "message_type"),
    ],
)
def test_a_bad_rule_names_its_cause(fault, options, cause):
    with pytest.raises(ValueError, match=cause):
        Rule(fault, **options)


def test_flipping_needs_the_pool():
    inner = MemoryNetwork().transport(memoryview(bytearray(1)), 1)
    with pytest.raises(ValueError, match="needs the pool"):
        FaultyTransport(inner, Plan([Rule(Fault.FLIP_BIT)]))
