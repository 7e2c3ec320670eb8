"""The real commands, against real nodes with default settings."""

import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from kvpeer.child import Child
from kvpeer.files.snapshot import Snapshot
from p2p import inquire
from tests.support.caches import BLOCK_BYTES, LAYOUT, intact, load, put
from tests.support.command import KVPEER, make_snapshot, run, serving, write_keys
from tests.support.handoff import BlockSide, prompt
from tests.support.patience import PATIENT, PATIENT_FLAGS
from tests.support.ports import reserved_ports
from tests.support.waiting import wait_until
from tiering import Layout
from tiering.moving import mover
from tiering.store.disk.store import DiskBlocks

pytestmark = pytest.mark.slow  # Each test runs several commands.

A, B, C = (prompt(name) for name in ("a", "bb", "ccc"))


def counts(*arguments):
    status, report = run("copy", *arguments)
    assert isinstance(report, dict), report
    return status, report["listed"], report["copied"], report["skipped"]


def filled(tier, *prompts):
    for keys in prompts:
        put(tier, keys)
    return tier


def test_a_fleet_warms_a_new_member_with_its_best_blocks_and_then_with_the_rest(node):
    first, second, new = filled(node(16), A, B), filled(node(16), B, C), node(24)
    fleet = ",".join(tier.address for tier in (first, second, new))
    assert counts(fleet, new.address, "--most", 11 * BLOCK_BYTES) == (0, 11, 11, 0)
    assert [intact(new, keys) for keys in (A, B, C)] == [0, 3, 8]
    assert counts(fleet, new.address) == (0, 24, 13, 11)
    assert [intact(new, keys) for keys in (A, B, C)] == [8, 8, 8]


def test_a_list_that_its_node_has_dropped_is_read_again(node, monkeypatch):
    monkeypatch.setattr(mover, "PIECE_BLOCKS", 5)
    old = filled(node(16), A, B)
    pages = mover.Mover((own := node(1).client).node.peering, [own.model.space], None).pages(
        old.address
    )
    first = next(pages)
    old.client.node._admin._listings.clear()
    listed = [entry.key for page in [first, *pages] for entry in page.entries]
    assert listed == own.model.space.inward([*B, *A])


def test_a_snapshot_that_is_replaced_while_it_is_read_keeps_its_own_blocks(tmp_path):
    _, blocks = make_snapshot(tmp_path / "dump")
    snapshot = Snapshot(tmp_path / "dump")
    make_snapshot(tmp_path / "newer", seed=1)
    (tmp_path / "newer").replace(tmp_path / "dump")
    assert (list(snapshot.blocks()) == blocks).all()


def test_an_old_node_is_emptied_into_its_fleet_as_far_as_that_has_room(node):
    old, first, second = filled(node(24), A, B, C), node(4), filled(node(16), C)
    fleet = ",".join(tier.address for tier in (old, first, second))
    assert counts(old.address, fleet) == (3, 24, 12, 8)
    reader = node(8, peers=[first.address, second.address])
    assert [load(reader, keys).usable for keys in (A, B, C)] == [4, 8, 8]


def test_a_dump_keeps_bytes_prompts_and_order_through_a_restore_or_a_serve(node, tmp_path):
    branch, out = [*A[:4], b"another tail"], tmp_path / "dump.safetensors"
    old, new = filled(node(32), A, B, branch), node(32)
    assert counts(old.address, out) == (0, 17, 17, 0)
    assert Snapshot(out).keys == [*branch, *B, *A[4:]]
    assert counts(out, new.address) == (0, 17, 17, 0)
    assert new.client.node.ranked() == old.client.node.ranked()
    assert [intact(new, keys) for keys in (A, B, branch)] == [8, 8, 5]
    with serving("--load", out, "--capacity", "1MiB") as server:
        assert load(node(8), B, server.address).usable == 8


def test_both_formats_of_snapshot_restore(node, tmp_path):
    keys, blocks = make_snapshot(tmp_path / "plain", block_bytes=64)
    tier = node(16, Layout(64))
    assert counts(tmp_path / "plain", tier.address) == (0, 8, 8, 0)
    assert [block.tobytes() for block in tier.get(keys)] == [block.tobytes() for block in blocks]
    sample = Path(__file__).parent / "data" / "format-2.safetensors"
    assert counts(sample, tier.address) == (0, 3, 3, 0)
    assert intact(tier, [b"one", b"two", b"three"]) == 3
    assert [entry.parent and entry.parent[8:] for entry in Snapshot(sample).entries()] == [
        None,
        b"one",
        b"two",
    ]

    tensors = load_file(sample)
    tensors["facts"][1, 0] = 99
    save_file(tensors, tmp_path / "bad", {"format_version": "2"})
    assert "cannot be right" in run("copy", tmp_path / "bad", tier.address)[1]


def test_addresses_and_paths_are_read_as_people_type_them(node, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source, target = filled(node(8), A), node(8, disk="~/kv", disk_capacity="1MiB")
    assert counts(source.address, f"{target.address}/") == (0, 8, 8, 0)
    assert counts(source.address, "~/dump") == (0, 8, 8, 0)
    assert run("evict", f"{source.address}/", "--keys=~/dump")[1]["evicted"] == 8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dump", "kv"]


def test_a_copy_that_fails_says_why_and_replaces_no_file(node, tmp_path):
    tier, other = filled(node(8), A), node(8, Layout(BLOCK_BYTES, fields={"model": "b"}))
    status, problem = run("copy", tier.address, other.address)
    assert (status, "model is 'a' here and 'b' there" in problem) == (1, True)
    vague = node(8, Layout(BLOCK_BYTES))  # It would pass the blocks on to any model.
    assert "has another model" in run("copy", tier.address, vague.address)[1]
    (out := tmp_path / "dump").write_text("precious")
    status, problem = run("copy", f"{tier.address},127.0.0.1:1", out)
    assert (status, problem.startswith("unreachable"), out.read_text()) == (1, True, "precious")
    assert Snapshot(tmp_path / "dump.partial").num_blocks == 8
    assert (counts(other.address, out), out.read_text()) == ((3, 0, 0, 0), "precious")
    assert run("copy", tier.address, tier.address) == (2, "FROM and TO are the same nodes")
    status, problem = run("copy", f"{tier.address},127.0.0.1:1", tier.address)
    assert (status, "127.0.0.1:1" in problem) == (1, True)
    assert "less than one block" in run("copy", tier.address, out, "--most", 1)[1]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["copy", "a.safetensors", "b.safetensors"], "both files"),
        (["copy", "127.0.0.1:1", "5710"], "'5710' is not HOST:PORT"),
        (["copy", "127.0.0.1:1", "."], "is not HOST:PORT"),
        (["copy", "127.0.0.1:1", "/tmp"], "TO must be a regular file"),
        (["copy", "127.0.0.1:1", "dumps/"], "names a folder"),
        (["evict", "127.0.0.1:1", "--salt", ""], "give one of --all"),
        (["evict", "127.0.0.1:1", "--salt", "a", "--all"], "give one of --all"),
        (["unpin", "127.0.0.1:1"], "give one of --all"),
        (["pin", "127.0.0.1:1", "--salt", "a"], "give either --keys"),
        (["copy", "missing", "127.0.0.1:1"], "missing: No such file"),
        (["evict", "127.0.0.1:1"], "give one of --all"),
        (["evict", "127.0.0.1:1", "--all", "--older-than", "1h"], "give one of --all"),
        (["evict", "127.0.0.1:1", "--older-than", "60"], "'60' is not an age"),
        (["evict", "127.0.0.1:1", "--older-than", "-1h"], "'-1h' is not an age"),
        (["evict", "127.0.0.1:1", "--older-than", "1month"], "'1month' is not an age"),
    ],
)
def test_bad_input_is_refused_before_any_node_is_asked(arguments, problem):
    status, said = run(*arguments)
    assert (status, problem in said) == (2, True), said


def test_evicting_a_prompt_takes_all_that_extends_it_from_every_member_and_disk(node, tmp_path):
    disk = {"disk": tmp_path / "disk", "disk_capacity": "1MiB"}
    tails, heads = node(16), filled(node(16, **disk), B, A[:6])
    tails.put(A, [bytes(BLOCK_BYTES)] * 2, start=6)
    keys, fleet = write_keys(tmp_path / "keys", A[2:3]), f"{tails.address},{heads.address}"
    status, report = run("evict", fleet, "--keys", keys)
    assert (status, report["nodes"]) == (0, {tails.address: 2, heads.address: 4})
    heads.close()
    heads = node(16, **disk)
    assert [load(heads, keys).usable for keys in (A, B)] == [2, 8]
    assert A[3] not in (tmp_path / "disk" / f"kvpeer-records-{BLOCK_BYTES}").read_bytes()
    assert run("evict", heads.address, "--all")[1]["evicted"] == 10
    assert not (tmp_path / "disk" / f"kvpeer-blocks-{BLOCK_BYTES}").read_bytes().strip(b"\0")


def test_a_load_that_is_reading_the_disk_does_not_undo_an_evict(node, tmp_path, monkeypatch):
    def paused(disk, *arguments):
        is_good = read(disk, *arguments)
        has_read.set()
        return goes_on.wait() and is_good

    read, has_read, goes_on = DiskBlocks.read, threading.Event(), threading.Event()
    disk = {"disk": tmp_path, "disk_capacity": "1MiB"}
    filled(node(8, **disk), A).close()
    monkeypatch.setattr(DiskBlocks, "read", paused)
    tier = node(8, **PATIENT, **disk)
    with tier.load(A) as loading:
        has_read.wait()
        assert run("evict", tier.address, "--all")[1]["evicted"] == 8
        goes_on.set()
        assert loading.wait_until_retired(60)
    assert tier.client.node.ranked() == []


def test_evicting_by_age_spares_the_head_of_a_prompt_that_is_in_use(node, tmp_path):
    keys, _ = make_snapshot(tmp_path / "old", block_bytes=64)
    os.utime(tmp_path / "old", (0, 0))
    tier = node(16, Layout(64))
    counts(tmp_path / "old", tier.address)
    tier.put([*keys[:3], b"new"], [bytes(64)], start=3)
    with tier.get(keys[-1:]) as held:  # A block that is being read keeps its bytes.
        before = held[0].tobytes()
        assert run("evict", tier.address, "--older-than", "1h30m")[1]["evicted"] == 5
        put(tier, prompt("filler", 11))
        assert held[0].tobytes() == before
    assert (tier.match(keys), tier.match([b"new"])) == (3, 1)
    status, problem = run("evict", f"{tier.address},127.0.0.1:1", "--all")
    assert (status, problem.endswith("evicted 15 blocks from 1 node")) == (1, True)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_serve_takes_on_a_layout_evacuates_as_it_stops_and_keeps_its_disk(node, tmp_path, stop):
    disk = ["--disk", tmp_path, "--disk-capacity", "1MiB", "--capacity", "1MiB"]
    with reserved_ports(1) as port:
        member = node(8, peers=[f"127.0.0.1:{port}"])
        with serving("--listen", f"127.0.0.1:{port}", "--peers", member.address, *disk) as server:
            assert counts(filled(node(8), A).address, server.address) == (0, 8, 8, 0)
            assert inquire(server.address).layout == LAYOUT
            server.send_signal(stop)
            assert (server.wait(30), intact(member, A)) == (0, 8)
    with serving(*disk) as server:
        assert load(node(8), A, server.address).usable == 8


def test_a_second_signal_ends_an_evacuation_at_once(tmp_path):
    make_snapshot(tmp_path / "blocks")
    patient = [*PATIENT_FLAGS, "--evacuate-timeout-s", 600]
    with Child(BlockSide) as frozen:
        peers = ["--peers", frozen.call("start", 1024, 8, {})]
        frozen.freeze()
        with serving(
            "--load", tmp_path / "blocks", "--capacity", "1MiB", *peers, *patient
        ) as server:
            server.terminate()
            wait_until(lambda: inquire(server.address).status.evacuating)
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0


@pytest.mark.long
def test_ten_times_the_commands_memory_goes_to_a_file_and_back_through_an_interruption(
    node, tmp_path
):
    def peak_bytes(*arguments):
        # A child's `ru_maxrss` starts at its parent's, so it is read from a small go-between.
        measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True);"
        measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        command = [KVPEER[0], "-c", measure, *KVPEER, "copy", *map(str, arguments)]
        return 1024 * int(subprocess.check_output(command).split()[-1])

    layout, out, keys = Layout(1 << 20), tmp_path / "dump", prompt("long", 2560)
    with filled(node(len(keys), layout), keys) as old:
        peaks = [peak_bytes(old.address, out)]
    new = node(len(keys), layout)
    with subprocess.Popen([*KVPEER, "copy", out, new.address]) as first:
        wait_until(lambda: new.match(keys[:100]) == 100, 120)
        first.terminate()
    assert 0 < new.match(keys) < len(keys)
    peaks.append(peak_bytes(out, new.address))
    out.unlink()
    assert intact(new, keys) == len(keys)
    assert 10 * max(peaks) <= len(keys) << 20
