"""The handle that a load's caller holds."""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from p2p.interface import Promise
from tiering.results import LoadResult
from transports.forks import Home

T = TypeVar("T")


class Order(NamedTuple):
    """A load's arguments, once they have been checked."""

    keys: list[bytes]
    timeout_s: float
    hints: list[str]
    skip_missing: bool
    after: bytes | None
    counted: bool


class Progress(Protocol):
    """A load in this process, or in the host's node. Dropping this lets its blocks go."""

    home: Home
    result: Promise[LoadResult]
    retired: Promise[None]

    @property
    def fetched(self) -> int: ...

    @property
    def is_on_own_thread(self) -> bool:
        """Whether the caller is on the thread that gives the result."""

    def cancel(self) -> None: ...

    def release(self) -> None: ...


class Load:
    """An asynchronous load. Its blocks stay pinned until it is released, or dropped."""

    def __init__(self, progress: Progress, groups: int = 1) -> None:
        """Each of the caller's blocks takes a slot for each of its `groups` of heads."""
        self._progress, self._groups = progress, groups

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __await__(self) -> Generator[Any, None, LoadResult]:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def tell(_: LoadResult) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(arrived.set)

        self.add_done_callback(tell)
        yield from arrived.wait().__await__()
        return self.result()

    @property
    def progress(self) -> int:
        """Blocks that have arrived so far."""
        self._progress.home.require()
        return self._progress.fetched // self._groups

    def done(self) -> bool:
        self._progress.home.require()
        return self._progress.result.is_kept

    def result(self, timeout: float | None = None) -> LoadResult:
        """Wait for the result. A failed load is a result too; only `timeout` raises."""
        if not self.done() and timeout != 0:
            refuse_to_wait(self._progress.is_on_own_thread, "wait for another load")
        return self._progress.result.wait(timeout).in_blocks(self._groups)

    def add_done_callback(self, callback: Callable[[LoadResult], object]) -> None:
        """The callback may run on the tier's own thread, so it must not wait."""
        self._progress.home.require()
        groups = self._groups  # The callback must not keep a load that has been dropped.
        self._progress.result.then(lambda result: callback(result.in_blocks(groups)))

    def cancel(self) -> None:
        """End the load soon, keeping the prefix that has arrived."""
        if not self.done():
            self._progress.cancel()

    def wait_until_retired(self, timeout: float | None = None) -> bool:
        """Wait until it has a result and none of its slots is in quarantine."""
        progress = self._progress
        progress.home.require()
        if not progress.retired.is_kept and timeout != 0:
            refuse_to_wait(progress.is_on_own_thread, "wait for a load to retire")
        with suppress(TimeoutError):
            progress.retired.wait(timeout)
        return progress.retired.is_kept

    def release(self) -> None:
        """Cancel it if it is still running, and let its blocks be evicted."""
        if self._progress.home.is_here:
            self._progress.release()


class Answer(Future[T]):
    """A future that cannot be cancelled, and that the thread which fulfils it cannot wait for."""

    def __init__(self, is_on_own_thread: Callable[[], bool]) -> None:
        super().__init__()
        self._is_on_own_thread = is_on_own_thread
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> T:
        refuse_to_wait(self._is_on_own_thread() and not self.done(), "wait for a lookup")
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> None:
        self.result(timeout)  # A failure is a result with a reason.


def refuse_to_wait(is_on_own_thread: bool, what: str) -> None:
    if is_on_own_thread:
        raise RuntimeError(f"a done-callback runs on the tier's own thread, and cannot {what}")
