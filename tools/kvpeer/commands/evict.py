"""`kvpeer evict`: drop blocks from a node or a fleet, and from their disks."""

import json
import re
from typing import Annotated

import typer

from kvpeer.console import BadInput, Failure, say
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
from p2p.core.reasons import Reason

_AGE_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw])")
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@with_settings
def evict(
    fleet: Annotated[
        str,
        typer.Argument(
            metavar="NODE|FLEET", help="HOST:PORT,... or dns://NAME:PORT or redis://..."
        ),
    ],
    everything: Annotated[bool, typer.Option("--all", help="Evict every block.")] = False,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Evict what has not been used for 90s, 2h or 7d."),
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
    """Evict everything, what is old, or a prompt or keys with all that extends them.

    It covers every model, or with --model, every version of that one's weights.

    Exits with 0 if every node did so, 1 if any did not, and 2 for bad input.
    """
    from kvpeer.choice import Choice
    from kvpeer.moving.evicting import evict_from
    from kvpeer.wanted import Wanted, read_wanted
    from p2p.core.messages import Evict

    vllm = VllmFlags(vllm_block_size, vllm_chunk_size, vllm_hash, vllm_lookahead)
    names_blocks = bool(keys or prompt_file or salt or vllm)
    if everything + (older_than is not None) + names_blocks != 1:
        raise BadInput("give one of --all, --older-than, --keys, or --model with --prompt-file")
    if "peers" in settings:
        raise BadInput("name the fleet as the argument, and not with --peers")
    what: Evict | Wanted = Evict("", everything=True)
    if older_than is not None:
        what = Evict("", unused_for_s=_seconds(older_than))
    elif names_blocks:
        what = read_wanted(keys, model, prompt_file, salt, vllm)
    choice = Choice(model, namespace, reads_prompt=prompt_file is not None)
    report = evict_from(fleet.strip(), choice, what, settings, timeout)

    count = len(report.nodes)
    summary = f"evicted {report.evicted} blocks from {count} node{'s' * (count != 1)}"
    if as_json:
        print(json.dumps(vars(report)), flush=True)
    elif report.reason is Reason.COMPLETE:
        say(summary)
    if report.reason is not Reason.COMPLETE:
        raise Failure(f"{report.reason}: {report.detail}" + f"; {summary}" * bool(count))


def _seconds(age: str) -> float:
    """A bare number is refused, since a guess at its unit could evict too much."""
    parts = _AGE_PART.findall(age)
    if not parts or _AGE_PART.sub("", age).strip():
        raise BadInput(f"--older-than: {age!r} is not an age; write it like 90s, 15m, 1h30m or 7d")
    return sum(float(number) * _UNIT_S[unit] for number, unit in parts)
