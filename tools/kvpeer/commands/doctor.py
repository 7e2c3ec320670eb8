"""`kvpeer doctor`: find out why nothing is pulled, one step at a time."""

from collections.abc import Iterable
from typing import Annotated

import typer

from kvpeer.console import BadInput, Status, say, starting_node
from kvpeer.doctor.findings import Finding, Verdict
from kvpeer.flags import GivenSettings, with_settings
from p2p.core.settings import Settings


@with_settings
def doctor(
    addresses: Annotated[
        list[str] | None, typer.Argument(metavar="[PEER [PEER]]", help="Each as HOST:PORT.")
    ] = None,
    *,
    settings: GivenSettings,
) -> None:
    """Check this machine, each step to a peer, and whether two peers can share blocks.

    Exits with 0 if all works, warnings or not, 1 if a check fails, and 2 for bad input.
    """
    from kvpeer.doctor.layouts import compare_layouts
    from kvpeer.doctor.machine import check_machine
    from kvpeer.doctor.peer import PeerCheck
    from kvpeer.peers import parse_peers

    names = [name for text in addresses or [] for name in parse_peers(text)]
    if len(names) > 2:
        raise BadInput("doctor checks at most two peers")
    with starting_node():
        checks = [PeerCheck(name, settings) for name in names]
        failures = _report("This machine", check_machine(Settings.parse(settings)))
    for name, check in zip(names, checks, strict=True):
        failures += _report(name, check.run())
    layouts = [check.layout for check in checks if check.layout]
    if len(layouts) == 2:
        failures += _report(f"{names[0]} against {names[1]}", compare_layouts(*layouts))

    if failures:
        say(f"{failures} {'check' if failures == 1 else 'checks'} failed.")
        raise typer.Exit(Status.FAILED)
    say("No check failed.")


def _report(title: str, findings: Iterable[Finding]) -> int:
    """Show each finding as it comes, and count the failures."""
    say(title)
    failures = 0
    for finding in findings:
        finding.show()
        failures += finding.verdict is Verdict.FAILED
    say("")
    return failures
