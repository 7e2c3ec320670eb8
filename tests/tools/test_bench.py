"""The benchmark runs and reports. How fast anything is, is not for a test to say."""

import json

import pytest

from tests.support.command import kvpeer, make_snapshot, serving

QUICK = ("--repeats", 1, "--largest", "2MiB")


@pytest.mark.long
def test_a_sweep_compares_every_contestant_on_both_paths(tmp_path):
    plot = tmp_path / "speeds.svg"
    done = kvpeer("bench", "--only", "sweep", "--only", "sharing", *QUICK, "--json", "--plot", plot)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    for case in ("CMA, 64 x 32 KiB", "TCP, 1 x 2 MiB"):
        racing = {row["contestant"]: row for row in rows if row["case"] == case}
        assert set(racing) == {"memcpy", "bare NIXL", "kvpeer, unverified", "kvpeer"}
        assert racing["bare NIXL"]["ratio"] == 1
    assert {"two holders", "at once", "the small load"} <= {row["contestant"] for row in rows}
    assert "bare NIXL" in plot.read_text()


@pytest.mark.long
@pytest.mark.timeout(600)  # `scale` starts some twenty processes in turn.
@pytest.mark.parametrize(
    ("section", "contestants"),
    [
        ("host", {"pull", "neighbour", "bare round trip", "get and release"}),
        ("scale", {"10 x the peers", "1,000,000 slots", "longest step", "each key", "kvpeer"}),
    ],
    ids=["host", "scale"],
)
def test_a_section_reports_its_contestants(section, contestants):
    done = kvpeer("bench", "--only", section, *QUICK, "--json", timeout=590)
    assert done.returncode == 0, done.stderr
    assert contestants <= {row["contestant"] for row in json.loads(done.stdout)["rows"]}


def test_a_link_is_measured_without_the_peers_keys(tmp_path):
    make_snapshot(tmp_path / "kv.safetensors")
    with serving("--listen", "127.0.0.1:0", "--load", tmp_path / "kv.safetensors") as server:
        done = kvpeer("bench", "--peer", server.address, *QUICK, "--stall-timeout-s", 30)
    assert done.returncode == 0, done.stderr
    assert "1,024 x 1 KiB" in done.stdout
    gone = kvpeer("bench", "--peer", server.address)
    assert gone.returncode == 1
    assert server.address in gone.stderr


def test_bad_flags_are_refused_before_anything_runs():
    done = kvpeer("bench", "--plot", "speeds.txt")
    assert (done.returncode, done.stdout) == (2, "")
    assert "speeds.txt" in done.stderr
