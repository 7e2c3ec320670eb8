"""The directory's database on Redis or Valkey, alone or as a cluster.

    kvpeer:roster          a set of addresses
    kvpeer:lease:ADDRESS   exists while that node lives
    kvpeer:DIGEST          a sorted set of one key's holders, scored by when each expires

Each is read and written alone and no name has a hash tag, so a cluster spreads them evenly.
"""

import re
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from xxhash import xxh3_64_hexdigest

from p2p.discovery.directory.database import ENTRY_TTL_S, LEASE_S, MAX_HOLDERS, DatabaseError

SOCKET_TIMEOUT_S = 1.0  # A heartbeat. No request waits for it, and several fit in a lease.

ROSTER = "kvpeer:roster"

Command = tuple[str | int, ...]


class RedisDatabase:
    """Any thread may call it. It connects when it is first used."""

    def __init__(self, url: str) -> None:
        self._url = re.sub(r"^[A-Za-z]+", lambda s: s[0].lower().replace("valkey", "redis"), url)
        self.name = _check_url(self._url)
        self._client: Any = None
        self._connecting = threading.Lock()

    def renew(self, member: str) -> bool:
        was_held, *_ = self._run(
            [
                ("EXISTS", _lease(member)),
                ("SETEX", _lease(member), LEASE_S, 1),
                ("SADD", ROSTER, member),
                ("EXPIRE", ROSTER, LEASE_S),
            ]
        )
        return bool(was_held)

    def leased(self, members: Sequence[str]) -> list[str]:
        replies = self._run(("EXISTS", _lease(member)) for member in members)
        return [member for member, is_held in zip(members, replies, strict=True) if is_held]

    def sample(self, count: int) -> list[str]:
        return _names(*self._run([("SRANDMEMBER", ROSTER, count)]))

    def strike(self, members: Sequence[str]) -> None:
        self._run([("SREM", ROSTER, *members)])

    def leave(self, member: str) -> None:
        self._run([("UNLINK", _lease(member)), ("SREM", ROSTER, member)])

    def publish(self, holder: str, stored: Sequence[bytes], evicted: Sequence[bytes]) -> None:
        expires_at_ms = _now_ms() + ENTRY_TTL_S * 1000
        commands: list[Command] = [("ZREM", _entry(key), holder) for key in evicted]
        for entry in map(_entry, stored):
            commands += [
                ("ZADD", entry, expires_at_ms, holder),
                ("EXPIRE", entry, ENTRY_TTL_S),
                ("ZREMRANGEBYRANK", entry, 0, -MAX_HOLDERS - 1),
            ]
        self._run(commands)

    def holders(self, keys: Sequence[bytes]) -> list[list[str]]:
        unexpired = ("+inf", _now_ms(), "LIMIT", 0, MAX_HOLDERS)
        replies = self._run(("ZREVRANGEBYSCORE", _entry(key), *unexpired) for key in keys)
        return [_names(reply) for reply in replies]

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _run(self, commands: Iterable[Command]) -> list[Any]:
        client = None
        try:
            client = self._connect()
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return [_checked(reply) for reply in pipeline.execute(raise_on_error=False)]
        except Exception as error:  # The cluster client raises more than RedisError.
            if client is not None and not _finds_its_own_way(client, error):
                self._hang_up(client)
            raise DatabaseError(self._describe(error)) from None

    def _connect(self) -> Any:
        with self._connecting:
            if self._client is None:
                self._client = _open_client(self._url)
            return self._client

    def _hang_up(self, client: Any) -> None:
        """Start again from the URL, which after a fail-over leads to the new primary."""
        with self._connecting:
            if self._client is client:
                self._client = None
        client.close()

    def _describe(self, error: Exception) -> str:
        """A server may quote our own command back, password and all."""
        text = f"{type(error).__name__}: {error}"
        query = re.findall(r"password=([^&]+)", self._url)
        for password in filter(None, [urlsplit(self._url).password, *query]):
            text = text.replace(password, "***").replace(unquote(password), "***")
        return text


def _lease(member: str) -> str:
    return f"kvpeer:lease:{member}"


def _entry(key: bytes) -> str:
    # Two keys that share a digest cost one wasted lookup, since the holder confirms.
    return f"kvpeer:{xxh3_64_hexdigest(key)}"


def _check_url(url: str) -> str:
    """Give the server's name for logs. Errors quote nothing, as any part may be the password."""
    try:
        parts = urlsplit(url)
        sound = parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*", parts.path)
        if sound and "@" not in parts.query and not parts.fragment:
            redis.ConnectionPool.from_url(url).make_connection()  # Checks options, with no I/O.
            return parts.netloc.rpartition("@")[2]
    except (ValueError, TypeError, redis.RedisError):
        pass
    raise ValueError(
        "expected redis://[[user]:password@]host[:port][/db][?option=value], with any "
        "punctuation in the password percent-encoded and only options that redis-py knows"
    )


def _open_client(url: str) -> Any:
    # The directory has retries of its own, off the request path.
    options: dict[str, Any] = {
        "socket_timeout": SOCKET_TIMEOUT_S,
        "socket_connect_timeout": SOCKET_TIMEOUT_S,
        "retry": Retry(NoBackoff(), 0),
    }
    client: Any = redis.Redis.from_url(url, **options)
    with closing(client):  # It connects again when it is next used.
        if not _is_cluster(client):
            return client
        # If an ACL forbids this, the cluster's client would say that there is no cluster.
        client.execute_command("CLUSTER", "SLOTS")
    return redis.RedisCluster.from_url(url, **options)


def _is_cluster(client: Any) -> bool:
    """Only a cluster refuses keys of two slots.

    The CLUSTER commands cannot tell: an ACL may forbid them, and a lone Valkey answers some.
    """
    try:
        client.exists("kvpeer:{a}", "kvpeer:{b}")
    except redis.ResponseError as error:
        if "same slot" in str(error):
            return True
        raise
    return False


def _finds_its_own_way(client: Any, error: Exception) -> bool:
    """While it reaches any node, a cluster's client follows a fail-over, even of the URL's node."""
    return isinstance(client, redis.RedisCluster) and "cannot be connected" not in str(error)


def _checked(reply: Any) -> Any:
    if isinstance(reply, Exception):
        if "WRONGTYPE" in str(reply):
            return []  # One spoiled entry must not put the whole directory out of use.
        raise reply
    return reply


def _names(reply: Iterable[bytes | str]) -> list[str]:
    return [name.decode(errors="replace") if isinstance(name, bytes) else name for name in reply]


def _now_ms() -> int:
    return int(time.time() * 1000)
