"""The entry point: registers the subcommands, and turns a `Failure` into one line and a status."""

import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from kvpeer.commands.bench import bench
from kvpeer.commands.chaos import chaos
from kvpeer.commands.copy import copy
from kvpeer.commands.demo import demo
from kvpeer.commands.doctor import doctor
from kvpeer.commands.evict import evict
from kvpeer.commands.fetch import fetch
from kvpeer.commands.lookup import lookup
from kvpeer.commands.pin import pin, unpin
from kvpeer.commands.replay import replay
from kvpeer.commands.serve import serve
from kvpeer.commands.simulate import simulate
from kvpeer.commands.status import status
from kvpeer.console import Failure, note
from p2p.core.status import installed_version

_LAB = (demo, replay, bench, chaos, simulate)


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        lab = [command.__name__ for command in _LAB]
        titles = {False: "Running a fleet", True: "Trying and testing kvpeer, on this machine"}
        for is_lab, title in titles.items():
            own = {name: c for name, c in self.commands.items() if (name in lab) == is_lab}
            with formatter.section(title):
                formatter.write_dl([(name, c.get_short_help_str(86)) for name, c in own.items()])


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

app.command()(serve)
app.command()(fetch)
app.command()(lookup)
app.command()(copy)
app.command()(evict)
app.command()(pin)
app.command()(unpin)
app.command()(status)
app.command()(doctor)
for command in _LAB:
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kvpeer {installed_version()}")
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
