"""On a host with the system's RDMA libraries, a process that used NIXL exits as it meant to."""

import ctypes.util
import signal
import subprocess
import sys

import pytest

from kvpeer.cli import app
from tests.support.command import kvpeer, make_snapshot, serving, write_keys

pytestmark = pytest.mark.slow

PROGRAM = """
import resource, sys
from tiering import Layout, Tier
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
Tier(Layout(4096), "1MiB").close()
sys.exit(int(sys.argv[1]))
"""
WITHOUT_THE_CURE = """
from transports.nixl import bindings
bindings._load_system_verbs = lambda: None
"""
NOBODY = "127.0.0.1:1"
# `serve` is below, and `demo` is in test_demo.py.
COMMANDS = [
    ("fetch PEER --keys blocks --out out", 0),
    ("fetch PEER --keys unknown --out out", 3),
    ("lookup PEER --keys blocks", 0),
    ("lookup PEER --keys unknown", 3),
    ("copy blocks PEER", 0),
    (f"copy PEER,{NOBODY} out", 1),
    ("evict PEER --keys unknown", 0),
    (f"evict PEER,{NOBODY} --keys unknown", 1),
    ("pin PEER --keys unknown", 1),
    ("unpin PEER --all", 0),
    ("status PEER", 0),
    (f"status {NOBODY}", 1),
    ("doctor PEER", 0),
    (f"doctor {NOBODY}", 1),
    ("bench --peer PEER --repeats 1 --largest 2MiB", 0),
    (f"bench --peer {NOBODY}", 1),
    ("replay trace --nodes 2 --blocks-per-node 8", 0),
    ("replay unknown --nodes 2 --blocks-per-node 8", 2),
    ("chaos --scenario connection-refused", 0),
    ("chaos --scenario unknown", 2),
    ("simulate --seeds 1", 0),
    ("simulate --seeds 0", 2),
]


@pytest.fixture(scope="module", autouse=True)
def _providers():
    if not ctypes.util.find_library("efa"):
        pytest.skip("ibverbs-providers is not installed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    make_snapshot(folder / "blocks")
    write_keys(folder / "unknown", [bytes(32)])
    (folder / "trace").write_text('{"hash_ids": [1, 2]}\n' * 2)
    return folder


@pytest.fixture(scope="module")
def peer(folder):
    with serving("--load", folder / "blocks", "--capacity", "1MiB") as server:
        yield server.address


def status_of(program, status):
    return subprocess.run([sys.executable, "-c", program, str(status)]).returncode


@pytest.mark.parametrize("status", [0, 7])
def test_a_program_exits_with_its_own_status(status):
    assert status_of(PROGRAM, status) == status


def test_it_crashes_if_the_systems_libraries_are_not_loaded_first():
    """If a later NIXL no longer does, the cure can go."""
    assert status_of(WITHOUT_THE_CURE + PROGRAM, 0) == -signal.SIGSEGV


@pytest.mark.parametrize(("line", "status"), COMMANDS)
def test_a_command_exits_with_its_own_status(folder, peer, line, status):
    done = kvpeer(*line.replace("PEER", peer).split(), cwd=folder)
    assert done.returncode == status, done.stdout + done.stderr


def test_serve_exits_with_its_own_status(peer):
    with serving("--capacity", "1MiB") as server:
        server.terminate()
        assert server.wait() == 0
    assert kvpeer("serve", "--capacity", "1MiB", "--listen", peer).returncode == 1


def test_no_command_is_left_out():
    tested = {line.split()[0] for line, _ in COMMANDS} | {"serve", "demo"}
    assert tested == {command.callback.__name__ for command in app.registered_commands}
