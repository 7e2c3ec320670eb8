"""`kvpeer pin` and `kvpeer unpin`: keep a prefix whatever the pressure, and stop keeping it."""

from typing import Annotated

import typer

from kvpeer.client.vllm_keys import VllmFlags
from kvpeer.console import BadInput
from kvpeer.flags import Fleet, GivenSettings, Json, KeyFlags, Timeout, with_settings


@with_settings
def pin(
    fleet: Fleet,
    *,
    named: KeyFlags,
    timeout: Timeout = None,
    as_json: Json = False,
    settings: GivenSettings,
) -> None:
    """Keep a prompt's blocks, or these keys', on every member that has them.

    Pins may take a quarter of a node's disk, or of its pool if it has no disk.

    Exits with 0 if each block is pinned on some member, 1 if not, and 2 for bad input.
    """
    from kvpeer.client.wanted import read_wanted
    from kvpeer.moving.keeping import FleetRequest

    wanted = read_wanted(named, VllmFlags())
    request = FleetRequest(fleet, named.choice, wanted, settings, timeout)
    request.run("pinned", request.pin, as_json)


@with_settings
def unpin(
    fleet: Fleet,
    everything: Annotated[bool, typer.Option("--all", help="Release every pin.")] = False,
    *,
    named: KeyFlags,
    timeout: Timeout = None,
    as_json: Json = False,
    settings: GivenSettings,
) -> None:
    """Let a pinned prefix be evicted again, but for the part that a longer pin shares.

    Its last key, which `kvpeer status` shows, is enough to name it.

    Exits with 0 if every node did so, 1 if any did not, and 2 for bad input.
    """
    from kvpeer.client.wanted import read_wanted
    from kvpeer.moving.keeping import FleetRequest

    if everything == bool(named.keys or named.prompt_file or named.salt):
        raise BadInput("give one of --all, --keys, or --model with --prompt-file")
    wanted = [] if everything else read_wanted(named, VllmFlags())
    request = FleetRequest(fleet, named.choice, wanted, settings, timeout)
    request.run("unpinned", request.unpin, as_json)
