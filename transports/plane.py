"""A node's data plane: TCP to anyone, and NIXL to those that it reaches better.

The sender picks a path for each write. A direct path that fails is left for TCP, and is tried again
later. RDMA must first carry a probe, so a blocked fabric costs no load.
"""

import itertools
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from transports.address import IP, Address, find_ips, resolve_with_system
from transports.admission import Admission
from transports.data import BLANK, Completion, Endpoint, Outcome, Path, Reach, Ticket, Write
from transports.forks import OwningProcess
from transports.interfaces import source_ips
from transports.log import logger
from transports.nixl import NixlTransport
from transports.paths import UNPROBED, Expect, best_path
from transports.slots import objection_to_write
from transports.sockets import open_listener
from transports.tcp.connection import Terms
from transports.tcp.receiver import TcpReceiver
from transports.tcp.sender import TcpSender

RETRY_DIRECT_S = 10.0
STUCK_S = 0.5  # New writes do not join ones that RDMA has held this long.
_FIRST_EPHEMERAL_PORT = 32768  # From here on, a port may be any other program's at any time.


@dataclass(slots=True, eq=False)
class _Direct:
    """What is known of the direct path to one window."""

    trouble: str
    retry_at: float = 0.0
    writes: int = 0
    moved_at: float = 0.0


class DataPlane:
    """A `TicketedTransport`, whose port is `port_offset` above that of `listen`."""

    def __init__(
        self,
        pool: memoryview,
        nixl: NixlTransport,
        *,
        listen: str = "127.0.0.1:0",
        port_offset: int = 1000,
        encrypt: bool = True,
        timeout_s: float = 10.0,
    ) -> None:
        self.nixl = nixl
        self._pool = pool.cast("B")
        self._listen, self._port_offset = Address.parse(listen), port_offset
        self._encrypt, self._timeout_s = encrypt, timeout_s
        self._process = OwningProcess()
        self._wake: Callable[[], None] = lambda: None
        self._completions: deque[Completion] = deque()
        self._receiver: TcpReceiver | None = None
        self._sender: TcpSender | None = None
        self._directs: dict[bytes, _Direct] = {}  # By the window's metadata.
        self._on_nixl: dict[int, tuple[Write, _Direct]] = {}
        self._taken: dict[int, Path] = {}  # By each write that has a ticket.
        self._probe_ids = itertools.count(-1, -1)

    @property
    def windows_left(self) -> int:
        return self.nixl.windows_left

    @property
    def needs_new_window(self) -> bool:
        return self.nixl.needs_new_window

    def start(self, wake: Callable[[], None]) -> Endpoint:
        self._wake = wake
        return self.nixl.start(wake)

    def listen(self, address: str, admission: Admission) -> Reach:
        terms = Terms.of(admission, self._encrypt, self._timeout_s)
        ip = find_ips(self._listen, resolve_with_system)[0]
        sources = source_ips(ip, Address.parse(address), resolve_with_system)
        listener = self._open_port(ip)
        self._receiver = TcpReceiver(self._pool, listener, terms)
        self._sender = TcpSender(self._pool, terms, sources, self._report)
        self._reach = self.nixl.reach(listener.getsockname()[1])
        return self._reach

    def expect(self, expect: Expect) -> None:
        assert self._receiver
        self._receiver.expect(expect)

    def revoke(self, ticket: str) -> None:
        assert self._receiver
        self._receiver.revoke(ticket)

    def submit(self, write: Write) -> None:
        self._process.require_current()
        if write.ticket is None:
            self.nixl.submit(write)
        elif objection := objection_to_write(write, self._pool.nbytes):
            self._report(Completion(write.id, Outcome.REFUSED, objection))
        else:
            self._send(write, self._choose(write, write.ticket))

    def poll(self) -> list[Completion]:
        news = list(filter(self._note, self.nixl.poll()))
        if self._sender and self._taken:
            news += [Completion(id, Outcome.MOVING) for id in self._sender.moving()]
        while self._completions:
            news.append(self._completions.popleft())
        return list(map(self._with_path, news))

    def detach(self, target: Endpoint) -> None:
        self.nixl.detach(target)
        self._directs.pop(target.metadata, None)
        if self._sender:
            self._sender.detach(target)

    def fence_writes(self, write_ids: Collection[int]) -> None:
        self.nixl.fence_writes(write_ids)
        for id in self._on_nixl.keys() & write_ids:
            write, direct = self._on_nixl[id]
            self._on_nixl[id] = replace(write, ticket=None), direct  # It must not go again by TCP.
        if self._sender:
            self._sender.fence(set(write_ids))

    def fence_window(self) -> Endpoint:
        return self.nixl.fence_window()

    def reuse_window(self, endpoint: Endpoint) -> None:
        self.nixl.reuse_window(endpoint)

    def close(self) -> None:
        if self._process.is_current:
            for part in (self._receiver, self._sender, self.nixl):
                if part:
                    part.close()
            self._pool.release()

    def _open_port(self, ip: IP) -> socket.socket:
        port = self._listen.port + self._port_offset
        if self._listen.port and port < _FIRST_EPHEMERAL_PORT:
            try:
                return open_listener(replace(self._listen, port=port), ip)
            except OSError as error:
                advice = "blocks use a free port, unless you change data_port_offset"
                logger.warning("%s: %s", error.strerror, advice)
        return open_listener(replace(self._listen, port=0), ip)

    def _choose(self, write: Write, ticket: Ticket) -> Path:
        path, now = best_path(ticket.reach, self._reach), time.monotonic()
        if path.name == "tcp":
            return path
        if ticket.tcp_only:
            return Path("tcp", "the receiver is replacing its window")
        is_rdma = path.name == "rdma"
        unproven = _Direct(UNPROBED if is_rdma else "")
        direct = self._directs.setdefault(write.target.metadata, unproven)
        if direct.trouble and now >= direct.retry_at:
            if is_rdma:
                self._probe(write.target, ticket, direct)
            else:
                direct.trouble = ""
        if is_rdma and not direct.trouble and direct.writes and now > direct.moved_at + STUCK_S:
            return Path("tcp", "writes over RDMA are not arriving")
        return Path("tcp", direct.trouble) if direct.trouble else path

    def _probe(self, target: Endpoint, ticket: Ticket, direct: _Direct) -> None:
        """One byte, to a page outside the pool, so that it needs no fence."""
        direct.retry_at = math.inf
        page = Endpoint(target.metadata, ticket.reach.probe_addr, 1, 1)
        self._post(Write(next(self._probe_ids), page, [BLANK], [0], ticket), direct)

    def _send(self, write: Write, path: Path) -> None:
        assert self._sender
        self._taken[write.id] = path
        if path.name == "tcp":
            self._sender.submit(write)
        else:
            self._post(write, self._directs[write.target.metadata])

    def _post(self, write: Write, direct: _Direct) -> None:
        if not direct.writes:
            direct.moved_at = time.monotonic()
        direct.writes += 1
        self._on_nixl[write.id] = write, direct
        self.nixl.submit(write)

    def _note(self, news: Completion) -> bool:
        """Learn from NIXL's news, and say whether it is for the caller."""
        is_probe = news.write_id < 0
        if news.write_id in self._on_nixl and news.outcome.is_ending:
            write, direct = self._on_nixl.pop(news.write_id)
            direct.writes -= 1
            if news.outcome is Outcome.DONE:
                direct.trouble, direct.moved_at = "", time.monotonic()
            else:
                direct.trouble = f"NIXL does not reach it: {news.detail}"
                direct.retry_at = time.monotonic() + RETRY_DIRECT_S
            if news.outcome is Outcome.REFUSED and write.ticket and not is_probe:
                self._send(write, Path("tcp", direct.trouble))
                return False
        return not is_probe

    def _with_path(self, news: Completion) -> Completion:
        path = self._taken.pop(news.write_id, None) if news.outcome.is_ending else None
        return Completion(news.write_id, news.outcome, news.detail, path)

    def _report(self, completion: Completion) -> None:
        self._completions.append(completion)
        self._wake()
