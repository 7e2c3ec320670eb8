"""A warning that a peer can cause at will, and so is not logged every time."""

import logging
import time

_QUIET_S = 10.0

logger = logging.getLogger("kvpeer")


class Alarm:
    def __init__(self) -> None:
        self._quiet_until = 0.0

    def sound(self, what: str, why: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_S
            logger.warning("%s: %s", what, why)
