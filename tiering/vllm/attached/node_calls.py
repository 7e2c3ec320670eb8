"""The scheduler's calls to the node. They run in order on one thread, so it need not wait."""

import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import TypeVar

from p2p.interface import logger
from tiering.host.attachment import WELCOME_S
from tiering.host.client import SocketClient
from tiering.host.connection import NodeConnection
from tiering.tier import Tier

T = TypeVar("T")

STEP_PATIENCE_S = 0.002  # For all of one step's calls. An idle node answers in a tenth of it.


class NodeCalls:
    def __init__(self, client: SocketClient, workers: int) -> None:
        self.client, self.tier, self._workers = client, Tier.over(client), workers
        self._thread = futures.ThreadPoolExecutor(1, "kvpeer-calls")
        self._patience_s = STEP_PATIENCE_S
        give_up_at = time.monotonic() + WELCOME_S
        while client.attachment.connection and not self.ready and time.monotonic() < give_up_at:
            time.sleep(STEP_PATIENCE_S)  # So that the first request finds the cache.

    @property
    def ready(self) -> NodeConnection | None:
        """The connection, while the node answers and every worker has mapped its pool."""
        connection = self.client.attachment.connection
        if connection and not connection.trouble and connection.workers >= self._workers:
            return connection
        return None

    def send(self, call: Callable[..., T], *arguments: object) -> "futures.Future[T]":
        try:
            future = self._thread.submit(call, *arguments)
        except RuntimeError:  # It has been closed.
            return futures.Future()
        future.add_done_callback(_report_bug)
        return future

    def ask(self, call: Callable[..., T], *arguments: object) -> T | None:
        """Its answer, if that comes within what is left of this step's patience."""
        began_at, future = time.monotonic(), self.send(call, *arguments)
        try:
            with suppress(TimeoutError):
                return future.result(max(self._patience_s, 0))
            return None
        finally:
            self._patience_s -= time.monotonic() - began_at

    def end_step(self) -> None:
        self._patience_s = STEP_PATIENCE_S

    def close(self) -> None:
        self._thread.shutdown()
        self.tier.close()


def _report_bug(future: "futures.Future[T]") -> None:
    if error := future.exception():
        logger.error("a call to the node failed", exc_info=error)
