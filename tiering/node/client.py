"""What an engine asks of a node, whether that is in its own process or is its host's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from p2p import Layout, Settings, Status
from tiering.loading.gain import Reuse
from tiering.moving.mover import Moved
from tiering.node.load import Load, LoadOrder
from tiering.node.offer import Offer, Remote
from tiering.results import LookupResult
from tiering.store.index import Parents
from transports.forks import OwningProcess

AnyLease = TypeVar("AnyLease")


class Client(ABC, Generic[AnyLease]):
    """`Tier` checks the arguments, and it and `Pool` say what these do. Keys have no model's id."""

    process: OwningProcess
    layout: Layout
    settings: Settings
    address: str
    memory: NDArray[np.uint8]
    is_closed = False

    @property
    @abstractmethod
    def is_on_own_thread(self) -> bool:
        """Whether the caller is on the thread that gives results."""

    # Slots

    @abstractmethod
    def lease(self) -> AnyLease: ...

    @abstractmethod
    def find(self, keys: Sequence[bytes]) -> list[int | None]: ...

    @abstractmethod
    def pin(self, lease: AnyLease, keys: Sequence[bytes]) -> list[int | None]: ...

    @abstractmethod
    def pin_leading(self, lease: AnyLease, keys: Sequence[bytes]) -> list[int]: ...

    @abstractmethod
    def take(self, lease: AnyLease, count: int) -> list[int]: ...

    @abstractmethod
    def commit(
        self,
        lease: AnyLease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        tenant: int,
    ) -> None: ...

    @abstractmethod
    def release(self, lease: AnyLease) -> None: ...

    # Peers

    @abstractmethod
    def load(self, order: LoadOrder, groups: int = 1) -> Load: ...

    @abstractmethod
    def look_up(
        self,
        keys: list[bytes],
        peer: str | None,
        fleet: bool,
        answer: Callable[[LookupResult], None],
    ) -> None: ...

    @abstractmethod
    def offer(self, id: str, will_end: bool) -> Offer: ...

    @abstractmethod
    def release_offer(self, remote: Remote) -> None: ...

    # The engine as a whole

    @abstractmethod
    def record_prefill(self, tokens: int, seconds: float) -> None: ...

    @abstractmethod
    def record_reuse(self, reuse: Reuse) -> None: ...

    @abstractmethod
    def name_weights(self, weights: str) -> None: ...

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def evacuate(self, timeout_s: float) -> Moved:
        """A node that outlives this engine has no need to."""
        return Moved()
