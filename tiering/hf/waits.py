"""Work that waits for a tier, written once as a generator and run with or without an event loop."""

import asyncio
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class Pending(Protocol):
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


Wait = tuple[Pending, float | None]  # What to wait for, and for how many seconds at most.
Steps = Generator[Wait, None, T]


@dataclass
class _Done(Generic[T]):
    value: T


def run(steps: Steps[T]) -> T:
    with closing(steps):
        while not isinstance(wait := _advance(steps), _Done):
            _block(*wait)
    return wait.value


async def run_async(steps: Steps[T]) -> T:
    """Hashing and copying run on a thread, and waiting needs none."""
    try:
        while not isinstance(wait := await asyncio.to_thread(_advance, steps), _Done):
            await _suspend(*wait)
    finally:
        with suppress(ValueError):  # Cancelled in a step: it closes when the thread drops it.
            steps.close()
    return wait.value


def _advance(steps: Steps[T]) -> Wait | _Done[T]:
    try:
        return next(steps)
    except StopIteration as stop:
        return _Done(stop.value)


def _block(pending: Pending, timeout_s: float | None) -> None:
    done = threading.Event()
    pending.add_done_callback(lambda _: done.set())
    done.wait(timeout_s)


async def _suspend(pending: Pending, timeout_s: float | None) -> None:
    done, loop = asyncio.Event(), asyncio.get_running_loop()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    pending.add_done_callback(wake)
    with suppress(TimeoutError):
        await asyncio.wait_for(done.wait(), timeout_s)
