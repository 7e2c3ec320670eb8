"""`kvpeer demo`: one process prefills a prompt, and a second generates from that KV."""

from pathlib import Path
from typing import Annotated

import typer

from kvpeer.console import BadInput, Failure, say, show_table
from kvpeer.flags import GivenSettings, with_settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADINGS = ("run", "time to first token", "tokens loaded", "load ended", "same tokens")


@with_settings
def demo(
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="A hub name, a folder, or 'builtin', a small untrained model that reads bytes and "
            "needs no download.",
        ),
    ] = DEFAULT_MODEL,
    prompt_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A prompt in place of the built-in one.")
    ] = None,
    handoff: Annotated[
        bool,
        typer.Option("--handoff", help="Instead, hand the KV from a prefill to a decode process."),
    ] = False,
    restart: Annotated[
        bool,
        typer.Option(
            "--restart",
            help="Instead, prefill on a host's node, kill that engine and time its successor.",
        ),
    ] = False,
    *,
    settings: GivenSettings,
) -> None:
    """Compare recomputing a prompt's KV with loading it from a peer.

    One process prefills the prompt, in float32. Another generates 16 greedy tokens three times: by
    recomputing, by loading from the first, and with the first frozen. It needs transformers.

    Exits with 1 if the tokens differ, or if nothing was loaded from the healthy peer.
    """
    from kvpeer.showcase import compare, compare_restart

    if restart and handoff:
        raise BadInput("give --restart or --handoff, not both")
    if restart:
        runs = compare_restart(model, prompt_file, settings)
    else:
        runs = compare(model, prompt_file, handoff, settings)
    recomputed, healthy = runs[:2]
    same = {run.name: run.tokens == recomputed.tokens for run in runs}
    rows = (
        (run.name, f"{run.first_token_s:.2f} s", run.loaded, run.reason, _word(same[run.name]))
        for run in runs
    )
    say("")
    show_table(HEADINGS, rows)
    if differing := [name for name in same if not same[name]]:
        raise Failure(f"the tokens differ from the recomputed ones in: {', '.join(differing)}")
    if not healthy.loaded:
        raise Failure(f"nothing was loaded from the peer: {healthy.reason} {healthy.detail}")


def _word(same: bool) -> str:
    return "yes" if same else "NO"
