"""The shared state behind a fleet directory."""

from collections.abc import Sequence
from typing import Protocol

from transports.address import Address

LEASE_S = 10  # Outlasts an engine's long step, and is how long a dead node is still named.
ENTRY_TTL_S = 3600  # Long, since renewals cost as much as stores and a stale entry only a lookup.
WHOLE_ROSTER = 1 << 16  # More nodes than any fleet has, and still a small reply.
MAX_HOLDERS = 8  # For each key. The latest to store it are listed, so a hot key's load moves on.


class DatabaseError(Exception):
    """The database could not be reached, or refused. The message is safe to log."""


class Database(Protocol):
    """A fleet's leases, roster and entries. Each call is one round trip, or a `DatabaseError`.

    Anyone who can write to the database chooses the names that come back: see `is_address`.
    """

    def renew(self, member: str) -> bool:
        """Join the roster and hold a lease for `LEASE_S`. True if the lease was held already."""

    def leased(self, members: Sequence[str]) -> list[str]:
        """Those that hold a lease."""

    def sample(self, count: int) -> list[str]:
        """Some of the roster, at random. Their leases may have lapsed."""

    def strike(self, members: Sequence[str]) -> None:
        """Take these off the roster."""

    def leave(self, member: str) -> None:
        """Give up the lease at once."""

    def publish(self, holder: str, stored: Sequence[bytes], evicted: Sequence[bytes]) -> None:
        """List `holder` under the stored keys for `ENTRY_TTL_S`, and unlist it from the evicted."""

    def holders(self, keys: Sequence[bytes]) -> list[list[str]]:
        """For each key, the `MAX_HOLDERS` or fewer that are listed under it."""


def is_address(name: str) -> bool:
    """Whether a name from the database is one that a node could have advertised."""
    try:
        address = Address.parse(name)
    except ValueError:
        return False
    return str(address) == name and address.port != 0 and not address.is_wildcard
