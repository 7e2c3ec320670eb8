"""Writes between processes, to healthy, frozen and dead targets."""

import mmap
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.support.waiting import wait_until
from tests.transports.nixl.nodes import BLOCK_LEN, process_usage
from transports import Outcome
from transports.nixl import NixlTransport, sender
from transports.nixl.agent import MAX_SLOT_LISTS, Agent, NixlError

pytestmark = pytest.mark.usefixtures("no_settling")


def submit_and_see_posted(writer, target):
    handles = writer.transport.open_handles
    write_id = writer.submit(target)
    wait_until(lambda: writer.transport.open_handles > handles)
    return write_id


def test_scattered_blocks_arrive_and_nothing_else_changes(node, peer, cma):
    writer = node(allow_cma=cma)
    writer.randomize()
    sources, destinations = [9, 3, 4, 5, 9], [15, 0, 1, 2, 7]

    assert writer.write(peer.endpoint, sources, destinations) is Outcome.DONE

    expected = np.zeros_like(writer.blocks)
    expected[destinations] = writer.blocks[sources]
    assert np.array_equal(peer.read(slice(None)), expected)
    assert (writer.transport.open_handles, writer.transport.attached_targets) == (0, 1)


def test_writes_outlive_the_slot_lists_of_their_strides(node, peer):
    writer = node(allow_cma=False, num_threads=1)
    writer.randomize()
    sizes = range(1000, 1000 + MAX_SLOT_LISTS)  # Each takes two lists.
    peer.freeze()
    writes = [writer.submit(replace(peer.endpoint, block_len=size), [1]) for size in sizes]
    wait_until(lambda: writer.transport.open_handles == len(writes))
    peer.thaw()

    assert {writer.ending(write_id) for write_id in writes} == {Outcome.DONE}
    written = slice(sizes[0], 2 * sizes[-1])
    assert np.array_equal(peer.read(0)[written], writer.blocks[0][written])
    assert writer.transport.attached_targets == 1


def test_only_cma_reaches_a_frozen_target(node, peer, cma):
    writer = node(allow_cma=cma, num_threads=1)
    assert writer.write(peer.endpoint) is Outcome.DONE
    peer.freeze()

    if cma:
        assert writer.write(peer.endpoint) is Outcome.DONE
    else:
        stuck = submit_and_see_posted(writer, peer.endpoint)
        assert writer.write(writer.endpoint, [0], [1]) is Outcome.DONE
        assert writer.outcomes(stuck) == []
        peer.thaw()
        assert writer.ending(stuck) is Outcome.DONE


@pytest.mark.parametrize(
    ("env", "allow_cma", "refusal"),
    [({"UCX_TLS": "tcp"}, True, "UCX_TLS"), ({"UCX_TLS": "all"}, False, "allow_cma")],
)
def test_a_receiver_alone_can_refuse_cma(node, child, env, allow_cma, refusal):
    writer, target = node(num_threads=1), child(env=env, allow_cma=allow_cma)
    assert refusal in target.cma_refusal()
    assert writer.write(target.endpoint) is Outcome.DONE
    target.freeze()

    stuck = submit_and_see_posted(writer, target.endpoint)
    writer.transport.fence_writes([stuck])

    assert writer.ending(stuck) is Outcome.BROKEN


@pytest.mark.parametrize("attached", [True, False], ids=["attached", "first contact"])
def test_a_fence_ends_a_write_to_a_frozen_target_while_others_go_on(node, peer, attached):
    writer, healthy = node(allow_cma=False, num_threads=1), node()
    writer.fill(1)
    if attached:
        assert writer.write(peer.endpoint) is Outcome.DONE
    peer.freeze()
    stuck = [submit_and_see_posted(writer, peer.endpoint) for _ in range(8)]
    writer.transport.detach(peer.endpoint)

    others = [writer.submit(healthy.endpoint) for _ in range(8)]
    writer.transport.fence_writes(stuck)
    others += [writer.submit(healthy.endpoint) for _ in range(8)]

    assert {writer.ending(write_id) for write_id in stuck} == {Outcome.BROKEN}
    assert {writer.ending(write_id) for write_id in others} == {Outcome.DONE}
    assert writer.transport.open_handles == 0
    writer.fill(2)  # BROKEN promised that the sources are no longer read.
    peer.thaw()
    assert writer.write(peer.endpoint, [0]) is Outcome.DONE
    assert peer.read(slice(1, None)).max() < 2


def test_a_fence_does_not_wait_for_ever_for_other_stuck_writes(node, peer, monkeypatch):
    monkeypatch.setattr(sender, "FENCE_GRACE_S", 0.05)
    writer = node(allow_cma=False, num_threads=1)
    peer.freeze()
    fenced, other = (submit_and_see_posted(writer, peer.endpoint) for _ in range(2))

    writer.transport.fence_writes([fenced])

    assert writer.ending(fenced) is writer.ending(other) is Outcome.BROKEN


def test_queued_writes_can_be_fenced_and_hold_back_a_detach(node, peer, monkeypatch):
    posting, proceed = threading.Event(), threading.Event()
    post = Agent.post

    def slow_post(agent, handle):
        posting.set()
        proceed.wait(30)
        return post(agent, handle)

    monkeypatch.setattr(Agent, "post", slow_post)
    writer = node(num_threads=1)
    writer.fill(1)
    first, fenced, *rest = (writer.submit(peer.endpoint, [slot]) for slot in range(4))
    assert posting.wait(30)

    writer.transport.fence_writes([fenced])
    writer.transport.detach(peer.endpoint)
    assert writer.outcomes(fenced) == [Outcome.REFUSED]
    proceed.set()

    assert {writer.ending(write_id) for write_id in [first, *rest]} == {Outcome.DONE}
    assert list(peer.read(slice(4))[:, 0]) == [1, 0, 1, 1]
    wait_until(lambda: writer.transport.attached_targets == 0)
    assert writer.write(peer.endpoint) is Outcome.DONE


def test_closing_ends_writes_to_a_frozen_target_and_lets_go_of_the_pool(node, peer):
    writer = node(allow_cma=False)
    peer.freeze()
    stuck = submit_and_see_posted(writer, peer.endpoint)

    writer.transport.close()
    writer.transport.close()

    assert writer.outcomes(stuck) == [Outcome.BROKEN]
    assert writer.write(peer.endpoint) is Outcome.REFUSED
    assert not [thread for thread in threading.enumerate() if "kvpeer-writer" in thread.name]
    with mmap.mmap(-1, BLOCK_LEN) as pool:  # Closing it raises while a view of it lives.
        transport = NixlTransport(memoryview(pool), BLOCK_LEN)
        transport.start(lambda: None)
        transport.close()


def test_a_dead_target_fails_its_writes_and_leaks_nothing(node, child, peer, cma):
    writer, doomed = node(allow_cma=cma, num_threads=1), child()
    assert writer.write(doomed.endpoint) is Outcome.DONE
    doomed.freeze()
    in_flight = [] if cma else [submit_and_see_posted(writer, doomed.endpoint) for _ in range(3)]
    descriptors = process_usage()["descriptors"]
    doomed.kill()

    assert all(writer.ending(write_id) is Outcome.BROKEN for write_id in in_flight)
    assert Outcome.DONE not in {writer.write(doomed.endpoint) for _ in range(60)}
    assert writer.transport.open_handles == 0
    assert process_usage()["descriptors"] < descriptors + 30
    assert writer.write(peer.endpoint) is Outcome.DONE


def test_bad_slots_and_endpoints_are_refused(node, peer):
    writer, target = node(), peer.endpoint
    writer.fill(1)
    for endpoint, sources, destinations in [
        (target, [0], [2**32 + 3]),
        (target, [2**32], [0]),
        (target, [0], [-1]),
        (target, [0], [16]),
        (target, [0, 1], [3, 3]),
        (target, [0, 1], [3]),
        (replace(target, block_len=0), [0], [0]),
        (replace(target, num_blocks=17), [0], [16]),
        (replace(target, num_blocks=2**33), [0], [2**32]),
        (replace(target, base_addr=-1), [0], [0]),
        (replace(target, base_addr=2**64), [0], [0]),
        (replace(target, metadata=b""), [0], [0]),
        (replace(target, metadata=b"not metadata" * 9), [0], [0]),
    ]:
        assert writer.write(endpoint, sources, destinations) is Outcome.REFUSED

    assert peer.is_blank()
    assert writer.write(target) is Outcome.DONE


def test_truncated_metadata_does_not_poison_its_name(node, peer):
    writer, metadata = node(num_threads=1), peer.endpoint.metadata
    for length in [*range(30, len(metadata), 60), len(metadata) - 2]:
        truncated = replace(peer.endpoint, metadata=metadata[:length])
        assert writer.write(truncated) is Outcome.REFUSED
        assert writer.write(peer.endpoint) is Outcome.DONE


def test_an_unknown_back_end_is_named(node):
    with pytest.raises(NixlError, match=r"no back end 'PIGEON', only .*UCX"):
        node(backends=["PIGEON"])


def test_an_idle_node_sleeps(node, child, cma):
    """NIXL's progress thread spins a whole core unless it is given a delay."""
    idler, target = child(allow_cma=cma), node()
    assert {idler.write(target.endpoint) for _ in range(4)} == {Outcome.DONE}
    idler.fence_window()

    assert idler.cores_used_idling(0.5) < 0.02


def test_a_process_stays_quiet_and_light_and_may_exit_without_closing():
    script = """
import mmap, os, sys
from transports import Write
from transports.nixl import NixlTransport

del os.environ["UCX_NET_DEVICES"]
os.environ["UCX_LOG_FILE"] = "stderr"  # UCX reports each connection that is cut short.
transport = NixlTransport(memoryview(mmap.mmap(-1, 1 << 20)), 1 << 19, loopback=True)
endpoint = transport.start(lambda: None)
assert "torch" not in sys.modules and "UCX_NET_DEVICES" not in os.environ

sockets = {os.readlink(entry) for entry in os.scandir("/proc/self/fd")}
rows = [line.split() for line in open("/proc/net/tcp")]
hosts = {row[1].split(":")[0] for row in rows if f"socket:[{row[9]}]" in sockets}
assert hosts == {"0100007F"}, hosts

for write_id in range(1000):
    transport.submit(Write(write_id, endpoint, [0], [1]))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_an_agent_with_no_ports_does_not_write_to_one_that_could_not_answer(node, peer):
    """UCX would crash that target."""
    writer = node(allow_tcp=False)
    assert writer.write(peer.endpoint) is Outcome.REFUSED
    assert writer.write(node(allow_tcp=False).endpoint) is Outcome.DONE
    assert peer.is_blank()
