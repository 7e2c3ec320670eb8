"""`kvpeer fetch`: copy the leading run of some keys from peers into a snapshot."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kvpeer.client.vllm_keys import VllmFlags
from kvpeer.console import BadInput, finish
from kvpeer.flags import GivenSettings, Json, KeyFlags, Timeout, with_settings
from p2p.core.sizes import format_size


@with_settings
def fetch(
    out: Annotated[Path, typer.Option(metavar="SNAPSHOT", help="Where to save the blocks.")],
    fleet: Annotated[
        str | None,
        typer.Argument(metavar="PEER", help="HOST:PORT,... or dns://NAME:PORT or redis://..."),
    ] = None,
    *,
    named: KeyFlags,
    timeout: Timeout = None,
    as_json: Json = False,
    vllm: VllmFlags,
    settings: GivenSettings,
) -> None:
    """Fetch blocks from peers into a snapshot.

    Exits with 0 for every block, 3 for a partial hit or a miss, 1 for a failure, and 2 for bad
    input.
    """
    from kvpeer.client.download import check_output, download
    from kvpeer.client.members import needs_discovery
    from kvpeer.client.peers import parse_peers, status_of
    from kvpeer.client.wanted import read_wanted
    from kvpeer.files.snapshot import Snapshot, is_snapshot

    if fleet and needs_discovery(fleet):
        if "peers" in settings:
            raise BadInput("name the fleet once: as PEER, or with --peers")
        settings, fleet = {**settings, "peers": fleet.strip()}, None
    peers = [] if fleet is None and "peers" in settings else parse_peers(fleet or "")
    check_output(out, inputs=[named.keys, named.prompt_file])
    wanted = read_wanted(named, vllm)
    if named.namespace is None and not peers and named.keys and is_snapshot(named.keys):
        named = replace(named, namespace=Snapshot(named.keys).layouts[0].namespace)
    report = download(peers, wanted, out, settings, timeout, named.choice)

    summary = f"fetched {report.fetched} of {report.requested} blocks"
    if report.out:
        summary += f" ({format_size(report.bytes)}) in {report.seconds:.2f} s, into {report.out}"
    else:
        summary += ", so nothing was saved"
    finish(vars(report), status_of(report.reason), summary, bool(report.out), as_json)
