"""Three real nodes under chat traffic, restarted one after another."""

import random
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from kvpeer import contents
from kvpeer.console import Failure
from kvpeer.lab.checks import wait_for
from kvpeer.ports import reserve_port
from tiering import Layout, Tier, attach

NODES = 3
LAYOUT = Layout(32 << 10, "rolling restart")
CAPACITY = "96MiB"  # Two nodes can hold all of the chats.
CHATS, FIRST_BLOCKS, TURN_BLOCKS = 100, 8, 4
WARM_UP, WHILE_STOPPING, WHILE_DOWN, BETWEEN = 200, 20, 20, 90  # Requests.
START_S = 60.0


def hit_ratio(restarts: bool, flags: Sequence[str] = ()) -> float:
    """The share of blocks found after the warm-up. Each chat keeps to one node while that is up."""
    with ExitStack() as stack:
        fleet = _Fleet(Path(stack.enter_context(TemporaryDirectory())), flags, stack)
        fleet.chat(WARM_UP)
        fleet.asked = fleet.found = 0
        for number in range(NODES):
            if restarts:
                fleet.restart(number)
            else:
                fleet.chat(WHILE_STOPPING + WHILE_DOWN)
            fleet.chat(BETWEEN)
        return fleet.found / fleet.asked


class _Fleet:
    def __init__(self, folder: Path, flags: Sequence[str], stack: ExitStack) -> None:
        self._folder, self._flags, self._stack = folder, flags, stack
        self._names = [f"127.0.0.1:{reserve_port(stack)}" for _ in range(NODES)]
        self._random, self._lengths = random.Random(0), [FIRST_BLOCKS] * CHATS
        self.asked = self.found = 0
        self._processes = [self._start(number) for number in range(NODES)]
        self._engines = {number: self._attach(number) for number in range(NODES)}

    def restart(self, number: int) -> None:
        self._engines.pop(number).close()
        self._processes[number].terminate()
        self.chat(WHILE_STOPPING)
        self._processes[number].wait()
        self._processes[number] = self._start(number)
        self.chat(WHILE_DOWN)
        self._engines[number] = self._attach(number)

    def chat(self, requests: int) -> None:
        for _ in range(requests):
            chat = self._random.randrange(CHATS)
            tier = self._engines.get(chat % NODES) or self._engines[(chat + 1) % NODES]
            self._lengths[chat] += TURN_BLOCKS
            keys = [b"%d/%d" % (chat, at) for at in range(self._lengths[chat])]
            blocks = [contents.block_for(key, LAYOUT.block_bytes) for key in keys]
            with tier.load(keys) as load, tier.get(keys[: load.result().usable]) as found:
                if any((a != b).any() for a, b in zip(found, blocks, strict=False)):
                    raise Failure("a block had the wrong bytes")
                tier.put(keys, blocks[len(found) :], len(found))
            self.asked, self.found = self.asked + len(keys), self.found + len(found)

    def _start(self, number: int) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "kvpeer", "serve", "--capacity", CAPACITY, *self._flags]
        command += ["--listen", self._names[number], "--peers", ",".join(self._names)]
        command += ["--socket", str(self._folder / str(number))]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _attach(self, number: int) -> Tier:
        output = self._processes[number].stdout
        if not (output and output.readline()):
            raise Failure("a node did not start")
        tier = self._stack.enter_context(attach(LAYOUT, self._folder / str(number)))
        wait_for("an engine to attach", lambda: tier.num_slots, START_S)
        return tier
