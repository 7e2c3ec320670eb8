"""`kvpeer chaos` passes the real tier, and fails one that lacks any of its safeguards."""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kvpeer.commands.chaos import _show_reports, chaos
from kvpeer.lab.chaos import scenarios
from kvpeer.lab.chaos.flatness import History
from kvpeer.lab.chaos.runner import Report, Runner
from kvpeer.lab.chaos.scenario import Scenario
from kvpeer.lab.chaos.scenarios import SCENARIOS
from kvpeer.lab.chaos.usage import Usage
from kvpeer.lab.chaos.watched import Heap
from tests.support.command import KVPEER, kvpeer

MUTANT = Path(__file__).with_name("mutant")


def without(safeguard, *flags):
    """Returns the exit status and the reports."""
    folders = filter(None, [str(MUTANT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": ":".join(folders), "REMOVED_SAFEGUARD": safeguard}
    run = kvpeer("chaos", "--json", *flags, env=environment)
    return run.returncode, json.loads(run.stdout)["scenarios"]


def test_the_list_has_each_scenario_once_with_a_summary():
    listed = json.loads(kvpeer("chaos", "--list", "--json").stdout)["scenarios"]
    assert len({row["name"] for row in listed if row["summary"]}) == len(SCENARIOS)


def test_a_name_picks_its_forms_and_no_longer_names():
    lines = kvpeer("chaos", "--list", "--scenario", "frozen-server").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["frozen-server/cma", "frozen-server/tcp"]


def test_at_80_columns_a_scenario_takes_one_row_and_a_summary_is_said_once(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    longest = max((scenario.name for scenario in SCENARIOS), key=len)
    usage = {"before": {"threads": 1}, "after": {"threads": 2}}
    figures = {"loads": 1200, "policy": {"failed": 0, "reasons": {}}, "client": usage}

    _show_reports([Report(longest, True, 1, 1.2, 11.5, 128, 512, 0, {}, [], figures)])
    chaos(list_only=True)

    lines = capsys.readouterr().out.splitlines()
    assert [longest, "passed", "1,200", "11,500", "128/512", "0"] in map(str.split, lines)
    assert {"  policy: failed 0, reasons (none)", "  client: threads 1 to 2"} <= set(lines)
    assert sum("NIXL fails a submission" in line for line in lines) == 1
    assert max(map(len, lines)) <= 80


def test_growth_is_judged_from_the_second_quarter_to_the_last():
    flat, leaky = History(), History()
    for at in range(40):
        warming_up = min(at, 10)
        flat.add(Usage(10 * warming_up, 0, 5, 5), Heap(10_000 * warming_up, 0))
        leaky.add(Usage(50, 0, 2 * at, 5), Heap(1000 * at, 0))
    assert flat.growth() == {}
    assert leaky.growth() == {"descriptors": 40, "malloc_kib": 20_000}


def test_a_process_that_has_crashed_fails_its_scenario_and_not_the_command():
    def crash(trial):
        pid = (peer := trial.node()).child.pid
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        peer.usage()

    with Runner(seed=0) as runner:
        report = runner.run(Scenario("crash", "", crash))
    assert (report.passed, report.problems) == (False, ["a child process has ended"])


@pytest.mark.long
def test_a_replaced_process_leaves_the_harness_no_descriptor():
    counts = []

    def replace_twice(trial):
        peer = trial.node()
        for _ in range(2):
            peer = trial.restart(peer)
            counts.append(Usage.of(os.getpid()).descriptors)

    gc.collect()
    with Runner(seed=0) as runner:
        assert runner.run(Scenario("restarts", "", replace_twice)).passed
    assert counts[1] <= counts[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--scenario", "hold-expired"], "did you mean 'hold-expires'"),
        (["--soak", "--scenario", "corrupt"], "not both"),
        (["--device", "eth0"], "not an RDMA port"),
        (["--minutes", "1"], "goes with --soak"),
        (["--soak", "--minutes", "nan"], "must be above 0"),
    ],
)
def test_bad_flags_name_their_cause(flags, cause):
    run = kvpeer("chaos", *flags)
    assert (run.returncode, run.stdout) == (2, "")
    assert cause in run.stderr


@pytest.mark.long
def test_the_table_gives_a_verdict_for_each_scenario():
    run = kvpeer("chaos", "--scenario", "killed-server", "--scenario", "corrupt/flipped-bit/tcp")
    assert run.returncode == 0, run.stderr
    *rows, last = [line.split() for line in run.stdout.splitlines()[2:]]
    assert last == ["Nothing", "leaked."]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        (name, "passed", "0")
        for name in ("killed-server/cma", "killed-server/tcp", "corrupt/flipped-bit/tcp")
    ]


def test_what_needs_namespaces_is_refused_or_left_out_by_name_without_iproute2(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    run = kvpeer("chaos", "--scenario", "lossy-link")
    assert (run.returncode, run.stdout) == (1, "")
    assert "cannot run lossy-link: iproute2" in run.stderr

    two = [s for s in SCENARIOS if s.name in ("wildcard-address", "lossy-link")]
    monkeypatch.setattr(scenarios, "SCENARIOS", two)
    chaos(as_json=True)
    out, err = capsys.readouterr()
    assert [report["name"] for report in json.loads(out)["scenarios"]] == ["wildcard-address"]
    assert list(json.loads(out)["left_out"]) == ["lossy-link"]
    assert "left out lossy-link: iproute2" in err


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "group", ["cma", "tcp", pytest.param("namespaces", marks=pytest.mark.long)]
)
def test_every_scenario_passes(request, group):
    def group_of(scenario):
        if scenario.needs_hosts:
            return "namespaces"
        return "cma" if scenario.name.endswith("/cma") else "tcp"

    if group == "namespaces":
        request.getfixturevalue("namespaces")
    flags = [f"--scenario={s.name}" for s in SCENARIOS if group_of(s) == group]
    run = subprocess.run([*KVPEER, "chaos", "--json", *flags], stdout=subprocess.PIPE, text=True)
    reports = json.loads(run.stdout)["scenarios"]
    assert [report for report in reports if not report["passed"]] == []
    assert (run.returncode, len(reports)) == (0, len(flags))


@pytest.mark.slow
def test_a_short_soak_passes():
    run = kvpeer("chaos", "--soak", "--minutes", "0.2", "--json")
    [report] = json.loads(run.stdout)["scenarios"]
    assert (run.returncode, report["passed"]) == (0, True), report
    figures = report["figures"]
    assert figures["loads"]["complete"] > figures["attached_loads"]["complete"] > 0
    assert figures["blocks"] > figures["blocks_from_disk"] >= figures["loads_from_disk"] > 0
    assert figures["evacuated_blocks"] and figures["evacuated_blocks_checked"]
    assert figures["blocks_checked"]
    assert {"evacuate", "replace_engine", "replace_node"} <= set(figures["events"])
    assert {"server 0", "client 0", "node 0", "attached engine 0"} <= set(figures)


@pytest.mark.long
@pytest.mark.parametrize(
    ("safeguard", "complaint"),
    [("sound_disk", "read wrong bytes"), ("whole_evacuation", "arrived: gave away")],
)
def test_the_soak_fails_without(safeguard, complaint):
    status, [report] = without(safeguard, "--soak", "--minutes=0.1")
    assert status == 1
    assert any(complaint in problem for problem in report["problems"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("safeguard", "scenario"),
    [
        ("quarantine", "frozen-server-resumes-early/cma"),
        ("fence", "client-resets/cma"),
        ("cover", "client-resets/cma"),
        ("revocation", "frozen-server-resumes-early/tcp"),
        ("checksum", "corrupt/flipped-bit"),
    ],
)
def test_wrong_bytes_are_found_without(safeguard, scenario):
    status, reports = without(safeguard, "--scenario", scenario)
    assert status == 1
    assert {(r["passed"], r["wrong_bytes"] > 0) for r in reports} == {(False, True)}


@pytest.mark.slow
def test_a_round_that_ends_twice_is_found():
    status, [report] = without("finalize_once", "--scenario", "submit-fails-after-seal/tcp")
    assert status == 1
    assert "1 rounds were ended twice" in report["problems"]


@pytest.mark.slow
def test_a_leaked_handle_is_found():
    status, [report] = without("handle_release", "--scenario", "poll-raises-once/cma")
    assert status == 1
    assert report["leaks"]["handles"]
