"""Which IPs belong to the fleet's members. The answer never waits, and is fresh when it is no."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

from transports.address import IP, Address, find_ips, resolve_with_system

FRESH_S = 60.0  # How long a member that has gone may still be taken for one.
PATIENCE_S = 0.5  # For DNS or a directory to name a newcomer. It is less than a stall timeout.
RECHECK_PATIENCE_S = 0.1  # For them to confirm a member. Their outage must not slow the fleet.
REST_S = 0.02  # Strangers cause readings, so each is followed by a rest, and a slow one by more.


class Fleet(Protocol):
    def members(self) -> list[str]:
        """The peers known now. Never blocks."""

    def roster(self) -> list[str]:
        """All who belong, those that are leaving too. It asks its source afresh, and may wait."""


class Members:
    """Any thread may call it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._ips: dict[str, list[IP]] = {}  # By host. One that stops resolving keeps its own.
        self._ports: dict[IP, set[int]] = {}
        self._read_at = -math.inf  # When the last finished reading began.
        self._reading = threading.Lock()

    def has(self, ip: IP, port: int | None, asked_at: float) -> bool | None:
        """Whether a member is there, on any port if none is given. None means to ask again soon."""

        def is_in(ports: dict[IP, set[int]]) -> bool:
            return ip in ports and (port is None or port in ports[ip])

        now, read_at = time.monotonic(), self._read_at
        if is_in(_written_as_ips(tuple(self._fleet.members()))):
            return True
        was_one = is_in(self._ports)
        if read_at >= asked_at or (was_one and now < read_at + FRESH_S):
            return was_one
        self.read_soon()
        return None if now < asked_at + (RECHECK_PATIENCE_S if was_one else PATIENCE_S) else was_one

    def read_soon(self) -> None:
        if self._reading.acquire(blocking=False):
            threading.Thread(target=self._read, name="kvpeer-members", daemon=True).start()

    def _read(self) -> None:
        began_at = time.monotonic()
        try:
            addresses = list(map(Address.parse, self._fleet.roster()))
            self._ips = {at.host: self._ips.get(at.host, []) for at in addresses}
            self._resolve_all({at.host: at for at in addresses}.values())
            self._ports = _ports_by_ip(addresses, lambda at: self._ips[at.host])
            self._read_at = began_at
            time.sleep(min(REST_S + 4 * (time.monotonic() - began_at), PATIENCE_S / 2))
        finally:
            self._reading.release()

    def _resolve_all(self, addresses: Iterable[Address]) -> None:
        """Side by side, so that a name that hangs holds up no other. It counts next time."""

        def resolve(address: Address) -> None:
            with suppress(OSError):
                self._ips[address.host] = find_ips(address, resolve_with_system)

        threads = []
        for address in addresses:
            if address.ip:
                resolve(address)
            else:
                threads.append(threading.Thread(target=resolve, args=[address], daemon=True))
                threads[-1].start()
        give_up_at = time.monotonic() + PATIENCE_S / 2
        for thread in threads:
            thread.join(give_up_at - time.monotonic())


@lru_cache(maxsize=16)
def _written_as_ips(members: tuple[str, ...]) -> dict[IP, set[int]]:
    return _ports_by_ip(map(Address.parse, members), lambda at: [at.ip] if at.ip else [])


def _ports_by_ip(
    addresses: Iterable[Address], ips_of: Callable[[Address], list[IP]]
) -> dict[IP, set[int]]:
    ports: dict[IP, set[int]] = {}
    for address in addresses:
        for ip in ips_of(address):
            ports.setdefault(ip, set()).add(address.port)
    return ports
