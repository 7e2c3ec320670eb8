"""A host's node: how soon a neighbour's blocks are ready, and what one local hit costs."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from kvpeer import contents
from kvpeer.child import Child
from kvpeer.console import Failure
from kvpeer.lab.bench.connector import Node
from kvpeer.lab.bench.results import Options, Row, describe, take_turns, timings
from kvpeer.lab.bench.tiers import Puller
from tiering import Layout, attach
from tiering.host.channel import new_socket

BLOCK_BYTES = 2 << 20
HITS = 2000  # In each turn.


class Echo:
    """Runs in a child."""

    def __init__(self, path: Path) -> None:
        self._listener = new_socket()
        self._listener.bind(str(path))
        self._listener.listen()

    def wait_until_listening(self) -> None:
        pass

    def answer(self) -> None:
        connection, _ = self._listener.accept()
        while packet := connection.recv(256):
            connection.send(packet)


def run(options: Options) -> Iterator[Row]:
    count = options.most_bytes // BLOCK_BYTES
    keys = contents.keys_of(count)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        node = stack.enter_context(Child(Node, folder / "node", count * BLOCK_BYTES, {}))
        address = node.call("address")
        with attach(Layout(BLOCK_BYTES), folder / "node") as neighbour:
            contents.put(neighbour, keys)
        engine = stack.enter_context(attach(Layout(BLOCK_BYTES), folder / "node"))
        puller = stack.enter_context(closing(Puller(count, BLOCK_BYTES, {})))

        def from_neighbour() -> float:
            started_at = time.perf_counter()
            with engine.load(keys) as load, engine.get(keys[: load.result().usable]) as blocks:
                seconds = time.perf_counter() - started_at
                last = contents.block_for(keys[-1], BLOCK_BYTES)
                if len(blocks) < count or (blocks[-1] != last).any():
                    raise Failure("a neighbour's blocks were missing or wrong")
            return seconds

        contestants = {"pull": lambda: puller.pull(address, count), "neighbour": from_neighbour}
        seconds = take_turns(contestants, options.repeats)
        yield from timings("host", f"{describe(count, BLOCK_BYTES)} ready", seconds, "pull")

        echo = stack.enter_context(Child(Echo, folder / "echo"))
        echo.call("wait_until_listening")
        echo.begin("answer")
        bare = stack.enter_context(new_socket())
        bare.connect(str(folder / "echo"))

        def hit() -> float:
            """Until the block is in hand. The node may still be busy with the last release."""
            seconds = 0.0
            for _ in range(HITS):
                started_at = time.perf_counter()
                with engine.get(keys[:1]) as blocks:
                    blocks[0]
                    seconds += time.perf_counter() - started_at
            return seconds / HITS

        def hit_and_release() -> float:
            started_at = time.perf_counter()
            for _ in range(HITS):
                with engine.get(keys[:1]) as blocks:
                    blocks[0]
            return (time.perf_counter() - started_at) / HITS

        contestants = {"bare round trip": lambda: _round_trip_s(bare), "get": hit}
        contestants["get and release"] = hit_and_release
        seconds = take_turns(contestants, options.repeats)
        yield from timings("host", "one block", seconds, "bare round trip")


def _round_trip_s(connection: socket.socket) -> float:
    started_at = time.perf_counter()
    for _ in range(HITS):
        connection.send(bytes(48))
        connection.recv(256)
    return (time.perf_counter() - started_at) / HITS
