"""Logging that a misbehaving peer can neither flood nor forge."""

import logging
import math

QUIET_S = 10.0

logger = logging.getLogger("kvpeer")


def printable(text: str, limit: int | None = 400) -> str:
    """Someone else's text as one bounded line with no control characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])


class RateLimitedLog:
    """At most one line for each topic every few seconds. Topics come from our code, not peers."""

    def __init__(self) -> None:
        self._topics: dict[str, tuple[float, int]] = {}

    def warn(self, now: float, topic: str, text: str) -> None:
        quiet_until, skipped = self._topics.get(topic, (-math.inf, 0))
        if now < quiet_until:
            self._topics[topic] = (quiet_until, skipped + 1)
            return
        self._topics[topic] = (now + QUIET_S, 0)
        more = f" ({skipped} more like it were not logged)" if skipped else ""
        logger.warning("%s: %s%s", topic, printable(text), more)
