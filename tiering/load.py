"""One load: its state on the driver's thread, and the handle that its caller holds."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Self

from p2p.core.requests import Claim
from tiering.policy import Wager
from tiering.results import LoadResult
from tiering.search import Search

if TYPE_CHECKING:
    from tiering.loader import Loader
    from tiering.transfer import Transfer


@dataclass(eq=False)
class LoadState:
    keys: list[bytes]
    started_at: float
    deadline_at: float
    hints: Sequence[str] = ()
    claim: Claim | None = None  # Set for a hand-off.
    in_turn: bool = False
    result: Future[LoadResult] = field(default_factory=Future)
    retired: threading.Event = field(default_factory=threading.Event)
    pins: dict[bytes, int] = field(default_factory=dict)
    # The keys that are not here yet, in order, each with its position in the search.
    missing: dict[bytes, int] = field(default_factory=dict)
    parents: dict[bytes, bytes | None] = field(default_factory=dict)
    transfers: list["Transfer"] = field(default_factory=list)  # Its own, and those it shares.
    search: Search | None = None  # None until it is admitted.
    wager: Wager | None = None
    fetched: int = 0
    is_held: bool = True  # Its caller still wants the blocks pinned.


class Load:
    """An asynchronous load. Its blocks stay pinned until it is released, or dropped."""

    def __init__(self, loader: "Loader", state: LoadState) -> None:
        self._loader, self._state = loader, state
        self._let_go = weakref.finalize(self, loader.call, partial(loader.let_go, state))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def progress(self) -> int:
        """Blocks that have arrived so far."""
        return self._state.fetched

    def done(self) -> bool:
        return self._state.result.done()

    def result(self, timeout: float | None = None) -> LoadResult:
        """Wait for the result. A failed load is a result too; only `timeout` raises."""
        return self._state.result.result(timeout)

    def add_done_callback(self, callback: Callable[[LoadResult], object]) -> None:
        """The callback may run on the tier's own thread, so it must not wait."""
        self._state.result.add_done_callback(lambda future: callback(future.result()))

    def cancel(self) -> None:
        """End the load soon, keeping the prefix that has arrived."""
        if not self.done():
            self._loader.call(partial(self._loader.cancel, self._state))

    def wait_until_retired(self, timeout: float | None = None) -> bool:
        """Wait until it has a result and none of its slots is in quarantine."""
        return self._state.retired.wait(timeout)

    def release(self) -> None:
        """Cancel it if it is still running, and let its blocks be evicted."""
        self.cancel()
        self._let_go()
