"""Peers behind one DNS name, such as a Kubernetes headless service. All of them are asked."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from p2p.discovery.contract import StaticDiscovery
from transports.address import Address, resolve_with_system
from transports.log import logger

Resolver = Callable[[str], list[str]]

RESOLVE_EVERY_S = 2.0  # Under the 5 s for which a cluster's DNS usually caches an answer.
STARTUP_WAIT_S = 2.0  # The first load should have members, but a dead resolver must not stop us.
# Kubernetes takes a pod out of DNS as it begins to stop, which is when it evacuates.
REMEMBER_S = 300.0


class DnsDiscovery(StaticDiscovery):
    """A list of members that a thread replaces with each new answer."""

    def __init__(
        self, name: str, ports: range, own: Address, resolve: Resolver = resolve_with_system
    ) -> None:
        super().__init__([])
        self._name, self._ports = name, ports
        self._own = own
        self._own_ips = [] if own.ip is None else [str(own.ip)]
        self._resolve = resolve
        self._seen_at: dict[str, float] = {}
        self._tried = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="kvpeer-dns", daemon=True).start()
        self._tried.wait(STARTUP_WAIT_S)

    def roster(self) -> list[str]:
        with suppress(OSError, ValueError):
            return [*self._resolve_members(), *self._seen_at]
        return list(self._seen_at)

    def close(self) -> None:
        """Does not wait for the thread, since a resolver cannot be interrupted."""
        self._closed.set()

    def _follow(self) -> None:
        failing = False
        while not self._closed.is_set():
            try:
                self._members = self._resolve_members()
                now, failing = time.monotonic(), False
                lately = {m: at for m, at in self._seen_at.items() if now < at + REMEMBER_S}
                self._seen_at = lately | dict.fromkeys(self._members, now)
            except (OSError, ValueError) as error:
                if not failing:
                    logger.warning(
                        "cannot resolve %s, so the peers stay as they were: %s",
                        self._name,
                        error,
                    )
                failing = True
            self._tried.set()
            self._closed.wait(RESOLVE_EVERY_S)

    def _resolve_members(self) -> list[str]:
        ips = sorted(set(self._resolve(self._name)))
        if self._own.ip is None:
            with suppress(OSError):
                self._own_ips = self._resolve(self._own.host)
        # A dual-stack node has a record in each family, and must not count as two peers.
        on_ipv6 = bool(self._own_ips) and all(":" in ip for ip in self._own_ips)
        ips = [ip for ip in ips if (":" in ip) == on_ipv6] or ips
        return [
            str(Address(ip, port))
            for ip in ips
            for port in self._ports
            if port != self._own.port or ip not in self._own_ips
        ]
