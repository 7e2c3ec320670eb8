"""A tier in an ordinary program: interrupted, called from its own callbacks, and hit by bugs."""

import asyncio
import gc
import logging
import subprocess
import sys
from contextlib import suppress

import pytest

from p2p import driver
from tests.support.waiting import wait_until
from tiering import Layout, Model, Reason, Remote, Tier

SLOTS, BLOCK_BYTES = 8, 64
BLOCK = bytes(BLOCK_BYTES)
LOCKERS = ("run", "begin", "call", "tell", "flush", "used", "stored", "evicted")


def keys_of(name, count):
    return [f"{name}/{at}".encode() for at in range(count)]


@pytest.fixture(scope="module")
def server():
    with Tier(Layout(BLOCK_BYTES), 64 * BLOCK_BYTES) as server:
        server.put(keys_of("far", SLOTS), [BLOCK] * SLOTS)
        yield server


@pytest.fixture
def tier(open_tier):
    return open_tier(Layout(BLOCK_BYTES), SLOTS * BLOCK_BYTES)


def interrupted_at(line, call):
    """Whether Ctrl-C came, at that line of kvpeer's, before the call had ended."""
    left = line

    def trace(frame, event, argument):
        nonlocal left
        if not frame.f_globals["__name__"].startswith(("tiering", "p2p", "sortedcontainers")):
            return None
        # No signal is handled between the end of a `with` block and its lock's release.
        is_leaving = event == "line" and frame.f_lineno in seen.setdefault(frame, set())
        seen.setdefault(frame, set()).add(frame.f_lineno)
        left -= not (frame.f_code.co_name in LOCKERS and (is_leaving or event != "line"))
        if left == 0:
            left = -1
            raise KeyboardInterrupt
        return trace

    seen = {}
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
        seen.clear()
    return left < 0


def get(tier, server):
    with tier.get(keys_of("old", 5)):
        pass


def put(tier, server):
    tier.put(keys_of("old", 2) + keys_of("new", 5), [BLOCK] * 7)


def load(tier, server):
    with tier.load(keys_of("far", 6), server.address) as loading:
        loading.result()


opened = []


def offer(tier, server):
    opened.append(tier.offer())
    with opened[-1] as offering:
        offering.add(keys_of("new", 5), [BLOCK] * 5)
        raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", [get, put, load, pytest.param(offer, marks=pytest.mark.long)])
@pytest.mark.slow
def test_ctrl_c_at_any_line_loses_no_slot_and_no_pin(tier, server, call):
    def is_whole():
        status = tier.status()
        return not (status.pool.pinned or status.tables["taken_slots"] or status.tables["loads"])

    tier.lookup([], server.address).result()
    for line in range(1, 10_000):
        assert tier.put(keys_of("old", SLOTS), [BLOCK] * SLOTS) == SLOTS
        was_interrupted = interrupted_at(line, lambda: call(tier, server))
        while opened:
            opened.pop().abort()  # The interrupt may have hit the abort itself.
        wait_until(lambda: is_whole() or (gc.collect() and is_whole()))
        if not was_interrupted:
            break
    assert 30 < line < 9999


def test_an_exception_that_is_kept_keeps_no_slot(tier):
    def blocks():
        yield BLOCK
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept:
        tier.put(keys_of("a", 4), blocks())
    assert tier.put(keys_of("b", SLOTS), [BLOCK] * SLOTS) == SLOTS
    assert kept.traceback


def test_a_loads_pins_are_gone_when_its_with_ends(tier, server):
    for turn in range(100):
        with tier.load(keys_of("far", SLOTS), server.address) as loading:
            assert loading.result().usable == SLOTS
        assert tier.put(keys_of(turn, SLOTS), [BLOCK] * SLOTS) == SLOTS


def test_a_done_callback_may_ask_for_status_but_is_told_not_to_wait(tier, server):
    heard = []

    def on_done(_):
        heard.append(tier.status().loads)
        for wait in (tier.clear, tier.close, other.result):
            with pytest.raises(RuntimeError, match="done-callback"):
                wait()
            heard.append(wait)

    with tier.claim(Remote(server.address, "never"), keys_of("a", 1)) as other:
        with tier.claim(Remote(server.address, "nor this"), keys_of("b", 1)) as loading:
            loading.add_done_callback(on_done)
        wait_until(lambda: len(heard) == 4)
    assert heard[0] == {"cancelled": 1}


def test_a_load_can_be_awaited(tier, server):
    async def main():
        with tier.load(keys_of("far", 4), server.address) as loading:
            return await loading

    assert asyncio.run(main()).usable == 4


@pytest.mark.parametrize("block_bytes", [64, 1 << 20], ids=["inline", "on_a_worker"])
@pytest.mark.parametrize("failing_call", [1, 2], ids=["server", "client"])
def test_a_bug_in_summing_ends_the_load_and_spares_the_next(monkeypatch, block_bytes, failing_call):
    calls, checksums = [], driver.completed

    def fail_once(*arguments):
        calls.append(None)
        return 1 / 0 if len(calls) == failing_call else checksums(*arguments)

    monkeypatch.setattr(driver, "completed", fail_once)
    with Tier(Layout(block_bytes), "4MiB") as there, Tier(Layout(block_bytes), "4MiB") as here:
        there.put([b"k"], [bytes(block_bytes)])
        reasons = [here.load([b"k"], there.address).result().reason for _ in range(2)]
        assert reasons == [Reason.TRANSFER_FAILED, Reason.COMPLETE]
        assert (there, here)[failing_call - 1].status().counts["internal_errors"] == 1


def test_a_bug_in_status_reaches_its_caller(monkeypatch):
    with Tier(Layout(64), 64) as tier, pytest.raises(ZeroDivisionError):
        monkeypatch.setattr(tier.client.node.peering, "status", lambda *_: 1 / 0)
        tier.status()


def test_a_prefill_rate_that_cannot_be_used_is_not_ignored_in_silence(caplog):
    with caplog.at_level(logging.WARNING), Tier(Layout(64), 64, prefill_tokens_per_s=1000) as tier:
        tier.record_prefill(100, 1.0)
    assert ["block_tokens" in record.message for record in caplog.records] == [True]


FORKING = """
import os, sys
from tiering import Layout, Remote, Tier

keys, layout = [b"k%d" % n for n in range(8)], Layout(64)
tier, peer = Tier(layout, 8 * 64), Tier(layout, 8 * 64)
tier.put(keys, [b"p" * 64] * 8)
address, memory, blocks, offer = tier.address, tier.memory, tier.get(keys), tier.offer()
load = tier.claim(Remote(peer.address, "never"), [b"x"])
if (child := os.fork()) == 0:
    for call in (
        lambda: tier.put([b"c"], [b"c" * 64]), lambda: tier.get(keys), lambda: tier.match(keys),
        lambda: tier.load(keys, timeout_s=1), lambda: tier.lookup(keys, address), tier.status,
        tier.clear, tier.offer, load.result, lambda: blocks[0], offer.seal, lambda: tier.memory,
    ):
        try:
            call()
            sys.exit(f"{call} did not raise")
        except RuntimeError as error:
            assert "make a new Tier" in str(error)
    memory[:] = 0
    with tier, blocks, load, Tier(layout, 8 * 64) as own:
        assert own.load(keys, address).result().usable == 8
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
assert not load.done()
assert peer.load(keys, address).result().usable == 8
assert [bytes(block) for block in peer.get(keys)] == [b"p" * 64] * 8
"""


@pytest.mark.slow
def test_a_forked_child_is_refused_at_once_makes_its_own_tier_and_spares_its_parent():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)


@pytest.mark.parametrize("fields", [{str(n): "" for n in range(65)}, {"a": "x" * 5000}])
def test_fields_that_no_handshake_could_carry_are_refused_when_a_model_is_made(fields):
    with pytest.raises(ValueError, match="at most"):
        Model("m", 64, 16, fields)
