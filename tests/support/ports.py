"""Runs of ports, as data-parallel replicas need."""

from contextlib import ExitStack, contextmanager, suppress

from kvpeer.ports import reserve_port


@contextmanager
def reserved_ports(count):
    """The first of `count` ports in a row. They refuse connections until a test listens there."""
    for _ in range(100):
        with ExitStack() as held:
            first = None
            with suppress(OSError, OverflowError):
                port = reserve_port(held)
                for offset in range(1, count):
                    reserve_port(held, port + offset)
                first = port
            if first:
                yield first
                return
    raise AssertionError(f"found no {count} free ports in a row")
