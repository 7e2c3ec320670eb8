"""The handle that a load's caller holds."""

import asyncio
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Self

from p2p.interface import CANCELLED, Driver
from tiering.loading.job import Job
from tiering.results import LoadResult
from tiering.store.pool import Lease, Pool


class Load:
    """An asynchronous load. Its blocks stay pinned until it is released, or dropped."""

    def __init__(self, driver: Driver, job: Job, pool: Pool, lease: Lease) -> None:
        self._driver, self._job, self._pool, self._lease = driver, job, pool, lease
        self._let_go = weakref.finalize(self, _let_go, driver, job, pool)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __await__(self) -> Generator[Any, None, LoadResult]:
        self._pool.home.require()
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
        return self._job.fetched

    def done(self) -> bool:
        self._pool.home.require()
        return self._job.result.is_kept

    def result(self, timeout: float | None = None) -> LoadResult:
        """Wait for the result. A failed load is a result too; only `timeout` raises."""
        if not self.done() and timeout != 0:
            refuse_to_wait_on(self._driver, "wait for another load")
        return self._job.result.wait(timeout)

    def add_done_callback(self, callback: Callable[[LoadResult], object]) -> None:
        """The callback may run on the tier's own thread, so it must not wait."""
        self._pool.home.require()
        self._job.result.then(callback)

    def cancel(self) -> None:
        """End the load soon, keeping the prefix that has arrived."""
        if not self.done():
            self._driver.call(partial(self._job.end, CANCELLED))

    def wait_until_retired(self, timeout: float | None = None) -> bool:
        """Wait until it has a result and none of its slots is in quarantine."""
        self._pool.home.require()
        if not self._job.retired.is_kept and timeout != 0:
            refuse_to_wait_on(self._driver, "wait for a load to retire")
        with suppress(TimeoutError):
            self._job.retired.wait(timeout)
        return self._job.retired.is_kept

    def release(self) -> None:
        """Cancel it if it is still running, and let its blocks be evicted."""
        if not self._pool.home.is_here:
            return
        if self.done():
            self._pool.unpin(self._lease)
        else:
            self._driver.call(partial(self._job.end, CANCELLED), self._job.let_go)
        self._let_go.detach()  # Last, so that it still runs if the above is interrupted.


def refuse_to_wait_on(driver: Driver, what: str) -> None:
    if driver.is_current_thread:
        raise RuntimeError(f"a done-callback runs on the tier's own thread, and cannot {what}")


def _let_go(driver: Driver, job: Job, pool: Pool) -> None:
    if pool.home.is_here:
        driver.call(job.let_go)
