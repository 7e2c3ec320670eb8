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

    Each seed runs 2 to 4 production tiers on a fake clock and network, with random loads,
    hand-offs, faults, freezes, kills and partitions. It checks every block, slot, round and
    deadline, and that everything recovers afterwards. `pydoc kvpeer.lab.simulation` has it all.
    Exits with 1 if any seed breaks an invariant.

    The first seed that fails prints the end of its transcript. A seed replays exactly on the same
    code and Python version.

    \b
    2.0287  b  sends a:1 fetch 70010000-4 keys=[p9.0] ... (70010002>20000002 #3)
    2.0309  a  writes #6, slots [4] to [15] of memory-1/0
    2.0399  a  is told that #6 is DONE
    2.0417  b  ends load 3 with 1 of 5 blocks: miss

    Each line has the simulated time and the node. 70010000-4 is a round, so search for it to follow
    one. The brackets hold the session's two tokens and the message's count. memory-1/0 is a window,
    whose last number grows with each fence. Injected faults are marked FAULT, and the check that
    failed VIOLATION.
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
        for done, result in enumerate(map(run_seed, chosen), 1):
            if seed is not None or (result.violation and not failed):
                lines = list(transcript.lines(result.timeline.entries))
                for line in lines[-LAST_LINES:] if seed is None else lines:
                    show(line)
            if result.violation:
                failed.append(result.seed)
                show(f"seed {result.seed}: {result.violation}")
            progress(done)

    if as_json:
        print(json.dumps({"seeds": len(chosen), "violations": len(failed)}), flush=True)
    else:
        say(f"seeds: {len(chosen):,}, violations: {len(failed):,}")
    if failed:
        raise Failure(f"an invariant was broken; to replay it: kvpeer simulate --seed {failed[0]}")
