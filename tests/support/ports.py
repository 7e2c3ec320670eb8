"""Runs of ports, as data-parallel replicas need."""

import socket
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def reserved_ports(count):
    """The first of `count` ports in a row. They refuse connections until a test listens there."""
    for _ in range(100):
        with ExitStack() as held:
            first = None
            with suppress(OSError, OverflowError):
                port = _reserve(held, 0)
                for offset in range(1, count):
                    _reserve(held, port + offset)
                first = port
            if first:
                yield first
                return
    raise AssertionError(f"found no {count} free ports in a row")


def _reserve(held, port):
    holder = held.enter_context(socket.socket())
    holder.bind(("127.0.0.1", port))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Lets ZMQ listen beside it.
    return holder.getsockname()[1]
