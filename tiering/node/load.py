"""The handle that a load's caller holds."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from msgspec import Meta, Struct

from p2p.interface import LONGEST_S, MAX_KEY_BYTES, MAX_KEYS, Number, Promise
from tiering.node.offer import Remote
from tiering.results import LoadResult

if TYPE_CHECKING:
    from tiering.node.client import Client

T = TypeVar("T")
Key = Annotated[bytes, Meta(max_length=MAX_KEY_BYTES)]
Keys = Annotated[list[Key], Meta(max_length=MAX_KEYS)]
Name = Annotated[str, Meta(max_length=512)]


class LoadOrder(Struct, array_like=True):
    """A load's arguments. The bounds check those that come over the host's socket."""

    keys: Keys
    timeout_s: Annotated[float, Meta(ge=0, le=LONGEST_S)]
    skip_missing: bool = False
    after: Key | None = None
    counted: bool = True
    hints: Annotated[list[Name], Meta(max_length=1024)] = []
    remote: Remote | None = None  # For a hand-off.
    in_turn: bool = False
    tenant: Number = 0


class Load(ABC):
    """An asynchronous load. Its blocks stay pinned until it is released, or dropped."""

    def __init__(
        self,
        client: "Client[Any]",
        groups: int,
        ended: Promise[LoadResult],
        retired: Promise[None],
    ) -> None:
        """Each of the caller's blocks takes a slot for each of its `groups` of heads."""
        self._client, self._groups = client, groups
        self.ended, self.retired = ended, retired  # These count slots, and are not for users.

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
        self._client.process.require_current()
        return self._fetched() // self._groups

    def done(self) -> bool:
        self._client.process.require_current()
        return self.ended.is_set

    def result(self, timeout: float | None = None) -> LoadResult:
        """Wait for the result. A failed load is a result too; only `timeout` raises."""
        if not self.done() and timeout != 0:
            refuse_to_wait(self._client.is_on_own_thread, "wait for another load")
        return self.ended.wait(timeout).in_blocks(self._groups)

    def add_done_callback(self, callback: Callable[[LoadResult], object]) -> None:
        """The callback may run on the tier's own thread, so it must not wait."""
        self._client.process.require_current()
        groups = self._groups  # The callback must not keep a load that has been dropped.
        self.ended.then(lambda result: callback(result.in_blocks(groups)))

    def cancel(self) -> None:
        """End the load soon, keeping the prefix that has arrived."""
        if not self.done():
            self._cancel()

    def wait_until_retired(self, timeout: float | None = None) -> bool:
        """Wait until it has a result and none of its slots is in quarantine."""
        self._client.process.require_current()
        if not self.retired.is_set and timeout != 0:
            refuse_to_wait(self._client.is_on_own_thread, "wait for a load to retire")
        with suppress(TimeoutError):
            self.retired.wait(timeout)
        return self.retired.is_set

    def release(self) -> None:
        """Cancel it if it is still running, and let its blocks be evicted."""
        if self._client.process.is_current:
            self._release()

    @abstractmethod
    def _fetched(self) -> int: ...

    @abstractmethod
    def _cancel(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...


class LookupFuture(Future[T]):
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
