"""Work that nothing should wait for until it wants the result."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a daemon thread, so that work which hangs delays neither other work nor the exit."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(work())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=run, name="kvpeer-background", daemon=True).start()
    return answer
