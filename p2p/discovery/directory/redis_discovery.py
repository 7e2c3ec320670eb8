"""Runs a `Directory` on threads, so that no caller ever waits for Redis.

One thread keeps the lease and the entries up to date, and one searches. No socket timeout bounds
a server that trickles, so a third, which does no I/O, answers whatever the second is late for.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from queue import SimpleQueue

from p2p.discovery.contract import Discovery, Reply
from p2p.discovery.directory.database import WHOLE_ROSTER, DatabaseError, is_address
from p2p.discovery.directory.directory import BATCH_EVERY_S, HEARTBEAT_S, Directory
from p2p.discovery.directory.publisher import HeldKeys
from p2p.discovery.directory.redis_database import SOCKET_TIMEOUT_S, RedisDatabase
from transports.log import logger

PATIENCE_S = 0.1  # Many round trips to a healthy server, and little beside a prefill.
STARTUP_PATIENCE_S = 1.0  # Until the first heartbeat there are no known peers to fall back on.
RETRY_S = 0.25  # Notices a recovery soon, and adds little to a struggling server's load.
MAX_QUESTIONS = 1024  # A search takes about 1 ms, so any more would be answered too late.
MAX_NOTES = 1 << 16  # They pile up only while a tick hangs. A sweep makes good a dropped store.


class _Asked:
    """One call of `candidates`. The first answer counts."""

    def __init__(self, keys: Sequence[bytes], reply: Reply, patience_s: float) -> None:
        self.keys = tuple(keys)
        self.patience_s = patience_s
        self.due_at = time.monotonic() + patience_s
        self.answered = threading.Event()
        self._reply = reply
        self._first = threading.Lock()

    def answer(self, peers: list[str]) -> None:
        if self._first.acquire(blocking=False):
            self.answered.set()
            try:
                self._reply(peers)
            except Exception:
                logger.exception("a caller failed to take its candidates")


class RedisDiscovery(Discovery):
    def __init__(self, database: RedisDatabase, address: str, held_keys: HeldKeys | None) -> None:
        self._database = database
        self._directory = Directory(database, address, held_keys)
        self._notes: deque[tuple[tuple[bytes, ...], bool]] = deque(maxlen=MAX_NOTES)
        self._to_search: SimpleQueue[_Asked | None] = SimpleQueue()
        self._to_watch: SimpleQueue[_Asked | None] = SimpleQueue()
        self._asking = threading.Lock()  # No question may be queued behind `close`'s None.
        self._patience_s = STARTUP_PATIENCE_S
        self._bypass_from = inf  # From this time on, callers get the known peers at once.
        self._closed = threading.Event()
        self._has_ticked = threading.Event()
        self._roster: list[str] = []  # As last read, for when the database is away.
        self._threads = [
            threading.Thread(target=loop, name=f"kvpeer-directory-{job}", daemon=True)
            for job, loop in [
                ("keep", self._keep),
                ("search", self._search),
                ("watch", self._watch),
            ]
        ]
        for thread in self._threads:
            thread.start()

    def candidates(self, keys: Sequence[bytes], reply: Reply) -> None:
        with self._asking:
            bypass = self._closed.is_set() or time.monotonic() >= self._bypass_from
            if not bypass and self._to_search.qsize() < MAX_QUESTIONS:
                question = _Asked(keys, reply, self._patience_s)
                self._to_search.put(question)
                self._to_watch.put(question)
                return
        reply(self.members())

    def members(self) -> list[str]:
        return self._directory.known()

    def roster(self) -> list[str]:
        self._join()
        with suppress(DatabaseError):
            names = list(filter(is_address, self._database.sample(WHOLE_ROSTER)))
            self._roster = self._database.leased(names)
        return self._roster

    def stored(self, keys: Sequence[bytes]) -> None:
        self._notes.append((tuple(keys), True))

    def evicted(self, keys: Sequence[bytes]) -> None:
        self._notes.append((tuple(keys), False))

    def close(self) -> None:
        with self._asking:
            self._closed.set()
        self._to_search.put(None)
        self._to_watch.put(None)
        give_up_at = time.monotonic() + 2 * SOCKET_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0, give_up_at - time.monotonic()))
        self._database.close()

    def _join(self) -> None:
        """Peers admit only those that hold a lease, so this node takes its own before it dials."""
        self._has_ticked.wait(STARTUP_PATIENCE_S)

    def _keep(self) -> None:
        due_at = -inf
        failing = False
        while not self._closed.is_set():
            now = time.monotonic()
            if self._take_notes(now) and not failing:
                due_at = now
            if now >= due_at:
                due_at, failing = self._tick(now, failing)
                self._patience_s = PATIENCE_S
                self._has_ticked.set()
            self._closed.wait(BATCH_EVERY_S)
        if not failing:
            with suppress(DatabaseError):
                self._directory.leave()

    def _take_notes(self, now: float) -> int:
        count = len(self._notes)
        for _ in range(count):
            self._directory.note(*self._notes.popleft(), now)
        return count

    def _tick(self, now: float, was_failing: bool) -> tuple[float, bool]:
        """When to tick next, and whether this one failed. An outage is logged once."""
        try:
            due_at = self._directory.tick(now)
        except Exception as error:  # `held_keys` may fail too, and the lease must outlive that.
            if not was_failing:
                logger.warning("cannot update the directory at %s: %s", self._database.name, error)
            return time.monotonic() + HEARTBEAT_S, True
        if was_failing:
            logger.info("the directory at %s is back", self._database.name)
        return due_at, False

    def _search(self) -> None:
        while question := self._to_search.get():
            self._join()
            if question.answered.is_set():
                continue
            self._bypass_from = time.monotonic() + question.patience_s
            # After a failed or slow search, repeat it with nobody waiting until it is quick again.
            while not self._answer_in_time(question) and not self._closed.wait(RETRY_S):
                pass
            self._bypass_from = inf

    def _answer_in_time(self, question: _Asked) -> bool:
        started_at = time.monotonic()
        try:
            peers = self._directory.candidates(question.keys, started_at)
        except Exception as error:  # Whatever failed, this thread must go on.
            if self._bypass_from != -inf and not self._closed.is_set():
                logger.warning("cannot search the directory at %s: %s", self._database.name, error)
            self._bypass_from = -inf
            question.answer(self.members())
            return False
        in_time = time.monotonic() - started_at < question.patience_s
        question.answer(peers)
        return in_time

    def _watch(self) -> None:
        while question := self._to_watch.get():
            if not question.answered.wait(question.due_at - time.monotonic()):
                question.answer(self.members())
