"""A disk under the pool, in real files."""

import errno
import os
import random
import shutil
import subprocess
import threading
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pytest

from kvpeer.child import Child
from p2p import Settings
from p2p.interface import KEPT, Evict, tenant_for
from tests.support.caches import BLOCK_BYTES, LAYOUT, intact, listed, load, put
from tests.support.handoff import prompt
from tests.support.waiting import wait_until
from tiering import Layout, Reason, Tier
from tiering.metrics import METRICS
from tiering.node import models
from tiering.node.node import Node
from tiering.store import ranking
from tiering.store.disk import disk, files
from tiering.store.disk.files import RECORD_BYTES
from tiering.store.disk.folder import HEADERS

SAMPLE = Path(__file__).parent / "data" / "disk-format-1"
BLOCKS, RECORDS = (f"{name}-{BLOCK_BYTES}" for name in (files.BLOCKS, files.RECORDS))
A, B, C = (prompt(name) for name in "abc")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "disk"


def on(folder, blocks=64):
    return {"disk": folder, "disk_capacity": blocks * BLOCK_BYTES}


def store(tier, *prompts):
    for keys in prompts:
        assert put(tier, keys) == len(keys)
        wait_until(lambda: not tier.status().disk.unwritten)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def healthy(tier):
    [metric] = [metric for metric in METRICS if metric.name == "kvpeer_disk_healthy"]
    return metric.read(tier.status())[()]


def test_what_the_pool_evicts_loads_from_the_disk_and_counts_as_such(open_tier, folder):
    tier = open_tier(LAYOUT, 8 * BLOCK_BYTES, **on(folder))
    store(tier, A, B)
    assert tier.match(A) == 0
    assert tier.lookup([*A, b"new"]).result().hits == [True] * 8 + [False]
    result = load(tier, A)
    assert (result.reason, result.fetched, result.from_disk) == (Reason.COMPLETE, 8, 8)
    status = tier.status()
    assert status.gain.tokens_found == {"pool": 0, "disk": 128, "peer": 0}
    assert (status.disk.stored, status.peers) == (16, [])


def test_a_peer_gets_a_prompt_from_the_disk_that_is_longer_than_the_pool(node, folder):
    keys = prompt("long", 600)
    first = node(600, **on(folder, 600))
    put(first, keys)
    first.close()
    holder, client = node(50, **on(folder, 600)), node(600)
    assert all(client.lookup(keys, holder.address).result().hits)
    assert load(client, keys, holder.address).reason is Reason.COMPLETE
    assert holder.status().loads == {}
    wait_until(lambda: not any(holder.status().tables.values()) and not holder.status().pool.pinned)


def test_one_load_takes_its_head_from_the_disk_and_its_tail_from_a_peer(node, folder):
    peer = node(8)
    tier = node(8, peers=[peer.address], **on(folder))
    store(tier, A[:3], B)
    put(peer, A[3:])
    result = load(tier, A)
    assert (result.usable, result.from_disk) == (8, 3)


def test_the_disk_evicts_tails_first_and_keeps_what_the_pool_is_using(node, folder):
    tier = node(32, **on(folder, 20))
    store(tier, A, B)
    assert intact(tier, A) == 8
    store(tier, C)
    tier.close()
    tier = node(32, **on(folder, 20))
    assert [load(tier, keys).usable for keys in (A, B, C)] == [8, 4, 8]


def test_a_key_stored_again_replaces_its_block_on_the_disk(node, folder):
    tier = node(1, **on(folder))
    for key, fill in [(b"key", b"1"), (b"other", b"0"), (b"key", b"2"), (b"other", b"0")]:
        tier.put([key], [fill * BLOCK_BYTES])
        wait_until(lambda: not tier.status().disk.unwritten)
    with tier.load([b"key"]) as loading:
        assert loading.result().from_disk == 1
        assert tier.get([b"key"])[0].tobytes() == b"2" * BLOCK_BYTES


def test_clearing_a_tier_clears_its_disk_for_good(node, folder):
    tier = node(8, **on(folder))
    store(tier, A)
    tier.clear()
    assert (folder / BLOCKS).stat().st_size == (folder / RECORDS).stat().st_size == 0
    store(tier, B)
    tier.close()
    tier = node(8, **on(folder))
    assert (load(tier, A).usable, load(tier, B).usable) == (0, 8)


def test_a_clear_that_cannot_erase_the_disk_says_so_and_erases_it_later(node, folder, monkeypatch):
    tier = node(8, **on(folder))
    store(tier, A)
    with monkeypatch.context() as patch:
        patch.setattr(os, "ftruncate", Mock(side_effect=OSError(errno.EIO, "broken")))
        with pytest.raises(OSError, match=r"cannot erase the disk at .*: broken"):
            tier.clear()
    tier.close()
    assert load(node(8, **on(folder)), A).usable == 0


def test_the_first_format_still_opens(node, folder):
    shutil.copytree(SAMPLE, folder)
    for _ in ("migrated", "as it was left"):
        with node(3, Layout(64, "sample"), **on(folder)) as tier:
            assert listed(tier) == [(b"one", None), (b"two", b"one"), (b"three", b"two")]
            assert load(tier, [b"one", b"two", b"three"]).from_disk == 3


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda folder: flip(folder / BLOCKS, 2 * BLOCK_BYTES + 9), [2]),
        (lambda folder: flip(folder / RECORDS, 2 * RECORD_BYTES + 9), [2]),
        (lambda folder: flip(folder / RECORDS, 2 * RECORD_BYTES + 25), [2]),
        (lambda folder: os.truncate(folder / BLOCKS, 6 * BLOCK_BYTES + 1), [6, 7]),
        (lambda folder: os.truncate(folder / RECORDS, 7 * RECORD_BYTES + 20), [7]),
        (lambda folder: flip(folder / HEADERS[0], 20), []),
        (lambda folder: (folder / BLOCKS).unlink(), list(range(8))),
    ],
    ids=["block", "sum", "length", "torn blocks", "torn records", "header", "no blocks"],
)
def test_damage_costs_only_the_blocks_that_it_touches(node, folder, damage, lost):
    with node(8, **on(folder)) as tier:
        put(tier, A)
    damage(folder)
    if len(lost) == 1:  # Some are read from the device, and some from the kernel's cache.
        with (folder / BLOCKS).open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    tier = node(8, **on(folder))
    assert [at for at, key in enumerate(A) if not load(tier, [key]).usable] == lost
    assert (healthy(tier), tier.status().disk.stored) == (1, 8 - len(lost))


def test_a_folder_is_refused_if_it_is_in_use_and_untouched_by_a_start_that_fails(node, folder):
    tier = node(8, **on(folder))
    store(tier, A)
    with pytest.raises(ValueError, match="another node is using"):
        node(8, **on(folder))
    tier.close()
    before = contents(folder)
    with pytest.raises((OSError, ValueError), match="in use"):
        node(8, Layout(BLOCK_BYTES), listen=node(1).address, **on(folder, 1))
    assert contents(folder) == before
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}

    for name in HEADERS:
        flip(folder / name, 20)
    with pytest.raises(ValueError, match="no readable header"):
        node(8, **on(folder))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"disk": "somewhere"}, "both disk and disk_capacity"),
        ({"disk": "somewhere", "disk_capacity": "lots"}, "'disk_capacity': 'lots' is not a size"),
        ({"disk": "somewhere", "disk_capacity": 1}, "cannot hold a block"),
        ({"disk": __file__, "disk_capacity": "1MiB"}, "it is a file"),
    ],
)
def test_bad_settings_are_refused_by_their_cause(node, settings, problem):
    with pytest.raises(ValueError, match=problem):
        node(8, **settings)


def test_a_forked_child_does_not_keep_the_folder_locked(node, folder):
    tier = node(8, **on(folder))
    readable, writable = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writable, b"!")
        threading.Event().wait()
    try:
        os.read(readable, 1)
        tier.close()
        node(8, **on(folder))
    finally:
        os.kill(pid, 9)
        os.waitpid(pid, 0)


@pytest.fixture
def small_file_system(folder, namespaces):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder], check=True)
    yield
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_volume_serves_what_it_holds_and_reuses_its_room(
    small_file_system, node, folder, caplog, monkeypatch
):
    tier, prompts = node(4, **on(folder)), [prompt(number, 4) for number in range(12)]
    store(tier, *prompts)
    assert (healthy(tier), tier.status().disk.is_full) == (1, True)
    assert [load(tier, keys).from_disk for keys in prompts[-2:]] == [4, 4]
    assert caplog.messages == [
        f"the volume of the disk at {folder} is full: No space left on device"
    ]

    subprocess.run(["mount", "-o", "remount,size=1m", folder], check=True)
    monkeypatch.setattr(tier.client.node.disk, "_full_until", 0)
    store(tier, *prompts)
    assert (tier.status().disk.stored, tier.status().disk.is_full) == (48, False)


def test_a_volume_that_takes_no_write_at_all_is_still_read(node, folder, monkeypatch):
    tier = node(8, **on(folder))
    store(tier, A)
    monkeypatch.setattr(os, "pwritev", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    store(tier, B)
    assert (healthy(tier), tier.status().disk.is_full, load(tier, A).from_disk) == (0, True, 8)


@pytest.mark.parametrize("lost", ["", BLOCKS, RECORDS], ids=["folder", "blocks", "records"])
def test_files_that_are_deleted_under_a_node_are_made_again(node, folder, lost, monkeypatch):
    monkeypatch.setattr(models, "UPKEEP_S", 0.01)
    with node(8, **on(folder)) as tier:
        store(tier, A, B)
        (folder / lost).rename(folder.with_name("elsewhere"))
        wait_until(lambda: tier.status().disk.times_lost and tier.status().disk.stored == 8)
        store(tier, C)
    tier = node(8, **on(folder))
    assert [load(tier, keys).from_disk for keys in (A, B, C)] == [0, 8, 8]


def test_half_the_capacity_keeps_the_better_half_once_the_node_has_started(node, folder):
    with node(8, **on(folder, 32)) as tier:
        store(tier, A)
        assert [intact(tier, A) for _ in range(50)] == [8] * 50
        store(tier, B, C, last := prompt("last"))
    before = contents(folder)
    with pytest.raises(OSError, match="in use"):
        node(8, listen=node(8).address, **on(folder, 16))
    assert contents(folder) == before

    tier = node(8, **on(folder, 16))
    assert [load(tier, keys).from_disk for keys in (A, B, C, last)] == [8, 0, 0, 8]
    store(tier, B, C)
    assert (tier.status().disk.stored, load(tier, A).from_disk) == (16, 8)
    assert (folder / BLOCKS).stat().st_blocks * 512 <= 17 * BLOCK_BYTES


def test_stores_go_on_while_the_disk_is_cleared(node, folder):
    tier, is_clearing, goes_on = node(16, **on(folder)), threading.Event(), threading.Event()
    store(tier, A)
    table = tier.client.model.storage.disk.table
    table.on_evicted = lambda keys: is_clearing.set() or goes_on.wait()
    (clearing := threading.Thread(target=tier.clear)).start()
    is_clearing.wait()
    assert put(tier, B) == 8
    goes_on.set()
    clearing.join()


def test_a_prompt_that_is_longer_than_the_pool_loads_as_far_as_it_fits(node, folder):
    keys, holder = prompt("long", 110), node(110)
    with node(110, **on(folder, 128)) as tier:
        put(tier, keys), put(holder, keys)
    assert load(node(100, **on(folder, 128)), keys).from_disk == 100
    assert load(node(100), keys, holder.address).usable == 100


def test_bytes_that_a_crash_left_with_no_record_are_erased(node, folder):
    with node(8, **on(folder)) as tier:
        put(tier, A)
    os.truncate(folder / RECORDS, 5 * RECORD_BYTES)
    assert node(8, **on(folder)).status().disk.stored == 5
    assert not any((folder / BLOCKS).read_bytes()[5 * BLOCK_BYTES :])


def test_the_second_format_opens_with_its_pins_ages_and_tenants(node, folder):
    shutil.copytree(SAMPLE.with_name("disk-format-2"), folder)
    tier, acme = node(8, Layout(64, "sample"), **on(folder)), tenant_for("acme")
    entries = [e for e in tier.client.node.ranked() if e.key.startswith(tier.layout.id)]
    assert [(e.uses, e.tenant) for e in entries] == [(KEPT, acme), (KEPT, acme), (1, acme)]
    assert all(0 < entry.computed_at <= entry.used_at for entry in entries)


def test_a_read_that_fails_falls_back_on_a_peer(node, folder, monkeypatch, caplog):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    peer = node(8)
    tier = node(8, peers=[peer.address], **on(folder))
    store(tier, A, B)
    put(peer, A)
    monkeypatch.setattr(os, "preadv", fail)
    result = load(tier, A)
    assert (result.usable, result.from_disk, healthy(tier)) == (8, 0, 0)
    assert caplog.messages == [f"going on without the disk at {folder}: Input/output error"]


def test_a_read_that_hangs_ends_the_load_and_keeps_its_slots(node, folder, monkeypatch):
    moves, preadv = threading.Event(), os.preadv
    tier = node(8, stall_timeout_s=0.05, **on(folder))
    store(tier, A, B)
    monkeypatch.setattr(os, "preadv", lambda *arguments: moves.wait() and preadv(*arguments))
    assert (load(tier, A[:4]).reason, healthy(tier)) == (Reason.STALLED, 0)
    assert put(tier, C) == 4
    moves.set()
    wait_until(lambda: put(tier, C) == 8)
    assert intact(tier, C) == 8


def test_a_write_that_hangs_holds_up_no_store(node, folder, monkeypatch, caplog):
    moves, pwritev = threading.Event(), os.pwritev
    tier = node(8, **on(folder))
    monkeypatch.setattr(disk, "SLOW_WRITE_S", 0.05)
    monkeypatch.setattr(os, "pwritev", lambda *arguments: moves.wait() and pwritev(*arguments))
    put(tier, A)
    wait_until(lambda: not healthy(tier))
    assert (put(tier, B), intact(tier, B), len(caplog.messages)) == (8, 8, 1)
    moves.set()
    tier.close()
    assert load(node(8, **on(folder)), A).usable == 0  # Its slots were refilled before the write.


class Victim:
    """Stores prompts as fast as it can, and notes in a file those that the disk has written."""

    def __init__(self, folder, blocks):
        self._tier = Tier(LAYOUT, 64 * BLOCK_BYTES, **on(folder, blocks))

    def check(self, written, others):
        """`load` compares every byte."""
        for number in others:
            load(self._tier, prompt(number))
        return [number for number in written if load(self._tier, prompt(number)).usable < 8]

    def store(self, first, log):
        with Path(log).open("a", buffering=1) as file:
            for number in count(first, 4):
                for each in range(number, number + 4):
                    put(self._tier, prompt(each))
                assert self._tier.client.node.flush(60, is_durable=False)
                print(*range(number, number + 4), file=file)


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1 << 16, 128], ids=["roomy", "turning over"])
def test_a_node_killed_at_random_keeps_all_that_was_written_and_no_wrong_block(folder, blocks):
    log, chance, written = folder.with_name("log"), random.Random(blocks), []
    log.touch()
    for _ in range(6):
        with Child(Victim, folder, blocks) as victim:
            first = max(written, default=-1) + 1
            # A small disk has room for the last four, beside the four that were being written.
            kept = written if blocks > 128 else written[-4:]
            assert victim.call("check", kept, range(max(first - 16, 0), first + 8)) == []
            victim.begin("store", first, log)
            goal = log.stat().st_size + chance.randrange(1, 300)
            wait_until(lambda: log.stat().st_size >= goal)  # noqa: B023
        written = list(map(int, log.read_text().split()))


def test_after_a_rest_it_needs_no_new_block_and_writes_what_it_missed(node, folder, monkeypatch):
    tier = node(16, **on(folder))
    store(tier, A, B, C)
    tier.client.node.disk.fail("its reads have stalled")
    put(tier, missed := prompt("missed"))
    monkeypatch.setattr(tier.client.node.disk, "_rest_until", 0)
    put(tier, A)
    wait_until(lambda: healthy(tier))
    tier.close()
    again = node(8, **on(folder))
    assert [load(again, keys).from_disk for keys in (A, B, C, missed)] == [8] * 4


def test_an_evict_does_not_wait_for_a_backlog_that_never_ends(node, folder, monkeypatch):
    tier, numbers, is_done = node(64, **on(folder)), count(), threading.Event()
    store(tier, A)
    own = tier.client.model.storage.disk.files
    write_blocks = own.write_blocks

    def write_while_more_is_stored(*arguments):
        if not is_done.is_set():
            put(tier, prompt(f"more {next(numbers)}", 1))
        write_blocks(*arguments)

    monkeypatch.setattr(own, "write_blocks", write_while_more_is_stored)
    put(tier, B)
    reply = tier.client.node.evict(Evict("", keys=[LAYOUT.id + key for key in A]))
    is_done.set()
    assert reply.reason == ""


def test_engines_hear_of_no_eviction_while_the_disk_has_the_block(node, folder):
    tier, heard = node(8, **on(folder)), []
    tier.client.node.models.on_evicted = heard.append
    store(tier, A, B)
    assert (tier.match(A), heard) == (0, [])


def test_a_node_that_is_stopped_before_it_has_started_leaves_its_disk_alone(node, folder):
    first = node(8, **on(folder))
    store(first, A)
    first.close()
    before = contents(folder)
    with Node(8 * BLOCK_BYTES, Settings.parse(on(folder))) as stopped:
        stopped.models.hold(Layout(BLOCK_BYTES, "another"), is_engine=False)
    assert contents(folder) == before
    assert load(node(8, **on(folder)), A).from_disk == len(A)


def test_an_evict_does_not_succeed_on_a_disk_that_it_could_not_look_at(node, folder, monkeypatch):
    first = node(8, **on(folder))
    store(first, A)
    first.close()
    monkeypatch.setattr(files.BlockFiles, "open", Mock(side_effect=OSError("not yet")))
    tier = node(8, **on(folder))
    owner, chosen_by = tier.client.node, ranking.chosen_by

    def choose_and_recover(*arguments):
        chosen = chosen_by(*arguments)
        monkeypatch.undo()
        return chosen

    monkeypatch.setattr("tiering.node.node.chosen_by", choose_and_recover)
    assert owner.evict(Evict("", everything=True)).reason == Reason.TRANSFER_FAILED
    reply = owner.evict(Evict("", everything=True))
    assert (reply.total, reply.detail) == (len(A), "")
