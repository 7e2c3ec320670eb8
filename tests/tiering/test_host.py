"""Engines attached to a real `kvpeer serve --socket`, with default settings."""

import ctypes
import os
import re
import signal
import stat
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest

from kvpeer.child import Child
from kvpeer.contents import block_for
from p2p import inquire
from tests.support.caches import host
from tests.support.command import kvpeer, serving
from tests.support.handoff import WAIT_S, prompt
from tests.support.waiting import wait_until
from tiering import Layout, Model, Reason, Remote, Tier, attach
from tiering.host import messages
from tiering.host.channel import Channel, new_socket

MODEL = Model("m", block_bytes=64, block_tokens=16, fields={"dtype": "float16"})
SLOTS = 8
KEYS = prompt("a", 4)


def put(tier, keys):
    return tier.put(keys, [block_for(key, 64) for key in keys])


def holds(tier, keys):
    with tier.get(keys) as blocks:
        return [bytes(block) for block in blocks] == [bytes(block_for(key, 64)) for key in keys]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "node"


@pytest.fixture
def start_node(stack, path):
    def start(*flags, slots=SLOTS):
        return stack.enter_context(
            serving("--socket", path, "--capacity", f"{slots * 64}B", *flags)
        )

    return start


@pytest.fixture
def engine(stack, path):
    return lambda model=MODEL: stack.enter_context(attach(model, path))


class Engine:
    def __init__(self, path):
        self.tier = attach(MODEL, path)

    def put(self, keys):
        return put(self.tier, keys)

    def begin(self, stored, unfinished):
        self.blocks, self.reservation = self.tier.get(stored), self.tier.reserve(unfinished)
        self.tier.memory[self.reservation.slots] = 0xEE

    def hold_the_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)


def test_neighbours_share_one_copy_and_a_peer_pulls_it(start_node, engine):
    node = start_node()
    first, second = engine(), engine()
    put(first, KEYS)
    assert holds(second, KEYS)
    assert first.get(KEYS).slots == second.get(KEYS).slots
    assert (first.address, inquire(node.address).status.engines) == (node.address, 2)
    with Tier(MODEL, "1KiB") as peer:
        assert peer.load(KEYS, node.address).result(WAIT_S).usable == 4
        assert holds(peer, KEYS)


def test_an_engine_recomputes_beside_a_node_of_another_release_until_that_fits(
    stack, path, engine, monkeypatch, caplog
):
    stack.enter_context(host(path, SLOTS * 64))
    with monkeypatch.context() as patch:
        patch.setattr(messages, "read_version", lambda _: messages.Version(messages.VERSION + 1))
        tier = engine()
        result = tier.load(KEYS).result()
        assert (result.reason, put(tier, KEYS)) == (Reason.INCOMPATIBLE, 0)
        assert "is stopping, is full or runs another release" in result.detail
        assert result.detail in caplog.text
    wait_until(lambda: put(tier, KEYS) == 4)


def test_an_engine_attaches_later_to_a_node_that_could_not_welcome_it(
    stack, path, engine, monkeypatch
):
    stack.enter_context(host(path, SLOTS * 64))
    with monkeypatch.context() as patch:
        patch.setattr("socket.socketpair", Mock(side_effect=OSError("Too many open files")))
        tier = engine()
        detail = tier.load(KEYS).result().detail
        assert "Too many open files" in detail and "release" not in detail
    wait_until(lambda: put(tier, KEYS) == 4)


def test_a_node_that_ran_out_of_threads_takes_engines_again(stack, path, engine, monkeypatch):
    stack.enter_context(host(path, SLOTS * 64))
    with monkeypatch.context() as patch:
        patch.setattr("tiering.host.server._spawn", Mock(side_effect=RuntimeError("no thread")))
        tier = engine()
        assert put(tier, KEYS) == 0
    wait_until(lambda: put(tier, KEYS) == 4)


def test_an_engine_starts_though_an_older_node_refuses_its_version(stack, path, engine):
    listener = stack.enter_context(new_socket())
    listener.bind(str(path))
    listener.listen()

    def refuse():
        with listener.accept()[0] as connection:
            Channel(connection).receive()
            refusal = {"type": "Refusal", "problem": "it speaks version 3, and the node 2"}
            Channel(connection).send(messages.encode(refusal))

    threading.Thread(target=refuse).start()
    assert "and the node 2" in engine().load(KEYS).result().detail


def test_a_member_that_awaits_its_first_engine_is_a_miss_and_no_failure(start_node, engine, caplog):
    with Tier(MODEL, SLOTS * 64, peers=start_node().address) as member:
        result = member.load(KEYS).result()
        assert (result.reason, "has no model yet" in result.detail) == (Reason.MISS, True)
        assert not caplog.records

        put(engine(), KEYS)
        wait_until(lambda: member.load(KEYS).result().usable == len(KEYS))


def test_a_block_that_cannot_fit_is_refused_and_the_node_stays_free(start_node, engine):
    start_node()
    with pytest.raises(ValueError, match="cannot hold a block"):
        engine(Model("m", 1 << 20, 16))
    assert put(engine(), KEYS) == 4


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [("peers", "belongs to the node.*--peers"), ("capacity", "--capacity"), ("peer", "did you")],
)
def test_settings_are_refused_by_name(path, setting, complaint):
    with pytest.raises(ValueError, match=complaint):
        attach(MODEL, path, **{setting: "x"})


@pytest.mark.slow
def test_the_socket_is_private_unless_widened_and_is_never_taken_from_a_live_node(start_node, path):
    node = start_node()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "another node is serving" in kvpeer("serve", "--socket", path).stderr
    node.terminate()
    assert (node.wait(WAIT_S), path.exists()) == (0, False)
    start_node("--socket-mode", "660")
    assert stat.S_IMODE(path.stat().st_mode) == 0o660


def test_an_old_node_does_not_take_its_successors_socket_with_it(engine, stack, path):
    with host(path, 1024):
        for file in path.parent.iterdir():
            file.unlink()
        stack.enter_context(new := host(path, 1024))
    assert engine().address == new.node.address


def test_a_file_in_the_sockets_place_is_left_alone(path):
    path.write_text("mine")
    assert "is not a socket" in kvpeer("serve", "--socket", path).stderr
    assert path.read_text() == "mine"


def test_a_killed_engines_blocks_stay_and_what_it_held_comes_back(start_node, engine, path):
    start_node()
    survivor = engine()
    with Child(Engine, path) as doomed:
        doomed.call("put", KEYS)
        doomed.call("begin", KEYS, unfinished := prompt("b", 4))
        assert put(survivor, prompt("c", 1)) == 0
    wait_until(lambda: survivor.status().engines == 1 and not survivor.status().pool.pinned)
    assert holds(survivor, KEYS)
    assert survivor.match(unfinished) == 0
    assert put(survivor, prompt("c", SLOTS)) == SLOTS


def test_an_engine_may_start_first_and_outlives_its_node(start_node, engine):
    tier = engine()
    assert (put(tier, KEYS), tier.match(KEYS)) == (0, 0)
    assert tier.load(KEYS).result(WAIT_S).reason is Reason.UNREACHABLE
    node = start_node()
    wait_until(lambda: put(tier, KEYS) == 4)
    memory, waiting = tier.memory, tier.claim(Remote(node.address, "x"), prompt("b", 1))
    with tier.get(KEYS) as blocks, tier.reserve(prompt("late", 2)) as reservation:
        node.kill()
        assert waiting.done() or waiting.result(WAIT_S).usable == 0
        start_node(slots=2 * SLOTS)
        neighbour, others = engine(), prompt("c", 2 * SLOTS)
        assert put(neighbour, others) == 2 * SLOTS
        tier.memory[reservation.slots] = 0xEE
        assert bytes(blocks[3]) == bytes(block_for(KEYS[3], 64))
    wait_until(lambda: tier.match(others))
    assert holds(tier, others) and holds(neighbour, others)
    assert (memory == tier.memory[:SLOTS]).all()


def test_a_frozen_node_costs_a_recompute_and_is_used_again_when_it_wakes(start_node, engine):
    node, tier = start_node(), engine()
    put(tier, KEYS)
    with tier.reserve(prompt("b", 4)):
        node.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, node.pid, os.WSTOPPED | os.WNOWAIT)
        assert tier.load(prompt("c", 2), "127.0.0.1:9").result(WAIT_S).reason is Reason.STALLED
        assert (len(tier.get(KEYS)), put(tier, prompt("c", 1))) == (0, 0)
        with pytest.raises(ConnectionError, match="silent"):
            tier.status()
    node.send_signal(signal.SIGCONT)
    wait_until(lambda: holds(tier, KEYS))
    assert tier.match(prompt("b", 4)) == 0
    wait_until(lambda: put(tier, prompt("d", SLOTS)) == SLOTS)


def raw_engine(stack, path, **hello):
    channel = Channel(stack.enter_context(new_socket()))
    channel.socket.connect(str(path))
    channel.send(messages.encode(messages.Attach(messages.VERSION, MODEL.layout, **hello)))
    assert isinstance(messages.read_greeting(channel.receive()), messages.Welcome)
    return channel


def take(channel, count):
    channel.send(messages.encode(messages.Take(1, 1, count)))
    return messages.read_reply(channel.receive()).value


@pytest.mark.parametrize(
    "bad",
    [
        b"",
        b"\x03\xc1",
        b"\x03" + messages.encode(messages.Commit(2, 1, [b"k"], [None], [7])),
        b"\x03" + messages.encode(messages.Commit(2, 1, [b"k", b"l"], [None] * 2, [4, 4])),
        b"\x03" + messages.encode(messages.OpenOffer(2, 1, "a handle that is in use")),
        b"\x03" + messages.encode(messages.StartLookup(2, 5, [], "no address")),
    ],
)
@pytest.mark.slow
def test_a_bad_message_hurts_only_its_sender_whose_slots_stay_its_own(
    start_node, engine, stack, path, bad
):
    start_node()
    put(tier := engine(), KEYS)
    rogue = raw_engine(stack, path)
    assert take(rogue, 2) == [4, 5]
    rogue.socket.send(bad)
    rogue.send(messages.encode(messages.ReleaseHandle(0, 1)))
    assert holds(tier, KEYS)
    assert put(tier, prompt("b", SLOTS)) == SLOTS - 2
    assert tier.match([b"k"]) == 0
    rogue.socket.close()
    wait_until(lambda: put(tier, prompt("c", SLOTS)) == SLOTS)


def test_slots_stay_out_of_use_until_the_last_worker_has_gone_too(start_node, engine, stack, path):
    start_node()
    tier = engine()
    scheduler = raw_engine(stack, path, group="g")
    worker = raw_engine(stack, path, group="g", is_worker=True)
    take(scheduler, 2)
    scheduler.socket.close()
    wait_until(lambda: tier.status().engines == 1)
    assert put(tier, prompt("b", SLOTS)) == SLOTS - 2
    worker.socket.close()
    wait_until(lambda: put(tier, prompt("c", SLOTS)) == SLOTS)


def test_blocks_that_are_open_stay_good_after_their_tier_is_closed(start_node, engine):
    start_node()
    put(tier := engine(), KEYS)
    neighbour = engine()
    with tier.get(KEYS) as blocks:
        tier.close()
        assert put(neighbour, prompt("b", SLOTS)) == SLOTS - 4
        assert bytes(blocks[0]) == bytes(block_for(KEYS[0], 64))
    wait_until(lambda: put(neighbour, prompt("c", SLOTS)) == SLOTS)


@pytest.mark.slow
def test_peers_are_served_while_an_engine_holds_its_gil(start_node, path):
    node = start_node()
    with Child(Engine, path) as busy, Tier(MODEL, 64) as peer:
        busy.call("put", KEYS)
        busy.begin("hold_the_gil", 5)
        reasons = []
        while not busy.has_answer():
            reasons.append(peer.load([KEYS[len(reasons) % 4]], node.address).result().reason)
            wait_until(lambda: not peer.status().pool.pinned)
        busy.finish()
        assert busy.call("put", prompt("b", 2)) == 2
    assert set(reasons) == {Reason.COMPLETE}


FORKING = """
import os, sys
from tiering import Layout, attach

tier = attach(Layout(64), sys.argv[1])
tier.put([b"parent"], [b"p" * 64])
memory = tier.memory
if (child := os.fork()) == 0:
    memory[:] = 0
    try:
        tier.match([b"parent"])
    except RuntimeError:
        with attach(Layout(64), sys.argv[1]) as own:
            sys.exit(own.put([b"child"], [b"c" * 64]) != 1)
    sys.exit(1)
assert os.waitpid(child, 0)[1] == 0
assert [bytes(block) for block in tier.get([b"parent", b"child"])] == [b"p" * 64, b"c" * 64]
"""


def test_a_forked_worker_attaches_for_itself(start_node, path):
    start_node()
    subprocess.run([sys.executable, "-c", FORKING, path], check=True, timeout=WAIT_S)


def test_the_manuals_example_runs(stack, path):
    page = (Path(__file__).parents[2] / "docs/host.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    stack.enter_context(serving("--socket", path))
    exec(example.replace("/run/kvpeer/node", str(path)), {})


def test_a_container_needs_only_the_sockets_volume(start_node, engine, path):
    """Its own mounts, /dev/shm, process ids, IPC and network."""
    apart = ["unshare", "--mount", "--pid", "--fork", "--ipc", "--net"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("needs the privilege to make namespaces")
    start_node()
    script = (
        "import sys, tiering as t; t.attach(t.Layout(64), sys.argv[1]).put([b'k'], [b'c' * 64])"
    )
    inside = 'mount -t tmpfs none /dev/shm && exec "$@"'
    command = [*apart, "sh", "-c", inside, "sh", sys.executable, "-c", script, path]
    subprocess.run(command, check=True, timeout=WAIT_S)
    assert bytes(engine(Layout(64)).get([b"k"])[0]) == b"c" * 64


@pytest.mark.parametrize("ending", ["seal", "abort"])
def test_a_handoff_between_neighbours_waits_for_its_blocks_and_copies_none(
    start_node, engine, ending
):
    start_node()
    producer, consumer = engine(), engine()
    with consumer.claim(Remote(producer.address, "whole"), KEYS) as load:
        wait_until(lambda: consumer.status().tables["offers"])
        with producer.offer("whole") as offer:
            offer.add(KEYS, [block_for(key, 64) for key in KEYS])
            assert load.result(WAIT_S).reason is Reason.COMPLETE

    keys, offer = prompt("b", 4), producer.offer()
    with consumer.claim(offer.remote, keys) as load:
        offer.add(keys[:2], [block_for(key, 64) for key in keys[:2]])
        getattr(offer, ending)()
        result = load.result(WAIT_S)
    assert (result.usable, result.fetched) == (2, 0)
    assert result.reason is (Reason.MISS if ending == "seal" else Reason.ABORTED)
    wait_until(lambda: not consumer.status().pool.pinned and not consumer.status().tables["offers"])
