"""The entry point: registers the subcommands, and turns a `Failure` into one line and a status."""

import os
import signal
import sys
from typing import Annotated

import typer

from kvpeer.commands.bench import bench
from kvpeer.commands.chaos import chaos
from kvpeer.commands.copy import copy
from kvpeer.commands.demo import demo
from kvpeer.commands.doctor import doctor
from kvpeer.commands.evict import evict
from kvpeer.commands.fetch import fetch
from kvpeer.commands.lookup import lookup
from kvpeer.commands.replay import replay
from kvpeer.commands.serve import serve
from kvpeer.commands.simulate import simulate
from kvpeer.commands.status import status
from kvpeer.console import Failure, note

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

app.command()(demo)
app.command()(serve)
app.command()(fetch)
app.command()(lookup)
app.command()(copy)
app.command()(evict)
app.command()(status)
app.command()(doctor)
app.command()(replay)
app.command()(chaos)
app.command()(bench)
app.command()(simulate)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"kvpeer {version('kvpeer')}")
        raise typer.Exit


@app.callback()
def _kvpeer(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Load a prompt's KV cache from another machine's memory instead of recomputing it."""


def main() -> None:
    os.environ.setdefault("UCX_LOG_FILE", "stderr")  # Its default is stdout, where results go.
    # Unwind on SIGTERM as on Ctrl-C, so that temporary files and child processes are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        app(prog_name="kvpeer")
    except Failure as failure:
        note(f"kvpeer: {failure}")
        sys.exit(failure.status)
