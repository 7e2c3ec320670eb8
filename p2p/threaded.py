"""The driver on threads of its own, against the real clock."""

import math
import os
import secrets
import threading
import time
from collections.abc import Callable

from p2p.core.admin import Host
from p2p.core.settings import Settings
from p2p.driver import Driver
from p2p.workers import Workers
from transports import ControlLink, DataTransport
from transports.descriptors import room_for_peers

# One core sums about 7 GB/s, so eight keep up with a link of 400 Gbit/s.
CHECKSUM_THREADS = min(max(len(os.sched_getaffinity(0)), 2), 8)
AFTER_A_BUG_S = 0.001  # So that a bug that repeats does not take a whole core.


class ThreadedDriver(Driver):
    def __init__(
        self,
        link: ControlLink,
        transport: DataTransport,
        pool: memoryview,
        settings: Settings,
    ) -> None:
        super().__init__(link, transport, pool, settings, secrets.randbits(62))
        self.core.context.has_descriptors = lambda: room_for_peers(settings.num_threads) > 0
        self._is_running = True
        self._loop = _thread("driver", self._run)
        self._workers = Workers("checksums", CHECKSUM_THREADS)
        self._long_job: threading.Thread | None = None

    def now(self) -> float:
        return time.monotonic()

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._loop

    def in_background(self, job: Callable[[], None], urgent: bool) -> None:
        if urgent:
            self._workers.put(job)
        else:
            self._long_job = _thread("fence", job)
            self._long_job.start()

    def start(self, host: Host) -> None:
        super().start(host)
        self._loop.start()

    def close(self) -> None:
        self._is_running = False
        self.link.wake()
        if self._loop.is_alive():
            self._loop.join()
        self._workers.close()
        if self._long_job:
            self._long_job.join()
        super().close()

    def _run(self) -> None:
        while self._is_running:
            try:
                step_at = self.step()
            except Exception as error:  # Carrying on lets every other load end by its deadline.
                self.report_bug(error)
                step_at = self.now() + AFTER_A_BUG_S
            if (wait_s := step_at - self.now()) > 0:
                self.link.wait(None if wait_s == math.inf else wait_s)


def _thread(name: str, run: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=run, name=f"kvpeer-{name}", daemon=True)
