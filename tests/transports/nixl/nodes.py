"""A NIXL transport with its pool, in this process or in a child that a test can freeze or kill."""

import contextlib
import itertools
import math
import mmap
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

from kvpeer.child import Child
from tests.support.waiting import wait_until
from transports import Write
from transports.nixl import NixlTransport
from transports.nixl.agent import Agent, NixlError
from transports.nixl.options import AgentOptions

BLOCK_LEN = 256 << 10


def process_usage():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "private_mib": int(status["RssAnon"].split()[0]) / 1024,
        "threads": int(status["Threads"]),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
    }


class Node:
    def __init__(self, num_blocks=16, block_len=BLOCK_LEN, buffer=None, **options):
        buffer = mmap.mmap(-1, num_blocks * block_len) if buffer is None else buffer
        self.blocks = np.frombuffer(buffer, np.uint8).reshape(-1, block_len)
        self.transport = NixlTransport(memoryview(self.blocks), block_len, **options)
        self.endpoint = self.transport.start(lambda: None)
        self._ids = itertools.count()
        self._completions = {}

    def get_endpoint(self):
        return self.endpoint

    def cma_refusal(self):
        return self.transport.cma_refusal

    def fill(self, value):
        self.blocks[:] = value

    def randomize(self):
        self.blocks[:] = np.random.default_rng(0).integers(1, 256, self.blocks.shape, np.uint8)

    def read(self, slots):
        return self.blocks[slots]

    def is_blank(self):
        return not self.blocks.any()

    def cores_used_idling(self, seconds):
        started = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - started) / seconds

    def submit(self, target, sources=None, destinations=None):
        """Write every slot to its namesake, unless told which."""
        sources = range(len(self.blocks)) if sources is None else sources
        destinations = sources if destinations is None else destinations
        write_id = next(self._ids)
        self.transport.submit(Write(write_id, target, sources, destinations))
        return write_id

    def completions(self, write_id):
        for completion in self.transport.poll():
            self._completions.setdefault(completion.write_id, []).append(completion)
        return self._completions.get(write_id, [])

    def outcomes(self, write_id):
        return [completion.outcome for completion in self.completions(write_id)]

    def ending(self, write_id):
        wait_until(lambda: any(outcome.is_ending for outcome in self.outcomes(write_id)))
        return self.outcomes(write_id)[-1]

    def write(self, target, sources=None, destinations=None):
        return self.ending(self.submit(target, sources, destinations))

    def detach(self, target):
        self.transport.detach(target)

    def fence_window(self):
        self.endpoint = self.transport.fence_window()
        return self.endpoint

    def start_flood(self, target):
        """Write every slot over and over, so that a freeze always falls inside a write."""
        self._passes_left = math.inf
        self._flooder = threading.Thread(target=self._flood, args=[target], daemon=True)
        self._flooder.start()

    def finish_flood(self):
        """Return once a write has failed, or a whole new one has been made."""
        self._passes_left = 2
        self._flooder.join()

    def _flood(self, target):
        slots = np.arange(len(self.blocks), dtype=np.int32)
        agent = Agent(self.blocks.ctypes.data, self.blocks.nbytes, AgentOptions())
        with contextlib.closing(agent), contextlib.suppress(NixlError):
            remote = agent.attach(target)
            while self._passes_left > 0:
                handle = agent.prepare(remote, target, slots, slots)
                done = agent.post(handle)
                while not done:
                    done = agent.is_done(handle)
                agent.release(handle)
                self._passes_left -= 1


class NodeProcess(Child):
    """Has the methods of a `Node` in another process."""

    def __init__(self, env=None, **options):
        super().__init__(partial(Node, **options), environment=env)
        self.endpoint = self.get_endpoint()

    def __getattr__(self, method):
        return partial(self.call, method)
