"""`kvpeer copy`: dump, restore, warm or empty a node."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from kvpeer.console import BadInput, Status, finish
from kvpeer.flags import GivenSettings, Json, ModelName, Namespace, Timeout, size_of, with_settings
from p2p.core.reasons import Reason
from p2p.core.sizes import format_size

_SIDE = "HOST:PORT,... or dns://NAME:PORT or redis://... or a snapshot file."
_NODES = re.compile(r"\w+://.*|[^/]*:\d+(-\d+)?/?,?\s*", re.DOTALL)
_HALF_AN_ADDRESS = re.compile(r"[\d.]+|localhost|[^/]*:")


@with_settings
def copy(
    source: Annotated[str, typer.Argument(metavar="FROM", help=_SIDE)],
    target: Annotated[str, typer.Argument(metavar="TO", help=_SIDE)],
    most: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Copy only the most valuable SIZE of FROM.")
    ] = None,
    model: ModelName = None,
    namespace: Namespace = None,
    timeout: Timeout = None,
    as_json: Json = False,
    *,
    settings: GivenSettings,
) -> None:
    """Copy a cache between nodes, fleets and snapshots, the most valuable prefixes first.

    Exits with 0 if TO has every block, 3 if some did not fit or were evicted meanwhile, 1 for a
    failure, and 2 for bad input.
    """
    from kvpeer.client.choice import Choice
    from kvpeer.client.download import check_output
    from kvpeer.moving.copying import Copy

    origin, goal = _side(source), _side(target)
    if "peers" in settings:
        raise BadInput("name a fleet as FROM or TO, and not with --peers")
    if isinstance(goal, Path):
        if isinstance(origin, Path):
            raise BadInput("FROM and TO are both files; a node is named as HOST:PORT")
        check_output(goal, [], "TO")
    most_bytes = None if most is None else size_of("--most", most)
    report = Copy(settings, timeout, most_bytes).run(origin, goal, Choice(model, namespace))
    if isinstance(goal, Path) and not report.out and report.reason is Reason.COMPLETE:
        report.reason, report.detail = Reason.MISS, "FROM holds no blocks, so nothing was saved"

    summary = f"copied {report.copied} of {report.listed} blocks"
    summary += f" ({format_size(report.bytes)}) in {report.seconds:.2f} s"
    summary += f", into {report.out}" if report.out else ""
    summary += f"; {report.skipped} were there already" if report.skipped else ""
    status = Status.OK if report.reason is Reason.COMPLETE else Status.FAILED
    if report.reason in (Reason.MISS, Reason.NO_SPACE):
        status, summary = Status.PARTIAL, f"{summary}; {report.detail}"
    finish(vars(report), status, summary, bool(report.copied), as_json)


def _side(text: str) -> Path | str:
    """A file whose name looks like an address is written as ./NAME."""
    if _NODES.fullmatch(text.strip()):
        return text.strip()
    if not text.strip() or _HALF_AN_ADDRESS.fullmatch(text):
        raise BadInput(f"{text!r} is not HOST:PORT; if it is a file, write ./{text}")
    if text.endswith("/"):
        raise BadInput(f"{text!r} names a folder, and a snapshot is a file")
    return Path(os.path.expanduser(text))  # noqa: PTH111  It leaves an unknown ~NAME as it is.
