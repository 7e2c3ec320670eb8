"""The receiver's fence, checked from outside by looking at the pool."""

import ctypes
import mmap
import socket
import tempfile
import threading
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support.waiting import wait_until
from tests.transports.nixl.nodes import BLOCK_LEN, process_usage
from transports import Outcome, pages
from transports.nixl import window
from transports.nixl.agent import NixlError

MAP_NORESERVE = 0x4000


def mapped_kib(address):
    """How much memory is mapped in at the mapping that holds this address."""
    with Path("/proc/self/smaps").open() as smaps:
        for line in smaps:
            first_word = line.split()[0]
            if not first_word.endswith(":"):
                start, end = (int(bound, 16) for bound in first_word.split("-"))
            elif first_word == "Rss:" and start <= address < end:
                return int(line.split()[1])
    raise LookupError(f"nothing is mapped at {address:#x}")


def bytes_land_late(receiver, writer, act, freeze=True):
    """Catch the writer in the middle of a write, act, reuse the pool, and let the writer finish."""
    writer.fill(1)
    receiver.fill(0)
    writer.start_flood(receiver.endpoint)
    wait_until(lambda: receiver.blocks[-1, -1])
    if freeze:
        writer.freeze()
    act()
    # One byte a page is cleared so quickly that the clearing does not hide a copy still running.
    marks = receiver.blocks[:, :: mmap.PAGESIZE]
    marks[:] = 0
    writer.thaw()
    writer.finish_flood()
    return marks.any()


@pytest.fixture
def cma_only_pair(node, child, monkeypatch):
    """A receiver, and a writer with large segments and no TCP to tell it of the agent's end."""
    monkeypatch.setenv("UCX_MM_ERROR_HANDLING", "y")
    shape = {"num_blocks": 2, "block_len": 8 << 20}
    return node(**shape), child(env={"UCX_TLS": "sm", "UCX_CMA_SEG_SIZE": "8M"}, **shape)


def test_a_frozen_writer_changes_nothing_after_a_fence(node, peer, cma):
    receiver = node(allow_cma=cma)

    for _ in range(5):
        assert not bytes_land_late(receiver, peer, receiver.fence_window)

    assert peer.write(receiver.endpoint) is Outcome.DONE
    assert receiver.blocks.all()


def test_without_the_fence_its_bytes_do_land_late(node, peer, cma):
    assert bytes_land_late(node(allow_cma=cma), peer, lambda: None)


def test_closing_fences_too(node, peer, cma):
    receiver = node(allow_cma=cma)

    assert not bytes_land_late(receiver, peer, receiver.transport.close)
    with pytest.raises(RuntimeError, match="closed"):
        receiver.fence_window()


def test_on_cma_it_is_the_cover_that_stops_a_frozen_writer(cma_only_pair, monkeypatch):
    receiver, writer = cma_only_pair
    for _ in range(3):
        assert not bytes_land_late(receiver, writer, receiver.fence_window)

    with monkeypatch.context() as patch:
        patch.setattr(window.Window, "cover", lambda _: None)
        assert bytes_land_late(receiver, writer, receiver.fence_window)


def test_a_fence_outlasts_copies_that_are_already_in_the_kernel(cma_only_pair):
    receiver, writer = cma_only_pair

    for _ in range(15):
        assert not bytes_land_late(receiver, writer, receiver.fence_window, freeze=False)


def test_a_stale_writer_that_dials_a_reused_port_misses_the_pool(node, child):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    receiver = child(env={"UCX_TCP_PORT_RANGE": f"{port}-{port + 20}"}, allow_cma=False)
    writer = node(allow_cma=False)
    writer.fill(1)

    for _ in range(4):
        receiver.fence_window()
        writer.write(receiver.endpoint)
        assert receiver.is_blank()


def test_a_private_pool_refuses_cma_and_is_still_fenced(node, peer):
    receiver = node(buffer=bytearray(16 * BLOCK_LEN))

    assert "not a shared mapping" in receiver.cma_refusal()
    for _ in range(3):
        assert not bytes_land_late(receiver, peer, receiver.fence_window)


def test_a_private_pool_will_not_start_if_cma_is_forced_on(node, monkeypatch):
    monkeypatch.setenv("UCX_SHM_DEVICES", "all")

    with pytest.raises(NixlError, match="UCX_SHM_DEVICES"):
        node(buffer=bytearray(BLOCK_LEN))


def test_a_pool_may_start_inside_a_page_of_a_file(node, peer):
    offset, size = mmap.PAGESIZE + 100, 16 * BLOCK_LEN
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(size + 2 * offset)
        whole = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    receiver = node(buffer=whole[offset : offset + size])
    assert receiver.cma_refusal() is None

    assert not bytes_land_late(receiver, peer, receiver.fence_window)
    peer.randomize()
    assert peer.write(receiver.endpoint) is Outcome.DONE
    assert np.array_equal(receiver.blocks, peer.read(slice(None)))
    assert not whole[:offset].any() and not whole[-offset:].any()


@pytest.mark.parametrize("bound", ["MAX_WINDOWS", "MAX_RESERVED_BYTES"])
def test_past_its_bound_a_node_refuses_cma_and_is_still_fenced(node, peer, monkeypatch, bound):
    receiver = node()
    monkeypatch.setattr(window, bound, 1)

    for _ in range(2):
        assert not bytes_land_late(receiver, peer, receiver.fence_window)
        assert "address space" in receiver.cma_refusal()


def test_a_window_maps_only_the_pages_that_a_large_pool_already_has(node):
    num_blocks, block_len = 1 << 20, 4096
    pool = mmap.mmap(-1, num_blocks * block_len, flags=mmap.MAP_SHARED | MAP_NORESERVE)
    pool[-BLOCK_LEN:] = b"\1" * BLOCK_LEN
    receiver = node(block_len=block_len, buffer=pool)

    wait_until(lambda: mapped_kib(receiver.endpoint.base_addr))
    wait_until(lambda: all(thread.name != "kvpeer-prefault" for thread in threading.enumerate()))
    assert BLOCK_LEN >> 10 <= mapped_kib(receiver.endpoint.base_addr) <= 2048  # One huge page.
    assert receiver.write(receiver.endpoint, [num_blocks - 1], [0]) is Outcome.DONE
    assert receiver.blocks[0].all()


@pytest.mark.parametrize("spare", [True, False], ids=["with room", "with none"])
def test_a_pool_is_touched_in_the_background_if_it_fits(node, monkeypatch, spare):
    monkeypatch.setattr(window, "_POPULATE_AFTER_S", 0)
    if not spare:
        monkeypatch.setattr(window, "spare_bytes", lambda: 1 << 20)
    pool = mmap.mmap(-1, 16 << 20, flags=mmap.MAP_SHARED)
    pool[:4] = b"kept"
    receiver = node(block_len=4096, buffer=pool, touch_pool=True)
    wait_until(lambda: all(thread.name != "kvpeer-prefault" for thread in threading.enumerate()))
    assert (mapped_kib(receiver.endpoint.base_addr) == 16 << 10) == spare
    assert pool[:4] == b"kept"


def test_pages_that_collect_in_an_old_window_are_given_back(node, monkeypatch):
    monkeypatch.setattr(window, "SWEEP_INTERVAL_S", 0.01)
    receiver = node()
    old = receiver.endpoint
    receiver.fence_window()
    scratch = np.asarray((ctypes.c_uint8 * BLOCK_LEN).from_address(old.base_addr))

    scratch[:] = 1  # As a stale writer would.

    assert receiver.is_blank()
    wait_until(lambda: not scratch.any())


@pytest.mark.long
@pytest.mark.usefixtures("no_settling")
def test_a_hundred_fences_leave_the_process_bounded(node, peer):
    receiver = node()

    def write_and_fence():
        assert peer.write(receiver.endpoint) is Outcome.DONE
        peer.detach(receiver.endpoint)
        receiver.fence_window()

    for _ in range(5):
        write_and_fence()
    before = process_usage()
    for _ in range(100):
        write_and_fence()

    growth = {name: used - before[name] for name, used in process_usage().items()}
    assert growth["threads"] <= 1  # A new window's pages may still be being mapped.
    assert growth["descriptors"] <= 0
    assert growth["mappings"] <= 120  # One for each old window, and a few for the allocator.
    assert growth["private_mib"] < 32


def test_a_window_spans_a_pool_made_of_several_mappings():
    pool = mmap.mmap(-1, 3 * mmap.PAGESIZE, flags=mmap.MAP_SHARED)
    start = pages.address_of(memoryview(pool))
    with tempfile.TemporaryFile() as file:
        file.truncate(mmap.PAGESIZE)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | pages.MAP_FIXED
        middle = start + mmap.PAGESIZE
        assert pages.libc.mmap(middle, mmap.PAGESIZE, access, flags, file.fileno(), 0) == middle
    opened = window.Window(start, len(pool))
    ctypes.memset(opened.base_addr, 1, len(pool))
    opened.cover()
    ctypes.memset(opened.base_addr, 2, len(pool))
    assert pool[:] == b"\1" * len(pool)


def test_a_window_whose_cover_failed_is_covered_by_the_next_fence(node, monkeypatch):
    receiver = node()
    receiver.fill(0)
    with monkeypatch.context() as patch:
        patch.setattr(window.Window, "cover", Mock(side_effect=OSError("no memory")))
        with pytest.raises(OSError, match="no memory"):
            receiver.transport.fence_window()
    receiver.transport.fence_window()
    ctypes.memset(receiver.endpoint.base_addr, 1, BLOCK_LEN)
    assert not receiver.blocks.any()


def test_a_fence_hands_its_mapped_pages_on_and_does_not_unmap_them(node, monkeypatch):
    monkeypatch.setattr(window.Window, "_prefault", lambda _: None)
    receiver = node()
    old = receiver.endpoint.base_addr
    ctypes.memset(old, 1, 16 * BLOCK_LEN)

    assert mapped_kib(receiver.fence_window().base_addr) == 16 * BLOCK_LEN >> 10
    assert ctypes.string_at(receiver.endpoint.base_addr, 1) == b"\1"
    assert ctypes.string_at(old, 1) == b"\0"


def test_where_pages_cannot_be_handed_on_they_go_in_steps(node, peer, monkeypatch):
    monkeypatch.setattr(window, "_MREMAP_DONTUNMAP", 1 << 20)  # As unknown as on an old kernel.
    monkeypatch.setattr(window, "_STEP_BYTES", BLOCK_LEN)
    monkeypatch.setattr(window, "blank", blank := Mock(wraps=window.blank))
    receiver = node()

    assert not bytes_land_late(receiver, peer, receiver.fence_window)

    assert [call.args[1] for call in blank.call_args_list] == [BLOCK_LEN] * 16
    assert peer.write(receiver.endpoint) is Outcome.DONE
    assert receiver.blocks.all()


@pytest.mark.usefixtures("no_settling")
@pytest.mark.parametrize("all_of_them", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_pool_of_500_gib_has_a_hundred_windows_and_reuses_them(node, monkeypatch, all_of_them):
    pool = mmap.mmap(-1, 500 << 30, flags=mmap.MAP_SHARED | MAP_NORESERVE)
    receiver = node(block_len=1 << 20, buffer=pool, num_threads=1)
    transport, fenced = receiver.transport, []
    assert transport.windows_left > 100
    if not all_of_them:
        monkeypatch.setattr(window, "MAX_WINDOWS", len(window._windows) + 2)

    for left in reversed(range(transport.windows_left)):
        fenced.append(receiver.endpoint)
        receiver.fence_window()
        assert (transport.windows_left, receiver.cma_refusal()) == (left, None)
    fenced.append(receiver.endpoint)
    receiver.fence_window()
    assert "address space" in receiver.cma_refusal()
    for endpoint in fenced * 2:
        transport.reuse_window(endpoint)

    assert transport.windows_left == len(fenced)
    transport.reuse_window(receiver.fence_window())  # The open one is not given back.
    assert (transport.windows_left, receiver.cma_refusal()) == (len(fenced) - 1, None)
    receiver.blocks[0] = 1
    assert receiver.write(receiver.endpoint, [0], [len(receiver.blocks) - 1]) is Outcome.DONE
    assert receiver.blocks[-1].all()


@pytest.mark.slow
def test_a_window_that_is_kept_after_its_fence_takes_little_memory():
    pool = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    tracemalloc.start()
    kept = []
    for _ in range(100):
        kept.append(window.Window(pool.ctypes.data, len(pool)))
        kept[-1].cover()
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    for covered in kept:
        covered.release()
    assert taken / len(kept) < 1024


def test_a_window_that_nobody_was_told_of_is_given_back(node, monkeypatch):
    transport = node().transport
    left = transport.windows_left
    monkeypatch.setattr("transports.nixl.receiver.Agent", Mock(side_effect=NixlError("no agent")))

    with pytest.raises(NixlError, match="no agent"):
        transport.fence_window()

    assert transport.windows_left == left
