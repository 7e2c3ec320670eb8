"""Every load that a node is running, and its account of those that have ended."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable

from p2p import Reason
from p2p.interface import CANCELLED, LOAD_SECONDS_BOUNDS, Cause, Core, Failure
from tiering.loading.gain import Tally
from tiering.loading.job import Job, JobState
from tiering.loading.request import LoadRequest, Purpose, too_large
from tiering.loading.sink import Sink
from tiering.loading.sources import Sources
from tiering.results import LoadResult

MAX_LOADS = 4096  # Four times the largest batch that engines run by default.
FAILURES_KEPT = 16  # A screenful, for `kvpeer status`.
_ROUTINE = (Reason.COMPLETE, Reason.MISS, Reason.CANCELLED)


class Loader:
    """Lives on the driver's thread, but for `new_job`."""

    def __init__(self, core: Core) -> None:
        self._core, self._context = core, core.context
        self.on_result: Callable[[LoadResult], None] = lambda result: None
        self._on_end = self._ended  # Made once. Each object that a load has lengthens a collection.
        self._jobs: dict[Job, None] = {}
        self.tally = Tally()
        self.reasons: Counter[str] = Counter()
        self.buckets = [0] * (len(LOAD_SECONDS_BOUNDS) + 1)
        self.total_s = 0.0
        self._failures: deque[tuple[float, LoadResult]] = deque(maxlen=FAILURES_KEPT)

    def __len__(self) -> int:
        return len(self._jobs)

    def sources_in_use(self) -> set[Sources]:
        return {job.sources for job in self._jobs}

    def new_job(self, sources: Sources, request: LoadRequest, sink: Sink) -> Job:
        return Job(sources, request, sink, self._on_end)

    def accept(self, job: Job, num_slots: int | None, queued: int = 0) -> bool:
        """Start its clock, or end it at once. `queued` of the jobs are not running yet."""
        if problem := too_large(len(job.request.keys), num_slots, self._context.settings):
            job.end(Cause(Reason.TOO_LARGE, problem))
        elif len(self._jobs) - queued >= MAX_LOADS:
            job.end(Cause(Reason.OVERLOADED, f"{MAX_LOADS} loads are running"))
        elif job.state is JobState.QUEUED:
            self._jobs[job] = None
            job.start_clock()
        return job in self._jobs

    def cancel_all(self) -> None:
        for job in list(self._jobs):
            job.end(CANCELLED)

    def failures(self) -> list[Failure]:
        now = self._context.now
        return [Failure(now - at, load.reason.value, load.detail) for at, load in self._failures]

    def _ended(self, job: Job, result: LoadResult) -> None:
        self._jobs.pop(job, None)
        if job.request.purpose is not Purpose.ENGINE:
            return
        if job.request.claim:
            self._core.release(job.request.claim)
        if job.request.is_counted:
            job.sources.tally.add_load(result, job.request.tokens_per_key)
        self.reasons[result.reason.value] += 1
        self.buckets[bisect_left(LOAD_SECONDS_BOUNDS, result.seconds)] += 1
        self.total_s += result.seconds
        if result.reason not in _ROUTINE:
            self._failures.append((self._context.now, result))
            self._context.warn(f"a load ended with {result.reason}", result.detail)
        self.on_result(result)
