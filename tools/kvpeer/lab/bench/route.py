"""How long a router waits to hear who holds a prompt, on three `kvpeer serve` processes."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

from kvpeer.client.vllm_keys import VllmFlags, vllm_keys
from kvpeer.console import Failure
from kvpeer.lab.bench.results import Options, Row, take_turns, timings
from kvpeer.ports import free_port
from tiering import Layout, attach

TOKENS = list(range(30_000, 30_000 + 4096))
HELD = (1024, 2048, 4096)
ASKS = 30  # In each of the repeats.
# It has vLLM's keys, whose hashing is most of the work.
LAYOUT = Layout(4096, "", "0", {"model": "m", "tokens_per_hash": "16", "group_tokens": "0:16"})


def run(options: Options) -> Iterator[Row]:
    fleet, http = [f"127.0.0.1:{free_port()}" for _ in HELD], f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        for address, count in zip(fleet, HELD, strict=True):
            flags = [f"--socket={folder / address}", f"--listen={address}", "--capacity=4MiB"]
            flags += [f"--peers={','.join(fleet)}", *[f"--metrics={http}"] * (count == HELD[0])]
            command = [sys.executable, "-m", "kvpeer", "serve", "--log-level=error", *flags]
            node = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(node.kill)
            assert node.stdout and node.stdout.readline()
            keys = vllm_keys(TOKENS[:count], "", address, LAYOUT, VllmFlags())
            stack.enter_context(attach(LAYOUT, folder / address)).put(
                keys, [bytes(4096)] * len(keys)
            )
        connection = stack.enter_context(closing(HTTPConnection(http)))
        held: list[int] = []

        def ask() -> float:
            started_at = time.perf_counter()
            connection.request(
                "POST", "/holders", json.dumps({"model": "m", "token_ids": TOKENS}).encode()
            )
            held[:] = (row["tokens"] for row in json.load(connection.getresponse())["holders"])
            return time.perf_counter() - started_at

        seconds = take_turns({"POST /holders": ask}, options.repeats * ASKS, warm_ups=ASKS)
    if sorted(held) != list(HELD):
        raise Failure(f"the route said that the nodes hold {held} tokens, and not {HELD}")
    yield from timings("route", "4,096 tokens on three nodes", seconds)
