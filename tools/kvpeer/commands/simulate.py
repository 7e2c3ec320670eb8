"""`kvpeer simulate`: the production tier under random faults, on a fake clock and network."""

import json
from typing import Annotated

import typer

from kvpeer.console import BadInput, Failure, note, progress_bar, say
from kvpeer.flags import Json

DEFAULT_SEEDS = 200
LAST_LINES = 60


def simulate(
    seeds: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"Run seeds 0 to N-1.  [default: {DEFAULT_SEEDS}]"),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Replay one seed, with its whole transcript.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the protocol's invariants under simulated faults.

    Each seed runs a few nodes with random work and random faults, and opens no socket. Exits with
    1 if any seed breaks an invariant.
    """
    if seeds is not None and seed is not None:
        raise BadInput("give --seeds to run many, or --seed to replay one, not both")
    if seeds is not None and seeds < 1:
        raise BadInput(f"--seeds must be at least 1, not {seeds}")
    if seed is not None and seed < 0:
        raise BadInput(f"--seed cannot be negative, as {seed} is")
    from kvpeer.lab.simulation import transcript
    from kvpeer.lab.simulation.run import run_seed

    chosen = range(seeds or DEFAULT_SEEDS) if seed is None else range(seed, seed + 1)
    show = note if as_json else say
    failed: list[int] = []
    with progress_bar("Seeds", len(chosen)) as progress:
        for done, outcome in enumerate(map(run_seed, chosen), 1):
            if seed is not None or (outcome.violation and not failed):
                lines = list(transcript.lines(outcome.timeline.entries))
                for line in lines[-LAST_LINES:] if seed is None else lines:
                    show(line)
            if outcome.violation:
                failed.append(outcome.seed)
                show(f"seed {outcome.seed}: {outcome.violation}")
            progress(done)

    if as_json:
        print(json.dumps({"seeds": len(chosen), "violations": len(failed)}), flush=True)
    else:
        say(f"seeds: {len(chosen):,}, violations: {len(failed):,}")
    if failed:
        raise Failure(f"an invariant was broken; to replay it: kvpeer simulate --seed {failed[0]}")
