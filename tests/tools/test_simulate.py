import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from typer.testing import CliRunner

from kvpeer.cli import app
from kvpeer.console import BadInput, Failure
from kvpeer.lab.memory.ticketed import MemoryTicketedTransport
from kvpeer.lab.simulation import transcript
from kvpeer.lab.simulation.run import BURST_EVERY, run_seed
from kvpeer.lab.simulation.work_meter import WorkMeter
from kvpeer.lab.simulation.world import World
from p2p import driver
from p2p.core.client.round import TRANSITIONS, ClientState, Event
from p2p.core.server.account import Account
from p2p.core.server.round import ServerRound
from tests.support.caches import bare_pool
from tests.support.command import kvpeer
from tiering import Reason
from tiering.host.engine import AttachedEngine
from tiering.loading.job import Job
from tiering.node.local_handles import LocalLoad
from transports import Outcome
from transports.faults import Fault

SEEDS = 200


@pytest.mark.slow
def test_seeds_break_no_invariant_and_meet_every_fault_and_ending():
    faults, reasons, verbs = Counter(), Counter(), Counter()
    for outcome in map(run_seed, range(SEEDS)):
        assert outcome.violation is None, f"replay it: kvpeer simulate --seed {outcome.seed}"
        for _, _, verb, subject in outcome.timeline.entries:
            verbs[verb.split()[0]] += 1
            if verb == "FAULT":
                faults[subject] += 1
            elif verb.startswith("ends load"):
                reasons[subject.reason] += 1
    assert set(faults) == set(Fault)
    assert set(reasons) == set(Reason) - {Reason.DENIED, Reason.INCOMPATIBLE}
    assert {"freezes", "exits", "closes", "clears", "fences,", "pushes", "aborts"} <= set(verbs)
    assert {"grants", "attaches"} <= set(verbs)


def test_a_seed_replays_exactly_in_another_process():
    seeds = range(8)
    here = [line for seed in seeds for line in transcript.lines(run_seed(seed).timeline.entries)]
    script = (
        "from kvpeer.lab.simulation import run, transcript\n"
        f"for seed in {seeds}:\n"
        "    print(*transcript.lines(run.run_seed(seed).timeline.entries), sep='\\n')"
    )
    env = {**os.environ, "PYTHONHASHSEED": "12345", "PYTHONUTF8": "1"}
    there = subprocess.check_output([sys.executable, "-c", script], env=env, encoding="utf-8")
    assert there.splitlines() == here


def without_quarantine(patch):
    patch.setitem(TRANSITIONS, (ClientState.FETCHING, Event.GAVE_UP), ClientState.SETTLED)


def without_the_fence(patch):
    def keep_the_window(self, request):
        self.call(lambda: request.reply(self.core.context.endpoint))

    patch.setattr(driver.Driver, "_fence_window", keep_the_window)


def without_revoking_tickets(patch):
    patch.setattr(MemoryTicketedTransport, "revoke", lambda self, ticket: None)


def without_checksums(patch):
    patch.setattr(driver, "on_the_wire", lambda sums: bytes(8 * len(sums)))


def without_finalize_once(patch):
    """A failed write finalizes its round itself, whether or not the round has already ended."""
    completed = ServerRound.completed

    def finalize_on_failure(self, slice, completion):
        completed(self, slice, completion)
        if completion.outcome is Outcome.REFUSED and not self.slices:
            self._end()

    patch.setattr(ServerRound, "completed", finalize_on_failure)


def without_waiting_for_writes(patch):
    drain = ServerRound.drain

    def unpin_and_drain(self, reason, detail=""):
        self._supply.close()
        drain(self, reason, detail)

    patch.setattr(ServerRound, "drain", unpin_and_drain)


def without_waiting_for_workers(patch):
    """What an engine held is freed when its own connection closes."""
    patch.setattr(AttachedEngine, "stop_work", lambda self: self._release(self._held.get(1)))


def without_deadlines(patch):
    patch.setattr(Job, "start_clock", lambda self: None)


def without_letting_go(patch):
    """A load that is released while it runs keeps its blocks pinned."""
    patch.setattr(Job, "let_go", lambda self: None)


def without_releasing(patch):
    """Releasing a load leaves its blocks pinned."""
    patch.setattr(LocalLoad, "_release", lambda self: setattr(self, "_is_released", True))


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (without_quarantine, "which is not taken for it"),
        (without_waiting_for_workers, "an engine"),
        (without_the_fence, "which is not taken for it"),
        (without_revoking_tickets, "which is not taken for it"),
        (without_checksums, "with the wrong bytes"),
        (without_finalize_once, "was ended twice"),
        (without_waiting_for_writes, "after it was unpinned"),
        (without_deadlines, "has no result after"),
        (without_letting_go, "not idle after"),
        (without_releasing, "not idle after"),
    ],
)
@pytest.mark.slow
def test_a_seed_catches_a_missing_safeguard(monkeypatch, sabotage, complaint):
    sabotage(monkeypatch)
    assert any(complaint in (run_seed(seed).violation or "") for seed in range(SEEDS))


def test_the_json_has_two_counts():
    done = kvpeer("simulate", "--seeds", 3, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {"seeds": 3, "violations": 0}


def test_a_violation_fails_the_command_with_its_seed_and_transcript(monkeypatch):
    without_releasing(monkeypatch)
    done = CliRunner().invoke(app, ["simulate", "--seeds", "2", "--json"])
    assert type(done.exception) is Failure
    assert "kvpeer simulate --seed 0" in str(done.exception)
    assert json.loads(done.stdout) == {"seeds": 2, "violations": 2}
    assert "  sends " in done.stderr
    assert "seed 1: not idle" in done.stderr


def test_a_call_that_raises_between_steps_is_a_violation_of_its_seed(monkeypatch):
    monkeypatch.setattr(World, "settle", lambda self: 1 / 0)
    assert "ZeroDivisionError" in run_seed(0).violation


def test_the_meter_does_not_charge_for_when_the_collector_ran():
    pool, meter = bare_pool(1, 64), WorkMeter()
    with meter.counting():
        pool._recover(was_interrupted=False)
    assert meter.lines == 0
    with meter.counting():
        pool.lease()
    assert meter.lines


def test_replaying_a_seed_prints_its_whole_transcript():
    done = CliRunner().invoke(app, ["simulate", "--seed", "7"])
    expected = [*transcript.lines(run_seed(7).timeline.entries), "seeds: 1, violations: 0"]
    assert (done.exit_code, done.stdout.splitlines()) == (0, expected)


@pytest.mark.parametrize("flags", ["--seeds 0", "--seed -1", "--seeds 2 --seed 1"])
def test_bad_flags_are_named(flags):
    error = CliRunner().invoke(app, ["simulate", *flags.split()]).exception
    assert isinstance(error, BadInput)
    assert flags.split()[0] in str(error)


@pytest.mark.slow
def test_a_server_that_visits_every_round_on_each_event_is_caught(monkeypatch):
    update = Account.update

    def update_all(self, round, budget_bytes):
        for each in [*self.rounds.values(), round]:
            update(self, each, budget_bytes)

    monkeypatch.setattr(Account, "update", update_all)
    bursts = range(BURST_EVERY - 1, 10 * BURST_EVERY, BURST_EVERY)
    assert "in a burst" in next(filter(None, (run_seed(seed).violation for seed in bursts)))
