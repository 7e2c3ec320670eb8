"""The floors: memcpy, and NIXL and ZMQ with no protocol over them."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zmq

from kvpeer import contents
from kvpeer.child import Child
from kvpeer.contents import Memory
from transports import Endpoint
from transports.nixl.agent import Agent, AgentOptions

THREADS = (1, 2)


def open_agent(memory: Memory, allow_cma: bool = True) -> Agent:
    count, block_bytes = memory.shape
    options = AgentOptions(allow_cma=allow_cma, loopback=True)
    return Agent(memory.ctypes.data, count, block_bytes, options)


class BareWriter:
    """Runs in a child. Each thread has an agent of its own, which is NIXL's fastest form here."""

    def __init__(self, count: int, block_bytes: int, target: Endpoint) -> None:
        self._memory = contents.shared_memory(count, block_bytes)
        self._slots = contents.scattered(count)
        contents.fill(self._memory, self._slots)
        self._agents = [open_agent(self._memory) for _ in range(max(THREADS))]
        self._remotes = [agent.attach(target) for agent in self._agents]
        self._threads = ThreadPoolExecutor(max(THREADS))
        self._copy: Memory | None = None

    def write(self, count: int, threads: int) -> float:
        sources = np.array_split(np.array(self._slots[:count], np.int32), min(threads, count))
        destinations = np.array_split(np.arange(count, dtype=np.int32), len(sources))

        def write_part(part: int) -> None:
            agent = self._agents[part]
            handle = agent.prepare(self._remotes[part], sources[part], destinations[part])
            is_done = agent.post(handle)
            while not is_done:
                if count > 1:
                    time.sleep(100e-6)  # Spinning would take a core from the receiver.
                is_done = agent.is_done(handle)
            agent.release(handle)

        started_at = time.perf_counter()
        others = [self._threads.submit(write_part, part) for part in range(1, len(sources))]
        write_part(0)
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
        self._writer = Child(BareWriter, count, block_bytes, self._agent.endpoint)

    def write(self, count: int, threads: int) -> float:
        seconds: float = self._writer.call("write", count, threads)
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
