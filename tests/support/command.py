"""Runs the real `kvpeer` command, and makes its input files."""

import json
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import save_file
from typer.testing import CliRunner

from kvpeer.cli import app
from kvpeer.console import Failure

KVPEER = [sys.executable, "-m", "kvpeer"]


def kvpeer(*arguments, timeout=170, **options):
    command = [*KVPEER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def run(*arguments):
    """In this process, which saves starting one. Gives the status, and the JSON or the error."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    if isinstance(result.exception, Failure):
        return result.exception.status, str(result.exception)
    assert result.stdout, result.exception
    return result.exit_code, json.loads(result.stdout)


@contextmanager
def serving(*arguments):
    """A `kvpeer serve` process that is ready, with its `address`."""
    command = [*KVPEER, "serve", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("listening on "), line
            process.address = line.split()[-1]
            yield process
        finally:
            process.kill()


def make_snapshot(path, num_blocks=8, block_bytes=1024, seed=0):
    """Save random keys and blocks as a user would, with no metadata, and return them."""
    random = np.random.default_rng(seed)
    keys = random.integers(256, size=(num_blocks, 32), dtype=np.uint8)
    blocks = random.integers(256, size=(num_blocks, block_bytes), dtype=np.uint8)
    save_file({"keys": keys, "blocks": blocks}, path)
    return [key.tobytes() for key in keys], blocks


def write_keys(path, keys):
    path.write_text("".join(f"{key.hex()}\n" for key in keys))
    return path
