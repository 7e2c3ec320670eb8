"""What every subcommand shows: results on stdout, the rest on stderr, and an exit status."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum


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
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def cause(error: BaseException) -> str:
    """The first line of a library's message, without an errno or a repeated file name."""
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return message.strip().partition("\n")[0] or type(error).__name__


@contextmanager
def starting_node() -> Iterator[None]:
    """Around the making of a `Tier`, whose errors are the user's settings or the machine's."""
    try:
        yield
    except ValueError as error:
        raise BadInput(cause(error)) from None
    except (OSError, MemoryError, RuntimeError) as error:
        raise Failure(cause(error)) from None


def say(line: object) -> None:
    print(plain(line), flush=True)


def note(line: object) -> None:
    print(plain(line), file=sys.stderr, flush=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose cells are never read as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(Text(plain(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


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
