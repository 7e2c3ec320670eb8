"""`kvpeer evict`: drop blocks from a node or a fleet, and from their disks."""

import re
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from kvpeer.client.vllm_keys import VllmFlags
from kvpeer.console import BadInput
from kvpeer.flags import Fleet, GivenSettings, Json, KeyFlags, Timeout, with_settings

_AGE_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw])")
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@with_settings
def evict(
    fleet: Fleet,
    everything: Annotated[bool, typer.Option("--all", help="Evict every block.")] = False,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Evict what has not been used for 90s, 2h or 7d."),
    ] = None,
    *,
    named: KeyFlags,
    timeout: Timeout = None,
    as_json: Json = False,
    vllm: VllmFlags,
    settings: GivenSettings,
) -> None:
    """Evict everything, what is old, a tenant, or a prompt or keys with all that extends them.

    It covers every model, or with --model, every version of that one's weights. --salt with no
    prompt names a tenant.

    Exits with 0 if every node did so, 1 if any did not, and 2 for bad input.
    """
    from kvpeer.client.wanted import read_wanted
    from kvpeer.moving.keeping import FleetRequest
    from p2p.core.messages import Evict
    from p2p.core.tenants import tenant_for

    names_blocks = bool(named.keys or named.prompt_file or vllm)
    if everything + (older_than is not None) + bool(names_blocks or named.salt) != 1:
        raise BadInput(
            "give one of --all, --older-than, --salt, --keys, or --model with --prompt-file"
        )
    age_s = None if older_than is None else _seconds(older_than)
    what = Evict("", unused_for_s=age_s, everything=everything, tenant=tenant_for(named.salt))
    wanted = read_wanted(named, replace(vllm, with_root=True)) if names_blocks else []
    request = FleetRequest(fleet, named.choice, wanted, settings, timeout)
    request.run("evicted", partial(request.evict, what), as_json)


def _seconds(age: str) -> float:
    """A bare number is refused, since a guess at its unit could evict too much."""
    parts = _AGE_PART.findall(age)
    if not parts or _AGE_PART.sub("", age).strip():
        raise BadInput(f"--older-than: {age!r} is not an age; write it like 90s, 15m, 1h30m or 7d")
    return sum(float(number) * _UNIT_S[unit] for number, unit in parts)
