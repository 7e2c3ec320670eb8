"""Directing a copy. Blocks go straight from their source to a receiver, a piece at a time.

A receiver keeps nothing between pieces, so a copy that is interrupted leaves nothing to clean up.
"""

import math
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import TypeVar

from p2p import Layout, PeerError, Reason
from p2p.interface import (
    CANCELLED,
    AdminReply,
    AdminRequest,
    Cause,
    Entry,
    Fill,
    ListBlocks,
    Probe,
    Promise,
)
from tiering.service import RESET_TIMEOUT_S, Service
from tiering.store.ranking import with_all_that_extends

T = TypeVar("T")

PIECE_BYTES, PIECE_BLOCKS = 16 << 20, 4096  # A load that meets one waits a few milliseconds.
LIST_S = 120.0  # For the first page, which ranks every block at about 3 s a million.
TAKE_ON_S = 10.0  # For a blank node to start afresh with our layout.
RETRY_S = 0.05
REFUSALS_SHOWN = 3  # They fit a line, and the rest are most likely alike.
# While either side has engines' loads to run, a copy works for only this share of the time.
POLITE_SHARE = 0.1


def piece_blocks(layout: Layout) -> int:
    return max(1, min(PIECE_BYTES // layout.block_bytes, PIECE_BLOCKS))


@dataclass
class Moved:
    """How a copy or an evacuation went, in blocks."""

    listed: int = 0
    skipped: int = 0  # The receivers had them already.
    copied: int = 0
    reason: Reason = Reason.COMPLETE
    detail: str = ""

    @property
    def left(self) -> int:
        return self.listed - self.skipped - self.copied

    def __str__(self) -> str:
        said = f"gave away {self.copied} of {self.listed} blocks, and peers had {self.skipped}"
        return f"{said}; {self.reason}: {self.detail}" if self.left else said

    def fell_short(self, cause: Cause) -> None:
        """The first failure stands, since it says more than a receiver's being full."""
        if self.reason in (Reason.COMPLETE, Reason.MISS, Reason.NO_SPACE):
            self.reason, self.detail = cause


@dataclass
class Page:
    source: str
    entries: list[Entry]
    total: int  # In the whole list.
    is_busy: bool = False


@dataclass
class Receivers:
    holders: list[str] = field(default_factory=list)  # What these have need not be sent.
    room: dict[str, int] = field(default_factory=dict)  # The unused slots of those that take more.
    refusals: list[Cause] = field(default_factory=list)


class Mover:
    """Its methods wait, so they are for any thread but the driver's."""

    def __init__(
        self, service: Service, layout: Layout, timeout_s: float | None, evacuation: bool = False
    ) -> None:
        self._service, self._layout, self._evacuation = service, layout, evacuation
        self._settings = service.context.settings
        self._ends_at = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        self.piece_blocks = piece_blocks(layout)
        self.busy_share = POLITE_SHARE

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self._ends_at

    def ask(self, peer: str, request: AdminRequest, timeout_s: float) -> AdminReply | Cause:
        return self._wait(self._begin(peer, request, timeout_s), timeout_s)

    def pages(self, peer: str) -> Iterator[Page]:
        """Raises `PeerError`. If the peer drops a list that is read slowly, it makes another."""
        listing, start, seen_before = uuid.uuid4().hex, 0, -1
        seen: set[bytes] = set()
        while True:
            request = ListBlocks("", listing, start, self.piece_blocks)
            reply = self.ask(peer, request, self._settings.peer_timeout_s if start else LIST_S)
            if isinstance(reply, Cause):
                raise PeerError(*reply)
            if reply.again and len(seen) > seen_before:
                start, seen_before = 0, len(seen)
                continue
            if reply.reason:
                raise PeerError(*reply.cause(peer))
            entries = [entry for entry in reply.entries if entry.key not in seen]
            seen.update(entry.key for entry in entries)
            yield Page(peer, entries, reply.total, reply.busy)
            if (start := start + self.piece_blocks) >= reply.total or not reply.entries:
                return

    def meet(self, members: Sequence[str], patience_s: float) -> Receivers:
        """Find, all at once, which of these will take blocks."""
        receivers, node = Receivers(), self._service.node
        met = self._probe(members, (), patience_s)
        stock = self._service.ask(lambda: [node.is_stock(name) for name in members])
        ours = []
        for name, is_stock in zip(members, stock.wait(RESET_TIMEOUT_S)(), strict=True):
            if not isinstance(cause := met[name], Cause):
                receivers.holders.append(name)
            if is_stock is False:  # Even with another layout, since it may have none yet.
                ours.append(name)
            elif isinstance(cause, Cause):
                receivers.refusals.append(cause)
            else:
                stock_peer = f"{name}: vLLM's own tier cannot be filled"
                receivers.refusals.append(Cause(Reason.INCOMPATIBLE, stock_peer))
        for name, reply in self._greet(ours, patience_s).items():
            if isinstance(reply, AdminReply) and not reply.reason:
                receivers.room[name] = reply.room
                continue
            cause = reply if isinstance(reply, Cause) else reply.cause(name)
            receivers.refusals.append(cause)
            if cause.reason is Reason.ABORTED and name in receivers.holders:
                receivers.holders.remove(name)  # It is stopping too.
        return receivers

    def give(self, page: Page, receivers: Receivers, moved: Moved) -> None:
        """Send what none of them holds. A receiver that is full or fails is not asked again."""
        began_at, is_busy = time.monotonic(), page.is_busy
        entries = self._lacking(page, receivers)
        moved.skipped += len(page.entries) - len(entries)
        while entries and receivers.room and not self.is_late:
            name = max(receivers.room, key=receivers.room.__getitem__)
            timeout_s = min(self._settings.load_timeout_s, self._ends_at - time.monotonic())
            fill = self._fill(page.source, entries, max(timeout_s, 0))
            reply = self.ask(name, fill, timeout_s + self._settings.stall_timeout_s)
            del receivers.room[name]  # So that it goes last among equals.
            if isinstance(reply, Cause):
                moved.fell_short(reply)
                continue
            held, is_busy = min(reply.held, len(entries)), is_busy or reply.busy
            fetched = min(reply.fetched, held)
            moved.copied, moved.skipped = moved.copied + fetched, moved.skipped + held - fetched
            entries, cause = entries[held:], reply.cause(name)
            if reply.reason == Reason.MISS and entries:  # Its source has evicted it since.
                entries = without_first_and_its_tails(entries)
                moved.fell_short(Cause(Reason.MISS, f"{page.source} has since evicted some"))
            elif (reply.reason or entries) and not (held and cause.reason is Reason.TIMEOUT):
                full = Cause(cause.reason, f"{name} is full of blocks that are more valuable")
                moved.fell_short(full if cause.reason is Reason.NO_SPACE else cause)
                continue
            receivers.room[name] = reply.room
        self.rest(began_at, is_busy)

    def conclude(self, moved: Moved, receivers: Receivers) -> None:
        """Say why some blocks were left, if any were."""
        if not moved.left:
            moved.reason, moved.detail = Reason.COMPLETE, ""  # Others took what one could not.
        elif self.is_late:
            moved.reason, moved.detail = Reason.TIMEOUT, "it ran out of time"
        elif moved.reason is Reason.COMPLETE and receivers.refusals:
            why = "; ".join(cause.detail for cause in receivers.refusals[:REFUSALS_SHOWN])
            moved.fell_short(Cause(receivers.refusals[0].reason, why))

    def _lacking(self, page: Page, receivers: Receivers) -> Sequence[Entry]:
        """A receiver is told the value of those that it holds, or the rest could push them out."""
        entries, patience_s = page.entries, 2 * self._settings.stall_timeout_s
        rows, told = [], []
        for name, hits in self._probe(
            receivers.holders, [e.key for e in entries], patience_s
        ).items():
            if isinstance(hits, Cause):
                receivers.holders.remove(name)
                continue
            rows.append(hits)
            if name in receivers.room and True in hits:
                fill = self._fill(page.source, list(compress(entries, hits)), timeout_s=0)
                told.append(self._begin(name, fill, patience_s))
        for answer in told:
            self._wait(answer, patience_s)
        return [entry for entry, *held in zip(entries, *rows, strict=True) if not any(held)]

    def rest(self, began_at: float, is_busy: bool) -> None:
        """After work that began then, leave the nodes to their engines for a while."""
        if is_busy:
            now = time.monotonic()
            rest_s = (now - began_at) * (1 / self.busy_share - 1)
            time.sleep(max(min(rest_s, self._ends_at - now, self._settings.load_timeout_s), 0))

    def _fill(self, source: str, entries: Sequence[Entry], timeout_s: float) -> Fill:
        return Fill("", source, self._layout, [*entries], timeout_s, self._evacuation)

    def _greet(self, names: Sequence[str], patience_s: float) -> dict[str, AdminReply | Cause]:
        """A blank node restarts its link as it takes on our layout, which may lose a message."""
        replies: dict[str, AdminReply | Cause] = {}
        restarting: set[str] = set()
        give_up_at = min(time.monotonic() + TAKE_ON_S, self._ends_at)
        while names:
            address, is_first = self._service.context.address, not replies
            asked = {n: self._begin(n, self._fill(address, [], 0), patience_s) for n in names}
            replies |= {name: self._wait(answer, patience_s) for name, answer in asked.items()}
            again = []
            for name in names:
                reply = replies[name]
                if isinstance(reply, AdminReply) and reply.again:
                    restarting.add(name)
                elif isinstance(reply, AdminReply) or not (
                    name in restarting or (is_first and reply.reason is Reason.UNREACHABLE)
                ):
                    continue
                again.append(name)
            if names := again if time.monotonic() < give_up_at else []:
                time.sleep(RETRY_S)
        return replies

    def _probe(
        self, names: Sequence[str], keys: Sequence[bytes], timeout_s: float
    ) -> dict[str, bytearray | Cause]:
        driver = self._service.driver
        answers: dict[str, Promise[bytearray | Cause]] = {name: Promise() for name in names}

        def on_news(probe: Probe, cause: Cause | None) -> None:
            if cause:
                answers[probe.peer].keep(probe.hits if cause.reason is Reason.COMPLETE else cause)

        deadline_at = driver.now() + self._within(timeout_s)
        driver.call(
            *(partial(driver.node.probe, Probe(n, keys, deadline_at, on_news)) for n in names)
        )
        return {name: self._wait(answer, timeout_s) for name, answer in answers.items()}

    def _begin(
        self, peer: str, request: AdminRequest, limit_s: float
    ) -> Promise[AdminReply | Cause]:
        answer: Promise[AdminReply | Cause] = Promise()
        ask = self._service.node.admin.ask
        self._service.driver.call(partial(ask, peer, request, self._within(limit_s), answer.keep))
        return answer

    def _within(self, timeout_s: float) -> float:
        return max(min(timeout_s, self._ends_at - time.monotonic()), 0)

    def _wait(self, answer: Promise[T | Cause], timeout_s: float) -> T | Cause:
        try:
            return answer.wait(timeout_s + RESET_TIMEOUT_S)
        except TimeoutError:  # Our own driver has stopped.
            return CANCELLED


def without_first_and_its_tails(entries: Sequence[Entry]) -> list[Entry]:
    gone = set(with_all_that_extends([entries[0].key], entries))
    return [entry for entry in entries if entry.key not in gone]
