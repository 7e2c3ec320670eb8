"""A node's layout fields in brief, kept in its lease, so that nodes that would refuse each other
do not dial each other. A namespace cannot do that: fields that only one side states must match.
"""

import threading
from collections.abc import Callable, Mapping

import msgspec

from p2p.core.layout import digest
from p2p.core.log import RateLimitedLog, printable
from p2p.discovery.store import LEASE_S

GetFields = Callable[[], Mapping[str, str]]

MAX_READABLE_CHARS = 40  # Every heartbeat reads several leases, so longer values are digests.
MAX_REFUSALS_KEPT = 8  # Enough for `status` to show the cause, however large the fleet is.


class Statement:
    """Any thread may call it."""

    def __init__(self, fields: GetFields) -> None:
        self._fields = fields
        self._lock = threading.Lock()
        self._log = RateLimitedLog()
        self._refusals: dict[str, tuple[float, str]] = {}  # When last seen, and why.

    def text(self) -> str:
        return msgspec.json.encode(self._brief()).decode()

    def conflicting(self, leases: Mapping[str, str], now: float) -> set[str]:
        """Those whose statements contradict ours, or cannot be read."""
        ours = self._brief()
        conflicts = {member: _conflict(ours, text) for member, text in leases.items()}
        with self._lock:
            for member, conflict in conflicts.items():
                _, known = self._refusals.pop(member, (now, ""))
                if conflict:
                    detail = printable(f"{member}: {conflict}")
                    self._refusals[member] = (now, detail)
                    if detail != known:
                        self._log.warn(now, "incompatible peer in the directory", detail)
            latest = list(self._refusals.items())[-MAX_REFUSALS_KEPT:]
            self._refusals = {member: seen for member, seen in latest if now < seen[0] + LEASE_S}
        return {member for member, conflict in conflicts.items() if conflict}

    def refusals(self) -> dict[str, str]:
        """The members that were skipped lately, and why."""
        with self._lock:
            return {member: detail for member, (_, detail) in self._refusals.items()}

    def _brief(self) -> dict[str, str]:
        return {
            name: value if len(value) <= MAX_READABLE_CHARS else f"#{digest(value)[:8]}"
            for name, value in self._fields().items()
        }


def _conflict(ours: Mapping[str, str], text: str) -> str:
    try:
        theirs = msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError:
        return "its lease cannot be read"
    return "; ".join(
        f"{name} is {value!r} here and {theirs[name]!r} there"
        for name, value in ours.items()
        if theirs.get(name, value) != value
    )
