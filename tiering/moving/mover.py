"""Directing a copy. Blocks go straight from their source to a receiver, a piece at a time.

A receiver keeps nothing between pieces, so a copy that is interrupted leaves nothing to clean up.
"""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import TypeVar

from p2p import PeerError, Reason
from p2p.interface import (
    CANCELLED,
    ID_BYTES,
    NO_MODEL,
    AdminReply,
    AdminRequest,
    Cause,
    Entry,
    Fill,
    KeySpace,
    ListBlocks,
    Probe,
    Promise,
)
from tiering.node.peering import RESET_TIMEOUT_S, Peering
from tiering.store.ranking import by_model, with_all_that_extends
from tiering.store.slots import model_of

T = TypeVar("T")

PIECE_BYTES, PIECE_BLOCKS = 16 << 20, 4096  # A load that meets one waits a few milliseconds.
LIST_S = 120.0  # For the first page, which ranks every block at about 3 s a million.
REFUSALS_SHOWN = 3  # They fit a line, and the rest are most likely alike.
# While either side has engines' loads to run, a copy works for only this share of the time.
POLITE_SHARE = 0.1


def piece_blocks(block_bytes: int) -> int:
    return max(1, min(PIECE_BYTES // block_bytes, PIECE_BLOCKS))


def in_pieces(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    piece: list[T] = []
    size = 0
    for item in items:
        if piece and (len(piece) == PIECE_BLOCKS or size + size_of(item) > PIECE_BYTES):
            yield piece
            piece, size = [], 0
        piece.append(item)
        size += size_of(item)
    if piece:
        yield piece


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
    room: dict[str, int] = field(default_factory=dict)  # The unused bytes of those that take more.
    refusals: list[Cause] = field(default_factory=list)
    unwanted: set[tuple[str, bytes]] = field(default_factory=set)  # Each with a model's id.

    def best_for(self, model: bytes) -> str | None:
        willing = (name for name in self.room if (name, model) not in self.unwanted)
        return max(willing, key=self.room.__getitem__, default=None)


class Mover:
    """Its methods wait, so they are for any thread but the driver's."""

    def __init__(
        self,
        peering: Peering,
        spaces: Sequence[KeySpace],
        timeout_s: float | None,
        evacuation: bool = False,
    ) -> None:
        """It moves the blocks of these models, and passes over any others."""
        self._peering, self._evacuation = peering, evacuation
        self.spaces = {space.layout.id: space for space in spaces}
        self.copied_bytes = 0
        self._settings = peering.context.settings
        self._ends_at = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        self.busy_share = POLITE_SHARE

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self._ends_at

    def size_of(self, entry: Entry) -> int:
        return self.spaces[model_of(entry.key)].block_bytes

    def ask(self, peer: str, request: AdminRequest, timeout_s: float) -> AdminReply | Cause:
        return self._wait(self._begin(peer, request, timeout_s), timeout_s)

    def pages(self, peer: str) -> Iterator[Page]:
        """Raises `PeerError`. If the peer drops a list that is read slowly, it makes another."""
        listing, start, seen_before = uuid.uuid4().hex, 0, -1
        seen: set[bytes] = set()
        count = max(piece_blocks(space.block_bytes) for space in self.spaces.values())
        while True:
            request = ListBlocks("", listing, start, count, [*self.spaces])
            reply = self.ask(peer, request, self._settings.peer_timeout_s if start else LIST_S)
            if isinstance(reply, Cause):
                raise PeerError(*reply)
            if reply.again and len(seen) > seen_before:
                start, seen_before = 0, len(seen)
                continue
            if reply.reason:
                raise PeerError(*reply.cause(peer))
            entries = [entry for entry in reply.entries if entry.key not in seen]
            entries = [entry for entry in entries if model_of(entry.key) in self.spaces]
            seen.update(entry.key for entry in entries)
            yield Page(peer, entries, reply.total, reply.busy)
            if (start := start + count) >= reply.total or not reply.entries:
                return

    def meet(self, members: Sequence[str], patience_s: float) -> Receivers:
        """Find, all at once, which of these will take blocks."""
        receivers, core, space = Receivers(), self._peering.core, next(iter(self.spaces.values()))
        met = self._probe(space, members, (), patience_s)
        stock = self._peering.ask(lambda: [core.is_stock(space, name) for name in members])
        asked = {}
        for name, is_stock in zip(members, stock, strict=True):
            cause = met[name]
            if is_stock is None and isinstance(cause, Cause) and cause.reason is Reason.MISS:
                is_stock = False  # Only kvpeer says that it lacks a model, and opens no session.
            if is_stock is not None:
                receivers.holders.append(name)
            if is_stock is False:
                greeting = Fill(
                    "", self._peering.context.address, NO_MODEL, [], 0, self._evacuation
                )
                asked[name] = self._begin(name, greeting, patience_s)
            elif is_stock is None and isinstance(cause, Cause):
                receivers.refusals.append(cause)
            else:
                stock_peer = f"{name}: vLLM's own tier cannot be filled"
                receivers.refusals.append(Cause(Reason.INCOMPATIBLE, stock_peer))
        for name, answer in asked.items():
            reply = self._wait(answer, patience_s)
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
        for id, entries in by_model(page.entries).items():
            is_busy |= self._give(self.spaces[id], page.source, entries, receivers, moved)
        self.rest(began_at, is_busy)

    def _give(
        self, space: KeySpace, source: str, listed: list[Entry], receivers: Receivers, moved: Moved
    ) -> bool:
        """Returns whether a receiver was busy."""
        entries, is_busy = self._lacking(space, source, listed, receivers), False
        moved.skipped += len(listed) - len(entries)
        while entries and not self.is_late and (name := receivers.best_for(space.layout.id)):
            timeout_s = min(self._settings.load_timeout_s, self._ends_at - time.monotonic())
            fill = self._fill(space, source, entries, max(timeout_s, 0))
            reply = self.ask(name, fill, timeout_s + self._settings.stall_timeout_s)
            if isinstance(reply, AdminReply) and reply.reason == Reason.INCOMPATIBLE:
                receivers.unwanted.add((name, space.layout.id))
                moved.fell_short(reply.cause(name))
                continue
            del receivers.room[name]  # So that it goes last among equals.
            if isinstance(reply, Cause):
                moved.fell_short(reply)
                continue
            held, is_busy = min(reply.held, len(entries)), is_busy or reply.busy
            fetched = min(reply.fetched, held)
            moved.copied, moved.skipped = moved.copied + fetched, moved.skipped + held - fetched
            self.copied_bytes += fetched * space.block_bytes
            entries, cause = entries[held:], reply.cause(name)
            if reply.reason == Reason.MISS and entries:  # Its source has evicted it since.
                entries = without_first_and_its_tails(entries)
                moved.fell_short(Cause(Reason.MISS, f"{source} has since evicted some"))
            elif (reply.reason or entries) and not (held and cause.reason is Reason.TIMEOUT):
                full = Cause(cause.reason, f"{name} is full of blocks that are more valuable")
                moved.fell_short(full if cause.reason is Reason.NO_SPACE else cause)
                continue
            receivers.room[name] = reply.room
        return is_busy

    def conclude(self, moved: Moved, receivers: Receivers) -> None:
        """Say why some blocks were left, if any were."""
        if not moved.left:
            moved.reason, moved.detail = Reason.COMPLETE, ""  # Others took what one could not.
        elif self.is_late:
            moved.reason, moved.detail = Reason.TIMEOUT, "it ran out of time"
        elif moved.reason is Reason.COMPLETE and receivers.refusals:
            why = "; ".join(cause.detail for cause in receivers.refusals[:REFUSALS_SHOWN])
            moved.fell_short(Cause(receivers.refusals[0].reason, why))

    def _lacking(
        self, space: KeySpace, source: str, entries: list[Entry], receivers: Receivers
    ) -> Sequence[Entry]:
        """A receiver is told the value of those that it holds, or the rest could push them out."""
        patience_s, rows, told = 2 * self._settings.stall_timeout_s, [], []
        keys = [entry.key[0 if space.prefix else ID_BYTES :] for entry in entries]
        for name, hits in self._probe(space, receivers.holders, keys, patience_s).items():
            if isinstance(hits, Cause):
                if hits.reason is not Reason.MISS:  # That one lacks only this model.
                    receivers.holders.remove(name)
                continue
            rows.append(hits)
            if name in receivers.room and True in hits:
                fill = self._fill(space, source, list(compress(entries, hits)), timeout_s=0)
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

    def _fill(
        self, space: KeySpace, source: str, entries: Sequence[Entry], timeout_s: float
    ) -> Fill:
        return Fill("", source, space.layout, [*entries], timeout_s, self._evacuation)

    def _probe(
        self, space: KeySpace, names: Sequence[str], keys: Sequence[bytes], timeout_s: float
    ) -> dict[str, bytearray | Cause]:
        driver = self._peering.driver
        answers: dict[str, Promise[bytearray | Cause]] = {name: Promise() for name in names}

        def on_news(probe: Probe, cause: Cause | None) -> None:
            if cause:
                answers[probe.peer].set(probe.hits if cause.reason is Reason.COMPLETE else cause)

        deadline_at = driver.now() + self._within(timeout_s)
        probes = [Probe(space, name, keys, deadline_at, on_news) for name in names]
        driver.call(*(partial(driver.core.probe, probe) for probe in probes))
        return {name: self._wait(answer, timeout_s) for name, answer in answers.items()}

    def _begin(
        self, peer: str, request: AdminRequest, limit_s: float
    ) -> Promise[AdminReply | Cause]:
        answer: Promise[AdminReply | Cause] = Promise()
        ask = self._peering.core.admin.ask
        self._peering.driver.call(partial(ask, peer, request, self._within(limit_s), answer.set))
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
