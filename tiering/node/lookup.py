"""Lookups of everywhere at once: whether a load would find some keys, and who holds them."""

from collections.abc import Callable, Sequence
from functools import partial

from p2p import Reason
from p2p.interface import COMPLETE, Cause, Probe, Promise
from tiering.loading.request import LoadRequest
from tiering.loading.transfer import Transfer
from tiering.node.model import ModelCache
from tiering.results import LoadResult, LookupResult


class FleetLookup:
    """The `Sink` of a load that stops where it would ask for slots. It pins nothing."""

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


def find_holders(
    model: ModelCache, keys: list[bytes], timeout_s: float
) -> Promise[dict[str, Sequence[int] | None]]:
    """A flag for each key, from this node and each member. One that cannot say gives None."""
    peering, disk, keys = model.peering, model.storage.disk, model.space.inward(keys)
    on_disk = disk.holds(keys) if disk else [False] * len(keys)
    own = [
        slot is not None or held for slot, held in zip(model.pool.find(keys), on_disk, strict=True)
    ]
    found: dict[str, Sequence[int] | None] = {peering.context.address: own}
    done: Promise[dict[str, Sequence[int] | None]] = Promise()
    deadline_at, waiting = peering.driver.now() + timeout_s, set[str]()

    def ask(members: list[str]) -> None:
        waiting.update(name for name in members if not peering.core.is_self(name))
        if not waiting:
            done.set(found)
        for name in list(waiting):
            peering.core.probe(Probe(model.space, name, keys, deadline_at, hear))

    def hear(probe: Probe, cause: Cause | None) -> None:
        if cause:
            lacks = bytes(len(keys)) if cause.reason is Reason.MISS else None
            if not peering.core.is_self(probe.peer):
                found[probe.peer] = probe.hits if cause.reason is Reason.COMPLETE else lacks
            waiting.remove(probe.peer)
            if not waiting:
                done.set(found)

    peering.begin(partial(model.sources.discover, keys, ask))
    return done


_UNANSWERED = (Reason.CANCELLED, Reason.TIMEOUT, Reason.OVERLOADED, Reason.TOO_LARGE)
