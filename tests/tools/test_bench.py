"""The benchmark runs and reports. How fast anything is, is not for a test to say."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.command import kvpeer, make_snapshot, serving

QUICK = ("--repeats", 1, "--largest", "2MiB")
ONE_SHAPE = ("--repeats", 1, "--shape", "16x32KiB", "--path", "CMA")
STORES_OTHER_BYTES = """
put = Tier.put
Tier.put = lambda self, keys, blocks, *rest: put(self, keys, [~block for block in blocks], *rest)
"""


@pytest.fixture
def other_tree(tmp_path):
    for package in ("tiering", "p2p", "transports"):
        shutil.copytree(Path(__file__).parents[2] / package, tmp_path / package)
    return tmp_path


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
def test_the_headlines_are_the_rows_ratios_against_another_tree_and_the_floors(other_tree):
    sections = ("--only", "sweep", "--only", "latency", "--contestant", "kvpeer")
    done = kvpeer("bench", *sections, *ONE_SHAPE, "--against", other_tree, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    rows = {r["contestant"]: r for r in report["rows"] if r["case"] == "CMA, 16 x 32 KiB"}
    assert set(rows) == {"bare NIXL", "other tree", "kvpeer"}
    assert "threads" in rows["bare NIXL"]["detail"]

    headlines = {(h["measure"], h["against"]): h["value"] for h in report["headlines"]}
    for rival in ("bare NIXL", "other tree"):
        ratio = rows[rival]["median"] / rows["kvpeer"]["median"]
        assert headlines.pop(("Tier", rival)) == pytest.approx(ratio)
    assert {measure for measure, _ in headlines} == {
        "One warm block",
        "A first load",
        "An idle node",
    }


@pytest.mark.long
def test_the_other_tree_is_the_one_that_runs_and_its_bytes_are_checked(other_tree):
    with (other_tree / "tiering/__init__.py").open("a") as source:
        source.write(STORES_OTHER_BYTES)
    done = kvpeer("bench", "--only", "sweep", *ONE_SHAPE, "--against", other_tree)
    assert (done.returncode, done.stdout) == (1, "")
    assert "block 0 arrived with the wrong bytes" in done.stderr


@pytest.mark.long
@pytest.mark.timeout(600)  # `scale` starts some twenty processes in turn.
@pytest.mark.parametrize(
    ("section", "contestants"),
    [
        ("host", {"pull", "neighbour", "bare round trip", "get and release"}),
        ("scale", {"10 x the peers", "1,000,000 slots", "longest step", "each key", "kvpeer"}),
        ("disk", {"plain read", "kvpeer", "ready"}),
        ("moving", {"during a copy", "undisturbed", "evacuating", "not evacuating"}),
    ],
    ids=["host", "scale", "disk", "moving"],
)
def test_a_section_reports_its_contestants(section, contestants):
    done = kvpeer("bench", "--only", section, *QUICK, "--json", timeout=590)
    assert done.returncode == 0, done.stderr
    assert contestants <= {row["contestant"] for row in json.loads(done.stdout)["rows"]}


@pytest.mark.long
def test_both_shaped_links_are_measured(namespaces):
    done = kvpeer("bench", "--only", "links", *QUICK, "--json")
    assert done.returncode == 0, done.stderr
    assert [line["unit"] for line in json.loads(done.stdout)["headlines"]] == ["% full"] * 2


@pytest.mark.long
def test_a_link_is_measured_without_the_peers_keys(tmp_path):
    make_snapshot(tmp_path / "kv.safetensors")
    with serving("--listen", "127.0.0.1:0", "--load", tmp_path / "kv.safetensors") as server:
        done = kvpeer("bench", "--peer", server.address, *QUICK)
    assert done.returncode == 0, done.stderr
    assert "1,024 x 1 KiB" in done.stdout
    gone = kvpeer("bench", "--peer", server.address)
    assert gone.returncode == 1
    assert server.address in gone.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--plot", "speeds.txt"), "speeds.txt"),
        (("--plot", "speeds.svg", "--only", "host"), "--only names neither"),
        (("--shape", "2MiB"), "such as 512x2MiB"),
        (("--shape", "8x1000"), "whole pages"),
        (("--shape", "1024x2MiB"), "more than --largest"),
        (("--against", "nowhere"), "not a source tree"),
        (("--only", "rivals"), "needs mooncake or lmcache"),
        (("--serve-args", "--enforce-eager"), "--only chat"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(flags, complaint):
    done = kvpeer("bench", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
