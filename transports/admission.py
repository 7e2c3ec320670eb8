"""The one rule of whom a node deals with, and who may administer it. See docs/security.md.

A transport asks `objection` about each connection that it accepts, and before each dial. If the
node has `secrets`, the transport must then also make the other side prove that it holds one.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from transports.address import IP, Address, find_ips, resolve_with_system
from transports.allow import AllowList
from transports.interfaces import is_here
from transports.log import RateLimitedLog
from transports.members import Fleet, Members
from transports.sockets import End, owner_of

ASK_AGAIN_S = 0.01  # While a verdict waits for DNS or a directory.
ROOT = 0
NOBODY_THERE = "no process on this host has that socket open"
WAYS_IN = (
    "give the fleet a secret (`secret_file` or KVPEER_SECRET), name its members in `peers` or its "
    "addresses in `allow`, or listen on 127.0.0.1"
)

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Party:
    """The other end of a connection."""

    ip: IP
    is_here: bool = False
    user: int | None = None  # On this host, who owns its socket.


def caller(own: End, other: End) -> Party:
    """Who made a connection. Raises `OSError` if descriptors have run out."""
    return Party(other[0], True, owner_of(other, own)) if is_here(other[0]) else Party(other[0])


def listener(end: End) -> Party:
    """Who would answer a dial. Raises `OSError` if descriptors have run out."""
    user = owner_of(end) if is_here(end[0]) else None
    # An IP of this host's with no listener may be forwarded to another host, as a service's is.
    return Party(end[0], user is not None or end[0].is_loopback, user)


class Admission:
    """A node deals with the holders of `secrets`, or else with its peers and the ranges in `allow`.

    Others choose the names in a directory, so with `peers="directory"`, an `allow` bounds them.
    A command has `peers="dialled"`: its user names every node that it dials, and no request does.
    """

    def __init__(
        self,
        allow: Sequence[str] = (),
        secrets: Sequence[bytes] = (),
        peers: Literal["none", "named", "directory", "dialled"] = "none",
    ) -> None:
        self.secrets = tuple(secrets)
        self.counts: Counter[str] = Counter()
        self._allow, self._peers = AllowList(allow), peers
        self._users = {os.geteuid(), ROOT}
        self._dialled: set[IP] = set()
        self._members: Members | None = None
        self._log = RateLimitedLog()

    def follow(self, fleet: Fleet) -> None:
        """Where its peers come from. Finding them needs the node's address, so this comes late."""
        if self._peers != "none":
            self._members = Members(fleet)
            if self._peers == "named":  # So that a slow name has resolved by its first call.
                self._members.read_soon()

    def may_listen(self, ip: IP) -> bool:
        """Beyond loopback, something must say whom to admit."""
        return bool(ip.is_loopback or self.secrets or self._allow or self._peers != "none")

    def objection_to_dialling(self, party: Party, asked_at: float) -> str | None:
        if self._peers == "dialled":
            self._dialled.add(party.ip)
            if party.user is not None and os.geteuid() == ROOT:  # It may administer anyone's node.
                self._users.add(party.user)
        return self.objection(party, asked_at)

    def objection(self, party: Party, asked_at: float) -> str | None:
        """Why this node does not deal with `party`, or "" if it does. It never waits.

        None means that the fleet is being looked up: ask again soon, with the same `asked_at`.
        """
        ip, allow = party.ip, self._allow
        if forbidden := allow.forbids(ip):
            return forbidden
        if party.is_here:
            if self.secrets or party.user in self._users:
                return ""
            if party.user is None:
                return NOBODY_THERE
            return (
                f"it is user {party.user}'s, and with no secret a node deals only with its own "
                "user and root"
            )
        if ip in allow or (self.secrets and not allow):
            return ""
        if allow and self._peers != "named":
            return f"{ip} is not on the allow-list"
        if ip in self._dialled:
            return ""
        is_member = self._members.has(ip, None, asked_at) if self._members else False
        if is_member is None:
            return None
        return "" if is_member else f"{ip} is not one of this node's `peers`, nor in its `allow`"

    def objection_to_administering(self, origin: IP | None) -> str:
        """Why an admitted party may not list, fill or evict, or "" if it may."""
        if self.secrets or (origin and is_here(origin)):
            return ""
        return (
            f"with no secret it lists, fills and evicts only for its own host, and not {origin}: "
            "run the command there, or give both a secret"
        )

    def objection_to_evacuating(self, origin: IP | None, name: Address) -> str:
        """Why an admitted node may not give this one its blocks, or "" if it may. This may wait."""
        if self.secrets:
            return ""
        ips = [origin] if origin else []
        if origin and is_here(origin):  # Within a host, the kernel may pick any source.
            with suppress(OSError):
                ips = list(filter(is_here, find_ips(name, resolve_with_system)))
        for ip in ips:
            if self._members and awaited(partial(self._members.has, ip, name.port)):
                return ""
        return f"with no secret it takes evacuations only from its peers, and not {name}"

    def refused(self, direction: Literal["in", "out"], who: object, why: str) -> None:
        self.counts["connections_refused" if direction == "in" else "dials_refused"] += 1
        what = "refused a connection" if direction == "in" else "did not dial"
        self._log.warn(time.monotonic(), what, f"{who}: {why}")


def awaited(ask: Callable[[float], T | None]) -> T:
    """The verdict, for a thread that may wait for it."""
    asked_at = time.monotonic()
    while (verdict := ask(asked_at)) is None:
        time.sleep(ASK_AGAIN_S)
    return verdict
