"""A rank in a process of its own. It sends rank 0 the slots on each line of its input."""

import json
import sys
from datetime import timedelta

import numpy as np
import torch.distributed as dist

from transports import Endpoint, Write
from transports.distributed import DistributedTransport
from transports.ordered import Receive

BLOCK_LEN = 1 << 20
NUM_BLOCKS = 12


def blocks_of(rank):
    return np.random.default_rng(rank).integers(0, 256, (NUM_BLOCKS, BLOCK_LEN), np.uint8)


def endpoint_of(rank):
    return Endpoint(b"torch-rank-%d" % rank, 0, NUM_BLOCKS, BLOCK_LEN)


def join(path, rank, size):
    dist.init_process_group(
        "gloo", f"file://{path}", timedelta(seconds=120), world_size=size, rank=rank
    )
    return dist.new_group(backend="gloo")


if __name__ == "__main__":
    path, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    group = join(path, rank, size)
    transport = DistributedTransport(memoryview(blocks_of(rank)), BLOCK_LEN, group)
    transport.start(lambda: None)
    for number, line in enumerate(sys.stdin):
        transport.submit(Write(number, endpoint_of(0), json.loads(line), []))
    # It exits without closing, and with a thread that waits inside gloo.
    transport.receive(Receive(-1, endpoint_of(0), 1, None))
