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

    Run it on the host that loads, with that node's UCX_* variables and settings. It checks the way
    from here to each peer, and not the way between the two.

    \b
    listen         Opens a control link with the address, allow-list and secret.
    interface      Names the one that TCP moves blocks on. It must be up.
    NIXL           Starts an agent with the given back ends.
    path           A second process writes into this one, and UCX names its
                   lanes, such as cma/memory or tcp/lo. Another host may get a
                   different path.
    fence          Freezes that process while it writes, fences, clears the pool
                   and lets it go on. No byte may land.
    RDMA           Lists the devices.
    locked memory  A limit is a warning if there is an RDMA device.
    reach          Connects and reads the greeting, which tells apart a closed
                   port, a frozen process, another service, and a secret on one
                   side only.
    dial-back      The peer must connect back and describe itself.
    own address    A warning if the name that it goes by cannot be dialled.
    handshake      Opens a session with the peer's own layout.
    data path      The peer writes one block of zeros here, and touches no
                   cached KV. A stock peer cannot, so it gets a warning.

    The first peer's latest model is then compared with the second's nearest, field by field. They
    fail on exactly the differences that keep them from sharing. It is a warning if only one states
    its weights and config, as beside a stock peer. No setting can make vLLM share with another
    kind of engine.

    Exits with 0 if all works, warnings or not, 1 if a check fails, and 2 for bad input.
    """
    from kvpeer.client.peers import parse_peers
    from kvpeer.doctor.layouts import compare_layouts
    from kvpeer.doctor.machine import check_machine
    from kvpeer.doctor.peer import PeerCheck

    names = [name for text in addresses or [] for name in parse_peers(text)]
    if len(names) > 2:
        raise BadInput("doctor checks at most two peers")
    with starting_node():
        checks = [PeerCheck(name, settings) for name in names]
        if settings.get("listen", "").startswith(":"):  # Only a peer decides the host.
            settings = {**settings, "listen": "127.0.0.1" + settings["listen"]}
        failures = _report("This machine", check_machine(Settings.parse(settings)))
    for name, check in zip(names, checks, strict=True):
        failures += _report(name, check.run())
    if len(checks) == 2 and all(check.layouts for check in checks):
        latest = checks[0].layouts[0]
        findings = compare_layouts(latest, latest.nearest(checks[1].layouts))
        failures += _report(f"{names[0]} against {names[1]}", findings)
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
