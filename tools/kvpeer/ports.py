"""Ports on loopback, for a listener whose address must be known before it starts."""

import atexit
import socket
from contextlib import ExitStack

_until_exit = ExitStack()
atexit.register(_until_exit.close)


def reserve_port(stack: ExitStack, port: int = 0) -> int:
    """Until `stack` closes, the kernel gives this port only to a listener that names it.

    That listener needs SO_REUSEADDR, which servers set. With none, connections are refused.
    """
    holder = stack.enter_context(socket.socket())
    holder.bind(("127.0.0.1", port))
    # Only now, or the bind would succeed on a port that somebody else has reserved.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return int(holder.getsockname()[1])


def free_port() -> int:
    """One that stays reserved until this process exits."""
    return reserve_port(_until_exit)
