"""What every subcommand shows: results on stdout, the rest on stderr, and an exit status."""

import json
import operator
import shlex
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NoReturn

from transports.log import printable

_COLUMN_GAP = 3  # What rich leaves between two columns.
_FILE_WIDTH = 200  # A file or a pipe has no edge, so only a long detail wraps there.


class Status(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    PARTIAL = 3


class Failure(Exception):
    """Ends the command with its message on one line, and no traceback."""

    status = Status.FAILED


class BadInput(Failure):
    """The flags, or a file that they name, are wrong."""

    status = Status.BAD_INPUT


def plain(text: object) -> str:
    """One line that a terminal only displays: control characters become visible escapes."""
    return printable(str(text), limit=None)


def cause(error: BaseException) -> str:
    """The first line of a library's message, without an errno or a repeated file name."""
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return message.strip().partition("\n")[0] or type(error).__name__


def how_to_install(extra: str) -> str:
    """Names the extra's own packages, since no index has kvpeer."""
    from importlib.metadata import requires

    lines = (line.replace('"', "'").partition(";") for line in requires("kvpeer") or [])
    packages = [package.strip() for package, _, marker in lines if f"'{extra}'" in marker]
    return shlex.join(["pip", "install", *packages])


@contextmanager
def starting_node() -> Iterator[None]:
    """Around the making of a `Tier`, whose errors are the user's settings or the machine's."""
    try:
        yield
    except ValueError as error:
        raise BadInput(cause(error)) from None
    except (OSError, MemoryError, RuntimeError) as error:
        raise Failure(cause(error)) from None


def finish(
    report: Mapping[str, object], status: Status, summary: str, did_some: bool, as_json: bool
) -> NoReturn:
    """End a command whose report has a `reason` and a `detail`."""
    if as_json:
        print(json.dumps(report), flush=True)
    elif status != Status.FAILED:
        say(summary)
    if status == Status.FAILED:
        raise Failure(f"{report['reason']}: {report['detail']}" + f"; {summary}" * did_some)
    sys.exit(status)


def say(line: object) -> None:
    print(plain(line), flush=True)


def note(line: object) -> None:
    print(plain(line), file=sys.stderr, flush=True)


def say_beside(label: str, text: object) -> None:
    """On a terminal, a long text wraps between words, and stays clear of the label."""
    label, text = plain(label), plain(text)
    if sys.stdout.isatty():
        text = _wrap(text, _width() - len(label)).replace("\n", "\n" + " " * len(label))
    print(label + text, flush=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are never read as markup, and no word is broken.

    If the terminal is too narrow for that, each row becomes a paragraph.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    headings, *cells = ([plain(cell) for cell in row] for row in (headings, *rows))
    widths = _column_widths(list(zip(headings, *cells, strict=True)))
    if widths is None:
        for row in cells:
            say(row[0])
            for heading, cell in zip(headings[1:], row[1:], strict=True):
                say_beside(f"  {heading:<{max(map(len, headings[1:]))}}  ", cell)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in map(_wrap, headings, widths):
        table.add_column(Text(heading), overflow="fold")
    for row in cells:
        table.add_row(*map(Text, map(_wrap, row, widths)))
    Console(width=_width(), height=1).print(table)  # On a dumb terminal, rich needs both or none.


def _column_widths(columns: list[tuple[str, ...]]) -> list[int] | None:
    """Headings wrap first, and then the cells with the most to give. None if nothing fits."""
    room = _width() - _COLUMN_GAP * (len(columns) - 1)
    words = [max(map(len, " ".join(column).split()), default=0) for column in columns]
    if sum(words) > room:
        return None
    widths = [min(room, max(map(len, column))) for column in columns]
    cells = [
        max([word, *map(len, column[1:])]) for word, column in zip(words, columns, strict=True)
    ]
    for floors in (cells, words):
        while sum(widths) > room and max(slack := list(map(operator.sub, widths, floors))) > 0:
            widths[slack.index(max(slack))] -= 1
    return widths


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(text, max(width, 1), break_long_words=False, break_on_hyphens=False)


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _FILE_WIDTH


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the count so far. Draws only when stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _count: None
        return

    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    title = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    terminal = Console(stderr=True)
    with Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(plain(label), total=total)
        yield lambda count: progress.update(task, completed=count)
