"""Threads for work that must stay off the driver's."""

import threading
import time
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue

from transports.log import logger


class Workers:
    """They start with the first job. They are daemons, since a disk or a resolver may hang."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._name, self._count = f"kvpeer-{name}", threads
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._puts = count()

    def __len__(self) -> int:
        """The jobs that no thread has taken yet."""
        return self._jobs.qsize()

    def put(self, job: Callable[[], object]) -> None:
        """Any thread may call it. One thread runs its jobs in order."""
        self._jobs.put(job)
        if next(self._puts) < self._count:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def close(self, wait_s: float | None = None) -> bool:
        """Finish the jobs so far. False if that takes too long."""
        self._puts = count(self._count)
        self._jobs.put(None)
        began_at = time.monotonic()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(None if wait_s is None else began_at + wait_s - time.monotonic())
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                logger.exception("internal error")
            del job  # Or it would keep its keys until the next one.
        self._jobs.put(None)  # For the next thread.
