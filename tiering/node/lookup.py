"""A lookup of everywhere at once. It is a load that stops where it would ask for slots."""

from collections.abc import Callable, Sequence

from p2p import Reason
from p2p.interface import COMPLETE
from tiering.loading.request import LoadRequest
from tiering.loading.transfer import Transfer
from tiering.node.model import ModelCache
from tiering.results import LoadResult, LookupResult


class FleetLookup:
    """The `Sink` of such a load. It pins nothing, and has no slots."""

    is_late = True

    def __init__(self, model: ModelCache, request: LoadRequest) -> None:
        self._pool, self._loader = model.pool, model.peering.loader
        self._found: set[bytes] = set()
        self.incoming: dict[bytes, Transfer] = {}
        self._job = model.new_job(request, self)

    def start(self, on_done: Callable[[LookupResult], None]) -> None:
        def answer(result: LoadResult) -> None:
            # A member that could not be asked is no failure, since a load would do without it too.
            cause = (result.reason, result.detail) if result.reason in _UNANSWERED else COMPLETE
            found = self._found if cause is COMPLETE else set()
            on_done(LookupResult(list(map(found.__contains__, self._job.request.keys)), *cause))

        self._job.result.then(answer)
        if self._loader.accept(self._job, None):
            self._job.run()

    def has_spare(self, count: int) -> bool:
        return False

    def pin(self, keys: Sequence[bytes]) -> list[bool]:
        is_here = [slot is not None for slot in self._pool.find(keys)]
        self._found.update(key for key, here in zip(keys, is_here, strict=True) if here)
        return is_here

    def pin_leading(self, keys: Sequence[bytes]) -> int:
        return 0

    def reserve(self, keys: list[bytes], parents: list[bytes | None]) -> None:
        return None

    def ask_for_slots(self, keys: list[bytes], on_answer: Callable[[], None]) -> None:
        self._found.update(keys)
        self._job.end(COMPLETE)

    def load_ended(self) -> None:
        pass

    def release(self) -> bool:
        return True


_UNANSWERED = (Reason.CANCELLED, Reason.TIMEOUT, Reason.OVERLOADED, Reason.TOO_LARGE)
