"""`kvpeer chaos`: break real tiers in the ways that production does, and check what they do."""

import json
import sys
from dataclasses import asdict, replace
from difflib import get_close_matches
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from kvpeer.console import BadInput, Failure, note, say, say_beside, show_table
from kvpeer.flags import Json
from transports.interfaces import rdma_ports

if TYPE_CHECKING:
    from kvpeer.lab.chaos.runner import Report
    from kvpeer.lab.chaos.scenario import Scenario

SOAK_MINUTES = 10.0
MAX_SOAK_MINUTES = 24 * 60


def chaos(
    list_only: Annotated[bool, typer.Option("--list", help="Name the scenarios.")] = False,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--scenario",
            metavar="NAME",
            help="Run only this, or these if given again. A name without its /tcp runs every form.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the data and the faults.")] = 0,
    soak: Annotated[
        bool, typer.Option("--soak", help="Run a fleet under churn and random faults instead.")
    ] = False,
    minutes: Annotated[
        float | None, typer.Option(metavar="M", help=f"How long to soak [{SOAK_MINUTES:g}].")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Run the /cma forms over this RDMA device, as /rdma."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Put real tiers through faults, and check every byte.

    Starts its own processes on loopback, then fails their writes and messages, and freezes, kills
    and restarts them. As root, it also puts them on slow and lossy networks of its own making.
    Exits with 0 only if every scenario that it runs passes. --seed fixes the keys and the faults,
    but not the timing.

    It compares memory, and trusts none of the tier's counters. To pass, no byte may be wrong, each
    load must have one result and each round one ending, every slot, handle, descriptor and thread
    must come back, the log must be short, and the next fetch must work.

    The bad networks are shared-uplink, distant-server, lossy-link, dead-interface and
    starved-hosts. They need root and iproute2, and are otherwise left out by name. To pass, under
    1 load in 100 may fail, with default settings and with the policy on. The server is then
    frozen, and a client in mid-load and a new one must both have their result within 1.5 s.

    --soak runs 8 clients, 3 servers, and 2 nodes with disks and 3 attached engines, under random
    faults, freezes, resets, kills and evacuations. To pass, no byte may be wrong, blocks must have
    come from a disk and been evacuated, an evacuation that left nothing behind must have arrived
    whole, and every client and engine must be able to load at the end. From the second quarter of
    the run to the last, no long-lived process may gain over 8 MiB of heap in use, 24 MiB of
    private memory, 32 descriptors or 4 threads.
    """
    if soak and names:
        raise BadInput("give --soak or --scenario, not both")
    if minutes is not None and not soak:
        raise BadInput("--minutes goes with --soak")
    if minutes is not None and not 0 < minutes <= MAX_SOAK_MINUTES:
        raise BadInput(f"--minutes must be above 0 and at most {MAX_SOAK_MINUTES}, not {minutes}")

    from kvpeer.lab.chaos import soak as soaking
    from kvpeer.lab.chaos.runner import Runner

    scenarios = [soaking.soak(minutes or SOAK_MINUTES)] if soak else _choose(names or [])
    if device:
        scenarios = _over_rdma(scenarios, device)
    if list_only:
        _show_list(scenarios, as_json)
        return

    scenarios, left_out = _possible(scenarios, were_named=bool(names))
    reports = []
    with Runner(seed) as runner:
        for number, scenario in enumerate(scenarios, 1):
            reports.append(report := runner.run(scenario))
            progress = f"[{number}/{len(scenarios)}] {report.name}"
            note(f"{progress}: {_verdict(report)} in {report.seconds:.1f} s")
            for problem in report.problems:
                note(f"    {problem}")

    if as_json:
        rows = [asdict(report) for report in reports]
        print(json.dumps({"seed": seed, "scenarios": rows, "left_out": left_out}), flush=True)
    else:
        _show_reports(reports)
    for name, why in left_out.items():
        note(f"left out {name}: {why}")
    if failed := [report.name for report in reports if not report.passed]:
        raise Failure(f"{len(failed)} of {len(reports)} scenarios failed: {', '.join(failed)}")


def _over_rdma(scenarios: list["Scenario"], device: str) -> list["Scenario"]:
    from kvpeer.lab.chaos.process import ENVIRONMENT

    if device not in (ports := rdma_ports()):
        raise BadInput(
            f"{device!r} is not an RDMA port that is up: {', '.join(ports) or 'none is'}"
        )
    if not (chosen := [s for s in scenarios if s.name.endswith("/cma")]):
        raise BadInput("--device needs a scenario that has a /cma form")
    ENVIRONMENT["UCX_NET_DEVICES"] = device
    return [replace(s, name=s.name.removesuffix("cma") + "rdma", path="rdma") for s in chosen]


def _choose(names: list[str]) -> list["Scenario"]:
    from kvpeer.lab.chaos.scenarios import SCENARIOS

    def is_named(scenario: "Scenario", name: str) -> bool:
        return f"{scenario.name}/".startswith(f"{name}/")

    for name in names:
        if not any(is_named(scenario, name) for scenario in SCENARIOS):
            [nearest] = get_close_matches(name, [s.name for s in SCENARIOS], n=1, cutoff=0)
            raise BadInput(f"there is no scenario {name!r}; did you mean {nearest!r}? See --list")
    return [s for s in SCENARIOS if not names or any(is_named(s, name) for name in names)]


def _possible(
    scenarios: list["Scenario"], were_named: bool
) -> tuple[list["Scenario"], dict[str, str]]:
    """Those that can run here, and why each other cannot."""
    from kvpeer.lab.namespaces import obstacle

    names = [scenario.name for scenario in scenarios if scenario.needs_hosts]
    if not names or not (why := obstacle()):
        return scenarios, {}
    if were_named:
        raise Failure(f"cannot run {', '.join(names)}: {why}")
    return [s for s in scenarios if not s.needs_hosts], dict.fromkeys(names, why)


def _show_list(scenarios: list["Scenario"], as_json: bool) -> None:
    if as_json:
        rows = [{"name": scenario.name, "summary": scenario.summary} for scenario in scenarios]
        print(json.dumps({"scenarios": rows}), flush=True)
        return
    if not sys.stdout.isatty():  # A line for each, for `grep` and `cut`.
        width = max(len(scenario.name) for scenario in scenarios)
        for scenario in scenarios:
            say(f"{scenario.name:{width}}  {scenario.summary}")
        return
    for stem, group in groupby(scenarios, lambda scenario: scenario.name.partition("/")[0]):
        forms = list(group)
        say(stem)
        say_beside("    ", forms[0].summary)
        if endings := " ".join(form.name.removeprefix(stem) for form in forms):
            say_beside("    Forms: ", endings)


def _show_reports(reports: list["Report"]) -> None:
    show_table(
        ["Scenario", "Verdict", "Fell back, ms", "Slots back, ms", "Blocks kept", "Wrong bytes"],
        [
            (
                report.name,
                _verdict(report),
                _milliseconds(report.fallback_s),
                _milliseconds(report.slots_back_s),
                "-" if report.blocks_kept is None else _kept(report),
                f"{report.wrong_bytes:,}",
            )
            for report in reports
        ],
    )
    for report in reports:
        if report.figures:
            say(report.name)
        for name, figure in report.figures.items():
            say_beside(f"  {name}: ", _in_words(figure))
    for report in reports:
        if leaked := ", ".join(f"{count} {name}" for name, count in report.leaks.items()):
            say_beside("Leaked: ", f"{leaked} in {report.name}")
    if not any(report.leaks for report in reports):
        say("Nothing leaked.")


def _in_words(figure: object) -> str:
    match figure:
        case {"before": dict(before), "after": dict(after)}:
            return ", ".join(f"{name} {before[name]:,} to {after[name]:,}" for name in before)
        case dict():
            parts = (
                f"{name} ({_in_words(part)})" if isinstance(part, dict) else f"{name} {part:,}"
                for name, part in figure.items()
            )
            return ", ".join(parts) or "none"
    return f"{figure:,}"


def _verdict(report: "Report") -> str:
    return "passed" if report.passed else "FAILED"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.0f}"


def _kept(report: "Report") -> str:
    return f"{report.blocks_kept}/{report.blocks_requested}"
