"""The floors: memcpy, and NIXL and ZMQ with no protocol over them."""

import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import zmq

from kvpeer import contents
from kvpeer.child import Child
from kvpeer.contents import Memory
from kvpeer.lab.bench.results import take_turns
from p2p import Settings
from p2p.core.server import pace
from transports import Endpoint
from transports.nixl.agent import Agent, Handle
from transports.nixl.options import AgentOptions

# More threads than cores can still win, since each one sleeps while it waits.
THREADS = sorted({1, 2, 4, min(os.cpu_count() or 1, 8), Settings().num_threads})
SLICE_BYTES = (2 << 20, 8 << 20, 32 << 20)  # From one that fits a core's cache to one that cannot.
OPEN_WRITES = 4  # For each thread, so that TCP stays full while one is being replaced.
POLL_S = 100e-6  # Spinning would take a core from the receiver.
HEAT_TURNS = 3  # The first may open connections and touch pages.
FINALISTS = 3  # The heat is noisy, so its winner alone might not be the best.


class Slicing(NamedTuple):
    threads: int
    blocks: int  # In each write.

    def __str__(self) -> str:
        return f"threads: {self.threads}, blocks in a write: {self.blocks:,}"


def slicings(count: int, block_bytes: int) -> list[Slicing]:
    """Those worth trying, with kvpeer's own and one write for each thread among them."""
    own = pace.Pace(Settings().stall_timeout_s)
    sizes = [own.slice_blocks(pace.MAX_IN_FLIGHT_BYTES, count, block_bytes), count]
    sizes += [max(size // block_bytes, 1) for size in SLICE_BYTES]
    threads = [number for number in THREADS if number <= count]
    return sorted({Slicing(n, min(size, -(-count // n))) for n in threads for size in sizes})


def open_agent(memory: Memory, allow_cma: bool = True) -> Agent:
    options = AgentOptions(allow_cma=allow_cma, loopback=True)
    return Agent(memory.ctypes.data, memory.nbytes, options)


class BareWriter:
    """Runs in a child. Each thread has an agent of its own, which is NIXL's fastest form here."""

    def __init__(self, count: int, block_bytes: int, target: Endpoint) -> None:
        self._memory = contents.shared_memory(count, block_bytes)
        self._slots = contents.scattered(count)
        contents.fill(self._memory, self._slots)
        self._agents = [open_agent(self._memory) for _ in range(max(THREADS))]
        self._target = target
        self._remotes = [agent.attach(target) for agent in self._agents]
        self._threads = ThreadPoolExecutor(max(THREADS))
        self._copy: Memory | None = None

    def write(self, count: int, slicing: Slicing) -> float:
        sources, destinations = (
            np.array(self._slots[:count], np.int32),
            np.arange(count, dtype="i4"),
        )
        starts = iter(range(0, count, slicing.blocks))  # Whichever thread is free takes the next.

        def write_slices(thread: int) -> None:
            agent, remote = self._agents[thread], self._remotes[thread]
            handles: deque[Handle] = deque()

            def finish_oldest() -> None:
                while not agent.is_done(handles[0]):
                    if count > 1:
                        time.sleep(POLL_S)
                agent.release(handles.popleft())

            for start in starts:
                part = slice(start, start + slicing.blocks)
                handles.append(
                    agent.prepare(remote, self._target, sources[part], destinations[part])
                )
                if agent.post(handles[-1]):
                    agent.release(handles.pop())
                elif len(handles) == OPEN_WRITES:
                    finish_oldest()
            while handles:
                finish_oldest()

        started_at = time.perf_counter()
        others = [self._threads.submit(write_slices, n) for n in range(1, slicing.threads)]
        write_slices(0)
        for other in others:
            other.result()
        return time.perf_counter() - started_at

    def memcpy(self, count: int) -> float:
        if self._copy is None:
            self._copy = np.ones_like(self._memory)
        slots = np.array(self._slots[:count])
        started_at = time.perf_counter()
        np.take(self._memory, slots, axis=0, out=self._copy[:count], mode="clip")
        elapsed_s = time.perf_counter() - started_at
        contents.check_and_spoil(self._copy, range(count))
        return elapsed_s


class BareNixl:
    """A receiver here, and its writer in a child."""

    def __init__(self, count: int, block_bytes: int, allow_cma: bool) -> None:
        self._memory = contents.shared_memory(count, block_bytes)
        self._agent = open_agent(self._memory, allow_cma)
        self._writer = Child(BareWriter, count, block_bytes, self._agent.endpoint(block_bytes))

    def fastest_slicings(self, count: int) -> list[Slicing]:
        """A heat among all of them. Only the finalists' bytes are checked, as they race."""
        heat = {
            slicing: partial(self._writer.call, "write", count, slicing)
            for slicing in slicings(count, self._memory.shape[1])
        }
        seconds = take_turns(heat, HEAT_TURNS, warm_ups=0)
        contents.check_and_spoil(self._memory, range(count))
        return sorted(seconds, key=lambda slicing: min(seconds[slicing]))[:FINALISTS]

    def write(self, count: int, slicing: Slicing) -> float:
        seconds: float = self._writer.call("write", count, slicing)
        contents.check_and_spoil(self._memory, range(count))
        return seconds

    def memcpy(self, count: int) -> float:
        return float(self._writer.call("memcpy", count))

    def close(self) -> None:
        self._writer.kill()
        self._agent.close()


class Echo:
    """Runs in a child."""

    def __init__(self) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context().socket(zmq.ROUTER)

    def bind(self) -> int:
        return self._socket.bind_to_random_port("tcp://127.0.0.1")

    def echo(self) -> None:
        while True:
            self._socket.send_multipart(self._socket.recv_multipart())


class BareZmq:
    def __init__(self) -> None:
        self._echo = Child(Echo)
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.connect(f"tcp://127.0.0.1:{self._echo.call('bind')}")
        self._echo.begin("echo")

    def round_trip(self) -> float:
        started_at = time.perf_counter()
        self._socket.send(bytes(100))
        self._socket.recv()
        return time.perf_counter() - started_at

    def close(self) -> None:
        self._socket.close(linger=0)
        self._echo.kill()
