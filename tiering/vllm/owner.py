"""vLLM's pool as the node sees it. Lives on the driver's thread, and never takes vLLM's lock."""

from collections.abc import Callable

from p2p.core.effects import Find
from p2p.core.requests import Claim, Fetch
from p2p.core.status import Status
from tiering.fleet import Fleet
from tiering.vllm.lender import Lender
from tiering.vllm.tasks import Job, Survey, Task


class Owner:
    def __init__(self, fleet: Fleet, lender: Lender) -> None:
        self._fleet, self._lender = fleet, lender
        self._tasks: list[Task] = []
        self.latest: Status | None = None  # For the engine, which must not wait for one.

    def start(self, task: Task) -> None:
        self._tasks.append(task)
        task.start()

    def reset(self, on_done: Callable[[], None]) -> None:
        for task in self._loads():
            task.cancel()
        self._fleet.node.reset(on_done)

    def find(self, request: Find) -> None:
        self._lender.finds.append(request)

    def accept_push(self, claim: Claim, keys: list[bytes]) -> Fetch | None:
        return None  # Only vLLM gives out slots.

    def status(self) -> Status:
        tables = {"loads": len(self._loads()), "engine_lookups": len(self._lender)}
        return self._fleet.status(self._lender.pins, None, tables)

    def sweep(self) -> None:
        self._tasks = [task for task in self._tasks if not task.is_over]
        for task in self._tasks:
            task.sweep()
        self.latest = self.status()

    def _loads(self) -> list[Task]:
        return [t for t in self._tasks if isinstance(t, Survey | Job) and not t.is_over]
