"""`kvpeer fetch`: copy the leading run of some keys from peers into a snapshot."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kvpeer.console import BadInput, Failure, Status, say
from kvpeer.flags import (
    GivenSettings,
    Json,
    KeyFile,
    ModelName,
    Namespace,
    PromptFile,
    Salt,
    Timeout,
    with_settings,
)
from kvpeer.vllm_keys import BlockSize, ChunkSize, Hash, Lookahead, VllmFlags
from p2p.core.sizes import format_size


@with_settings
def fetch(
    out: Annotated[Path, typer.Option(metavar="SNAPSHOT", help="Where to save the blocks.")],
    fleet: Annotated[
        str | None,
        typer.Argument(metavar="PEER", help="HOST:PORT,... or dns://NAME:PORT or redis://..."),
    ] = None,
    keys: KeyFile = None,
    model: ModelName = None,
    prompt_file: PromptFile = None,
    salt: Salt = "",
    namespace: Namespace = None,
    timeout: Timeout = None,
    as_json: Json = False,
    vllm_block_size: BlockSize = None,
    vllm_chunk_size: ChunkSize = None,
    vllm_hash: Hash = None,
    vllm_lookahead: Lookahead = None,
    *,
    settings: GivenSettings,
) -> None:
    """Fetch blocks from peers into a snapshot.

    Exits with 0 for every block, 3 for a partial hit or a miss, 1 for a failure, and 2 for bad
    input.
    """
    from kvpeer.choice import Choice
    from kvpeer.download import check_output, download
    from kvpeer.files.snapshot import Snapshot, is_snapshot
    from kvpeer.members import needs_discovery
    from kvpeer.peers import parse_peers, status_of
    from kvpeer.wanted import read_wanted

    if fleet and needs_discovery(fleet):
        if "peers" in settings:
            raise BadInput("name the fleet once: as PEER, or with --peers")
        settings, fleet = {**settings, "peers": fleet.strip()}, None
    peers = [] if fleet is None and "peers" in settings else parse_peers(fleet or "")
    check_output(out, inputs=[keys, prompt_file])
    vllm = VllmFlags(vllm_block_size, vllm_chunk_size, vllm_hash, vllm_lookahead)
    wanted = read_wanted(keys, model, prompt_file, salt, vllm)
    if namespace is None and not peers and keys and is_snapshot(keys):
        namespace = Snapshot(keys).layouts[0].namespace
    choice = Choice(model, namespace, reads_prompt=keys is None)
    report = download(peers, wanted, out, settings, timeout, choice)

    summary = f"fetched {report.fetched} of {report.requested} blocks"
    if report.out:
        summary += f" ({format_size(report.bytes)}) in {report.seconds:.2f} s, into {report.out}"
    else:
        summary += ", so nothing was saved"
    status = status_of(report.reason)
    if as_json:
        print(json.dumps(vars(report)), flush=True)
    elif status != Status.FAILED:
        say(summary)
    if status == Status.FAILED:
        raise Failure(f"{report.reason}: {report.detail}" + (f"; {summary}" if report.out else ""))
    raise typer.Exit(status)
