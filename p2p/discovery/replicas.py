"""Finds the data-parallel replicas behind the members of a list or a DNS name.

Each replica adds its index to the port. Which indexes run on which host is up to the deployment,
and no replica is told. So a port becomes a member once a node has answered on it: one that
nothing ever listened on is neither asked nor shown as down.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from p2p.core.settings import Settings
from p2p.discovery import is_directory, open_discovery
from p2p.discovery.contract import Discovery, StaticDiscovery
from p2p.parts import admission_for
from transports.address import Address
from transports.admission import Admission
from transports.zmq.knock import Forbidden, Greeting, knock

LOOK_EVERY_S = 2.0  # As often as DNS is read, and a refusal costs only two packets.
KNOCK_TIMEOUT_S = 0.5  # Two round trips between regions. A replica that is late is tried again.
_LAST_PORT = 65535


def finding_replicas(settings: Settings, index: int, count: int) -> Callable[..., Discovery]:
    """An `open_discovery` for replica `index` of `count`. A directory lists each one itself."""
    if count == 1 or not settings.peers or is_directory(settings.peers):
        return open_discovery

    def open_with_replicas(peers: str | Sequence[str], *, address: str, **rest: Any) -> Discovery:
        named = open_discovery(peers, address=address, **rest)
        own = Address.parse(address)
        # If the system picked this replica's port, it says nothing of where the siblings are.
        is_picked = not Address.parse(settings.listen, default_port=0).port
        first_sibling = None if is_picked else own.plus(-index)
        return ReplicaDiscovery(named, own, first_sibling, count, admission_for(settings))

    return open_with_replicas


class ReplicaDiscovery(StaticDiscovery):
    def __init__(
        self,
        named: Discovery,
        own: Address,
        first_sibling: Address | None,
        count: int,
        admission: Admission,
    ) -> None:
        super().__init__(named.members())
        self._named, self._own, self._count = named, own, count
        self._admission = admission
        admission.follow(named)
        self._siblings = self._from(first_sibling) if first_sibling else [own]
        self._answered = {own}  # One that dies later stays a member, and is shown as down.
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="kvpeer-replicas", daemon=True).start()

    def roster(self) -> list[str]:
        groups = [self._siblings, *map(self._from, map(Address.parse, self._named.roster()))]
        return [str(replica) for group in groups for replica in group]

    def close(self) -> None:
        self._closed.set()
        self._named.close()

    def _follow(self) -> None:
        while not self._closed.is_set():
            groups = self._groups()
            self._answered &= set().union(*groups)
            for group in groups:
                self._look_for(group)
            # Where no replica has answered, the entry itself stands for them, as down.
            found = [[at for at in group if at in self._answered] or group[:1] for group in groups]
            members = dict.fromkeys(at for group in found for at in group if at != self._own)
            self._members = list(map(str, members))
            self._closed.wait(LOOK_EVERY_S)

    def _groups(self) -> list[list[Address]]:
        """Where the replicas of this host, and then those of each entry, may listen."""
        entries = list(map(Address.parse, self._named.members()))
        # Entries in a run of ports already name each replica, so they are taken as written.
        in_a_run = {(at.host, at.port + step) for at in entries for step in (-1, 1)}
        in_a_run.add((self._own.host, self._own.port + 1))  # This node's own entry was left out.
        return [self._siblings] + [
            [at] if (at.host, at.port) in in_a_run else self._from(at) for at in entries
        ]

    def _from(self, first: Address) -> list[Address]:
        end = min(first.port + self._count, _LAST_PORT + 1)
        return [Address(first.host, port) for port in range(first.port, end)]

    def _look_for(self, group: list[Address]) -> None:
        for address in group:
            if address in self._answered or self._closed.is_set():
                continue
            try:
                greeting = knock(str(address), self._admission, KNOCK_TIMEOUT_S)
                if greeting in (Greeting.NO_SECRET, Greeting.SECRET):
                    self._answered.add(address)
            except ConnectionRefusedError:
                continue
            except (OSError, Forbidden):
                return  # The host is out of reach, so its other ports would only cost time.
