"""A NIXL transport with its pool, in this process or in a child that a test can freeze or kill."""

import itertools
import mmap
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import numpy as np

from tests.support.waiting import wait_until
from transports import Outcome, Write
from transports.nixl import NixlTransport

BLOCK_LEN = 256 << 10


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

    def fill(self, value):
        self.blocks[:] = value

    def randomize(self):
        self.blocks[:] = np.random.default_rng(0).integers(1, 256, self.blocks.shape, np.uint8)

    def read(self, slots):
        return self.blocks[slots]

    def submit(self, target, sources=None, destinations=None):
        """Write every slot to its namesake, unless told which."""
        sources = range(len(self.blocks)) if sources is None else sources
        write_id = next(self._ids)
        self.transport.submit(Write(write_id, target, sources, destinations or sources))
        return write_id

    def completions(self, write_id):
        for completion in self.transport.poll():
            self._completions.setdefault(completion.write_id, []).append(completion)
        return self._completions.get(write_id, [])

    def outcomes(self, write_id):
        return [completion.outcome for completion in self.completions(write_id)]

    def ending(self, write_id):
        wait_until(lambda: set(self.outcomes(write_id)) - {Outcome.UNKNOWN})
        return self.outcomes(write_id)[-1]

    def write(self, target, sources=None, destinations=None):
        return self.ending(self.submit(target, sources, destinations))

    def fence_window(self):
        self.endpoint = self.transport.fence_window()
        return self.endpoint


class Child:
    """Calls the methods of a `Node` in another process."""

    def __init__(self, env=(), **options):
        self._pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                cwd=Path(__file__).parents[2],
                env=os.environ | dict(env),
                pass_fds=[theirs.fileno()],
            )
        self._pipe.send(options)
        self.endpoint = self.get_endpoint()

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            return self._pipe.recv()

        return call

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)  # Returns once every thread has stopped.

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._pipe.close()


def serve(pipe):
    node = Node(**pipe.recv())
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(node, method)(*arguments))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
