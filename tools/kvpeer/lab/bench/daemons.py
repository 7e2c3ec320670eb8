"""The servers that a rival needs."""

import socket
import subprocess
import time
from contextlib import suppress

from kvpeer.console import Failure

START_S = 180.0


def start_daemon(command: list[str], port: int) -> None:
    """It ends with this process. Returns once it listens."""
    daemon = subprocess.Popen(
        ["setpriv", "--pdeathsig", "kill", *command], stdout=subprocess.DEVNULL
    )
    give_up_at = time.monotonic() + START_S
    while daemon.poll() is None and time.monotonic() < give_up_at:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise Failure(f"nothing came to listen on port {port} for {' '.join(command)}")
