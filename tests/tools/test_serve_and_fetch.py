import json
import os
import pty
import signal
import socket
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load_file

from kvpeer.client import download
from kvpeer.client.choice import Choice
from kvpeer.client.peers import open_tier
from kvpeer.files.snapshot import Snapshot
from p2p import PeerInfo
from tests.support.command import KVPEER, kvpeer, make_snapshot, serving, write_keys
from tests.support.patience import PATIENT_FLAGS
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until
from tiering import Layout, Model, Reason, Tier

pytestmark = pytest.mark.slow  # Each test runs several commands.

MODEL = Model("builtin", block_bytes=1024, block_tokens=4, fields={"dtype": "float16"})
PROMPT = "Thirty-two bytes make 8 blocks.."
KEYS = MODEL.keys(list(PROMPT.encode()))
BLOCKS = np.random.default_rng(0).integers(256, size=(8, 1024), dtype=np.uint8)
ABSENT = bytes(32)


@pytest.fixture(scope="module")
def holder():
    with Tier(MODEL, "1MiB") as tier:
        tier.put(KEYS, BLOCKS)
        yield tier


@pytest.fixture
def refusing():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def fetch(peer, keys, out, *flags):
    key_file = write_keys(out.with_name("keys"), keys)
    done = kvpeer("fetch", peer, "--keys", key_file, "--out", out, "--json", *flags)
    return done, json.loads(done.stdout)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_snapshots_go_from_serve_to_fetch_and_a_signal_stops_serve(tmp_path, number):
    first, second = make_snapshot(tmp_path / "a", 5), make_snapshot(tmp_path / "b", 3, seed=1)
    keys, blocks = first[0] + second[0], [*first[1], *second[1]]
    with serving(
        "--load", tmp_path / "a", "--load", tmp_path / "b", "--capacity", "8KiB"
    ) as server:
        done, report = fetch(server.address, keys, tmp_path / "out", "--max-load-blocks", 3)
        server.send_signal(number)
        assert server.wait() == 0
    assert (done.returncode, done.stderr) == (0, "")
    expected = {"requested": 8, "fetched": 8, "bytes": 8192, "reason": "complete"}
    assert expected.items() < report.items()
    assert report["seconds"] > 0
    assert np.array_equal(load_file(tmp_path / "out")["blocks"], blocks)


def test_a_partial_hit_saves_the_leading_run_and_the_layout(holder, tmp_path):
    keys = [KEYS[0], KEYS[1], KEYS[0], ABSENT, KEYS[2]]
    done, report = fetch(holder.address, keys, tmp_path / "out")
    assert (done.returncode, report["fetched"], report["reason"]) == (3, 3, "miss")
    snapshot = Snapshot(tmp_path / "out")
    assert (snapshot.keys, snapshot.layouts) == (keys[:3], [MODEL.layout])
    assert np.array_equal(list(snapshot.blocks()), BLOCKS[[0, 1, 0]])


def test_a_list_of_peers_is_stitched_together_though_one_is_down(holder, refusing, tmp_path):
    with Tier(MODEL, "1MiB") as other:
        other.put([ABSENT], BLOCKS[:1])
        peers = f"{refusing}, {holder.address},{other.address}"
        done, _ = fetch(peers, [*KEYS, ABSENT], tmp_path / "out")
    assert done.returncode == 0
    assert np.array_equal(load_file(tmp_path / "out")["blocks"], [*BLOCKS, BLOCKS[0]])


def test_a_miss_or_a_failure_leaves_an_existing_file(holder, refusing, tmp_path):
    out = tmp_path / "out"
    out.write_text("old")
    done, report = fetch(holder.address, [ABSENT], out)
    assert (done.returncode, report["fetched"], report["out"]) == (3, 0, None)

    done, report = fetch(refusing, KEYS, out)
    assert (done.returncode, report["requested"], report["reason"]) == (1, 8, "unreachable")
    assert refusing in done.stderr
    assert out.read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["keys", "out"]


def test_the_timeout_ends_the_wait_for_a_silent_peer(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        peer = f"127.0.0.1:{silent.getsockname()[1]}"
        done, report = fetch(peer, KEYS, tmp_path / "out", "--timeout", 0.2, *PATIENT_FLAGS)
    assert (done.returncode, report["reason"]) == (1, "timeout")
    assert peer in done.stderr


def test_a_peer_that_dies_midway_leaves_its_prefix_beside_an_existing_file(tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.write_text("old")
    append = download.SnapshotWriter.append
    with Tier(MODEL, "1MiB") as dying:
        dying.put(KEYS, BLOCKS)

        def close_and_append(writer, block):
            dying.close()
            append(writer, block)

        monkeypatch.setattr(download.SnapshotWriter, "append", close_and_append)
        monkeypatch.setattr(download, "PIECE_BYTES", 3 * 1024)
        report = download.download([dying.address], KEYS, out, {}, None, Choice())
    assert (report.fetched, report.out) == (3, f"{out}.partial")
    assert report.reason not in (Reason.COMPLETE, Reason.MISS)
    assert np.array_equal(load_file(report.out)["blocks"], BLOCKS[:3])
    assert out.read_text() == "old"


def test_a_member_that_is_down_makes_a_partial_hit_a_failure(holder, tmp_path):
    keys = write_keys(tmp_path / "keys", [*KEYS, bytes(len(KEYS[0]) - 1) + b"x"])
    flags = ["--keys", keys, "--out", tmp_path / "out", "--json"]
    assert kvpeer("fetch", "--peers", holder.address, *flags).returncode == 3
    done = kvpeer("fetch", "--peers", f"{holder.address},127.0.0.1:9", *flags)
    assert (done.returncode, json.loads(done.stdout)["reason"]) == (1, "unreachable")


def test_a_terminal_gets_a_progress_bar_and_dns_finds_the_peer(holder, tmp_path):
    keys = write_keys(tmp_path / "keys", KEYS)
    command = [*KVPEER, "fetch", f"dns://{holder.address}", "--keys", keys, "--out", "out"]
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    shown = b""
    with subprocess.Popen(command, stderr=terminal, cwd=tmp_path, env=environment) as process:
        os.close(terminal)
        with suppress(OSError):  # How a terminal says that its other end has closed.
            while data := os.read(screen, 4096):
                shown += data
    os.close(screen)
    assert process.returncode == 0
    assert b"fetching blocks" in shown
    assert b"8/8" in shown


def test_a_directory_finds_the_peer_under_the_namespace_that_lookup_prints(tmp_path):
    with RedisServer(tmp_path) as redis, Tier(MODEL, "1MiB", peers=redis.url) as tier:
        tier.put(KEYS, BLOCKS)
        wait_until(redis.entries)
        keys = write_keys(tmp_path / "keys", KEYS)
        found = json.loads(kvpeer("lookup", tier.address, "--keys", keys, "--json").stdout)
        done, report = fetch(redis.url, KEYS, tmp_path / "out", "--namespace", found["namespace"])
        assert (done.returncode, report["fetched"]) == (0, 8)

        # A snapshot knows its own namespace.
        again = ("--keys", tmp_path / "out", "--out", tmp_path / "again")
        assert kvpeer("fetch", redis.url, *again).returncode == 0


def test_a_directory_finds_a_node_whose_blocks_name_no_model(tmp_path):
    with RedisServer(tmp_path) as redis, Tier(Layout(1024), "1MiB", peers=redis.url) as tier:
        wait_until(redis.client.dbsize)
        done = kvpeer("status", redis.url)
        assert (done.returncode, tier.address in done.stdout) == (0, True)


def test_the_tier_of_a_fetch_is_never_listed_as_a_holder(tmp_path):
    with RedisServer(tmp_path) as redis:
        info = PeerInfo("127.0.0.1:1", MODEL.layout, is_stock=False)
        with open_tier(info, info.layout, info.address, 8, {"peers": redis.url}) as visitor:
            visitor.put(KEYS, BLOCKS)
            with Tier(MODEL, "1MiB", peers=redis.url) as holder:
                holder.put(KEYS[:1], BLOCKS[:1])
                assert len(wait_until(redis.entries)) == 1


def test_lookup_reports_every_key_and_pins_nothing(tmp_path):
    keys = write_keys(tmp_path / "keys", [KEYS[0], ABSENT, KEYS[1]])
    with Tier(Layout(1024), 8 * 1024) as tier:
        tier.put(KEYS, BLOCKS)
        done = kvpeer("lookup", tier.address, "--keys", keys, "--json")
        assert tier.put(MODEL.keys(range(32)), BLOCKS) == 8  # Every slot could be reused.
    report = json.loads(done.stdout)
    assert (done.returncode, report["held"], report["leading"]) == (3, 2, 1)
    assert report["hits"] == [True, False, True]


def test_a_prompt_for_another_model_is_refused(tmp_path):
    (tmp_path / "prompt").write_text(PROMPT)
    with Tier(Model("[red]other\x1b[0m", 1024, 4), 1024) as tier:
        prompt = ("--model", "builtin", "--prompt-file", tmp_path / "prompt")
        done = kvpeer("lookup", tier.address, *prompt)
    assert done.returncode == 1
    assert r"serves '[red]other\x1b[0m' (" in done.stderr and "not 'builtin'" in done.stderr


@pytest.mark.long
def test_serve_prefills_prompts_for_fetch_to_find(tmp_path):
    (tmp_path / "first").write_text("Another prompt, served too.")
    (tmp_path / "second").write_text(PROMPT)
    prompt = ("--model", "builtin", "--prompt-file", tmp_path / "second")
    with serving(*prompt, "--prompt-file", tmp_path / "first", "--salt", "a") as server:
        fetched = kvpeer("fetch", server.address, *prompt, "--salt", "a", "--out", tmp_path / "out")
        unsalted = kvpeer("lookup", server.address, *prompt)
    assert (fetched.returncode, unsalted.returncode) == (0, 3)
    assert "fetched 2 of 2 blocks" in fetched.stdout
    assert "holds 0 of 2 blocks" in unsalted.stdout
    assert Snapshot(tmp_path / "out").layouts[0].model_name == "builtin"
