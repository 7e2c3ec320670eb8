"""Staying attached: to the node that is there now, and to each that takes its place.

Each run of a node has memory of its own, so a slot that one gave out cannot reach the next one's
blocks. That memory is mapped at the same address as the last, so an array that a caller has kept
stays good. It is therefore not mapped until every slot of the old node's has been let go.
"""

import mmap
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from p2p import Layout, Reason
from p2p.interface import Cause, Promise, logger, printable
from tiering.host import messages as m
from tiering.host.channel import PACKET_BYTES, Channel, new_socket
from tiering.host.connection import NodeConnection
from transports import forks, pages
from transports.descriptors import name_of

RETRY_S = 0.1  # Looking for a node costs a few microseconds.
REFUSED_RETRY_S = 1.0  # Each try costs the node a thread.
WELCOME_S = 5.0  # A node may have to make room for a new size of block.
# Addresses set aside, so that a larger pool can follow a smaller. They cost no memory.
RESERVED_BYTES = 1 << 40


class View:
    """The node's pool in this process."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._range: mmap.mmap | None = None
        self.memory: NDArray[np.uint8] = np.empty((0, block_bytes), np.uint8)

    def map(self, fd: int, welcome: m.Welcome) -> None:
        num_slots = welcome.num_slots
        size = num_slots * self._block_bytes
        if self._range is None:
            try:
                self._range = mmap.mmap(-1, max(size, RESERVED_BYTES), flags=pages.SCRATCH)
            except OSError:  # Strict overcommit, or a limit on addresses.
                self._range = mmap.mmap(fd, size)
            forks.make_private_in_children(self._range)
        if size > len(self._range):
            raise ValueError("the node's pool has grown too much to be mapped: restart this engine")
        start, access = pages.address_of(memoryview(self._range)), mmap.PROT_READ | mmap.PROT_WRITE
        if pages.libc.mmap(start, size, access, mmap.MAP_SHARED | pages.MAP_FIXED, fd, 0) == -1:
            raise OSError("cannot map the node's pool")
        self.memory = np.frombuffer(self._range, np.uint8, size).reshape(num_slots, -1)

    def unmap(self) -> None:
        """From now on, a write through any array that a caller has kept goes nowhere."""
        if self._range is not None and self.memory.size:
            pages.blank(pages.address_of(memoryview(self._range)), self.memory.size)


class Attachment:
    def __init__(
        self,
        path: str | os.PathLike[str],
        hello: m.Attach,
        map: Callable[[int, m.Welcome], None],
        unmap: Callable[[], None],
    ) -> None:
        """Raises `ValueError` for a wrong setting. Otherwise it attaches as soon as it can."""
        self._path = str(Path(path).expanduser())
        self.hello, self._map, self._unmap = hello, map, unmap
        self.process = forks.OwningProcess()
        self.connection: NodeConnection | None = None  # The latest, which may be in trouble.
        self.mismatch: Cause | None = None  # While a node runs that it cannot speak to.
        self._restating = threading.Lock()
        self._closing = threading.Event()
        self._first_try: Promise[str] = Promise()
        if hello.is_worker:  # Its engine may start after it, and is the one to be refused.
            self._tried("")
        self._thread = threading.Thread(target=self._run, name="kvpeer-attachment", daemon=True)
        self._thread.start()
        with suppress(TimeoutError):
            if problem := self._first_try.wait(WELCOME_S):
                self.close()
                raise ValueError(problem)

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def restate(self, layout: Layout) -> None:
        """Only its weights may change."""
        with self._restating:
            self.hello.layout = layout
            if self.connection:
                self.connection.post(m.NameWeights(0, layout.weights))

    def close(self) -> None:
        """Blocks and reservations that are still open stay good, and it detaches after the last."""
        self._closing.set()
        if connection := self.connection:
            connection.interrupt()
        while self._thread.is_alive() and not (connection and connection.holds_slots):
            self._thread.join(RETRY_S)

    def _run(self) -> None:
        said = None
        while not self._closing.is_set():
            problem, pause_s = "", RETRY_S
            try:
                self._connect()
            except (_TurnedAway, msgspec.DecodeError) as error:
                why = f"the node at {self._path} did not take this engine: {printable(str(error))}"
                self.mismatch = Cause(Reason.INCOMPATIBLE, why)
                news, pause_s = f"{why}; prompts are recomputed until it does", REFUSED_RETRY_S
            except (FileNotFoundError, ConnectionError, BlockingIOError, TimeoutError, EOFError):
                self.mismatch = None
                news = f"no node answers at {self._path}, so prompts are recomputed until one does"
            except Exception as error:  # Mapping can run an engine's own code.
                news = problem = f"cannot attach at {self._path}: {printable(str(error), 2000)}"
                pause_s = REFUSED_RETRY_S
            else:
                if said:
                    logger.info("attached to the node at %s", self._path)
                self._tried("")
                self._stay()
                said = None
                continue
            if news != said and not (problem and not self._first_try.is_set):
                logger.warning("%s", said := news)
            self._tried(problem)
            self._closing.wait(pause_s)

    def _tried(self, problem: str) -> None:
        if not self._first_try.is_set:
            self._first_try.set(problem)

    def _connect(self) -> None:
        with ExitStack() as on_error, ExitStack() as always:
            with forks.held_off():
                calls = Channel(on_error.enter_context(new_socket()))
                forks.keep_from_children(
                    calls, {calls.socket.fileno(): name_of(calls.socket.fileno())}
                )
            on_error.callback(forks.forget, calls)
            calls.socket.settimeout(RETRY_S)
            calls.socket.connect(self._path)
            stated = self.hello.layout
            calls.send(m.encode(self.hello))
            packet, fds = self._await_greeting(calls.socket)
            for fd in fds:
                always.callback(os.close, fd)
            calls.socket.settimeout(None)
            greeting = m.read_greeting(packet[1:])
            if isinstance(greeting, m.Refusal):
                raise (ValueError if greeting.is_wrong_setting else _TurnedAway)(greeting.problem)
            if len(fds) != 2:
                raise OSError("this process is out of file descriptors")
            self._map(fds[0], greeting)
            on_error.callback(self._unmap)
            if self.hello.is_worker:
                calls.send(m.encode(m.Mapped(0)))
            events = Channel(socket.socket(fileno=os.dup(fds[1])))
            connection = NodeConnection(calls, events, greeting)
            with self._restating:
                if self.hello.layout is not stated:
                    connection.post(m.NameWeights(0, self.hello.layout.weights))
                self.connection, self.mismatch = connection, None
            on_error.pop_all()

    def _await_greeting(self, connection: socket.socket) -> tuple[bytes, list[int]]:
        while not self._closing.is_set():
            with suppress(TimeoutError):
                packet, fds, _, _ = socket.recv_fds(connection, PACKET_BYTES, 2)
                if not packet:
                    raise _TurnedAway(
                        "it hung up, so it is stopping, is full or runs another release"
                    )
                for fd in fds:
                    os.set_inheritable(fd, False)
                return packet, fds
        raise EOFError

    def _stay(self) -> None:
        connection = self.connection
        assert connection is not None
        if self._closing.is_set():
            connection.interrupt()
        connection.listen()
        while connection.holds_slots:
            time.sleep(RETRY_S)
        self._unmap()
        connection.close()
        self._closing.wait(RETRY_S)


class _TurnedAway(Exception):
    pass
