"""A copy between nodes and files. A file's blocks pass through the command's own small pool."""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, groupby, islice, repeat, takewhile
from pathlib import Path
from typing import TypeVar

from kvpeer.client.choice import Choice
from kvpeer.client.download import free_name
from kvpeer.client.peers import Deadline, open_node
from kvpeer.console import BadInput, Failure, cause, progress_bar
from kvpeer.files.snapshot import Snapshot, SnapshotWriter
from kvpeer.flags import GivenSettings
from kvpeer.moving.nodes import Nodes, meet_all, summary
from p2p import PeerError, PeerInfo, Reason, Settings
from p2p.core.messages import Entry, Evict, Fill
from p2p.core.reasons import Cause
from tiering import Moved
from tiering.moving.mover import Mover, Page, in_pieces, piece_blocks, without_first_and_its_tails
from tiering.node.node import Node
from tiering.store.slots import model_of

T = TypeVar("T")

POOL_PIECES = 2  # A receiver may still have the last one pinned when the next is read.


@dataclass
class Report:
    """What `copy --json` prints."""

    listed: int = 0
    copied: int = 0
    skipped: int = 0
    bytes: int = 0
    seconds: float = 0
    reason: Reason = Reason.COMPLETE
    detail: str = ""
    out: str | None = None


class Copy:
    def __init__(
        self, settings: GivenSettings, timeout_s: float | None, most_bytes: int | None
    ) -> None:
        self._settings, self._timeout_s, self._most_bytes = settings, timeout_s, most_bytes
        self._deadline, self._moved, self._report = Deadline(timeout_s), Moved(), Report()
        self._errors: list[PeerError] = []  # Of nodes that the copy went on without.
        self._total = 0

    def run(self, source: Path | str, target: Path | str, choice: Choice) -> Report:
        moved, report = self._moved, self._report
        try:
            with ExitStack() as stack:
                self._run(source, target, choice, stack)
        except PeerError as error:
            self._errors.append(error)
        if self._errors:
            moved.fell_short(Cause(self._errors[0].reason, str(summary(self._errors))))
        report.listed, report.copied, report.skipped = moved.listed, moved.copied, moved.skipped
        report.reason, report.detail = moved.reason, moved.detail
        report.seconds = self._deadline.elapsed_s()
        return report

    def _run(
        self, source: Path | str, target: Path | str, choice: Choice, stack: ExitStack
    ) -> None:
        snapshot = Snapshot(source) if isinstance(source, Path) else None
        senders, takers = self._meet(source, target)
        layouts = choice.held_by(senders, "FROM") if senders else []
        layouts = choice.among(snapshot.layouts, "FROM") if snapshot else layouts
        if not layouts:
            return
        sizes = [layout.block_bytes for layout in layouts]
        if self._most_bytes is not None and self._most_bytes < min(sizes):
            raise BadInput(f"--most is less than one block, which has {min(sizes)} bytes")
        capacity = POOL_PIECES * max(size * piece_blocks(size) for size in sizes)
        facing = (takers or senders)[0].address
        node = stack.enter_context(open_node(facing, capacity, self._settings))
        spaces = [stack.enter_context(node.holding(layout)).space for layout in layouts]
        mover = Mover(node.peering, spaces, self._timeout_s and self._deadline.left_s())
        pages = self._read(snapshot, node, mover) if snapshot else self._list(senders, mover)
        try:
            if isinstance(target, Path):
                self._to_file(pages, node, mover, target)
            else:
                self._to_nodes(pages, mover, [taker.address for taker in takers])
        finally:
            self._report.bytes = mover.copied_bytes

    def _meet(
        self, source: Path | str, target: Path | str
    ) -> tuple[list[PeerInfo], list[PeerInfo]]:
        """A node that is named on both sides counts on the side that names fewer."""
        sides = [Nodes(), Nodes()]
        for at, name in enumerate([source, target]):
            if isinstance(name, str):
                sides[at] = nodes = meet_all(name, self._settings, self._deadline)
                nodes.require_one()
                self._errors += nodes.errors
        senders, takers = sides[0].able, sides[1].able
        fewer, more = sorted([takers, senders], key=len)
        if fewer:
            more[:] = [node for node in more if all(node.address != n.address for n in fewer)]
            if not more and self._errors:
                raise summary([self._errors.pop(0) for _ in list(self._errors)])
            if not more:
                raise BadInput("FROM and TO are the same nodes")
        return senders, takers

    # Where blocks come from. Each page has one source, and one model.

    def _read(self, snapshot: Snapshot, node: Node, mover: Mover) -> Iterator[Page]:
        def wanted(things: Iterable[T]) -> Iterator[list[tuple[Entry, T]]]:
            pairs = zip(snapshot.entries(), things, strict=False)
            return self._pieces((p for p in pairs if model_of(p[0].key) in mover.spaces), mover)

        is_whole = self._most_bytes is None and len(mover.spaces) == len(snapshot.layouts)
        self._total = snapshot.num_blocks if is_whole else sum(map(len, wanted(repeat(None))))
        for piece in wanted(snapshot.blocks()):
            for _, own in groupby(sorted(piece, key=_model_of_pair), _model_of_pair):
                node.evict(Evict("", everything=True))
                node.put(pairs := list(own))
                yield Page(node.address, [entry for entry, _ in pairs], self._total)

    def _list(self, senders: list[PeerInfo], mover: Mover) -> Iterator[Page]:
        """All their lists as one, in which a block that several hold comes once."""
        lists = [self._entries(mover.pages(sender.address)) for sender in senders]
        merged = heapq.merge(*lists, key=lambda pair: -pair[0].value)
        count, smallest = 0, min(space.block_bytes for space in mover.spaces.values())
        for piece in self._pieces(_distinct(merged) if len(lists) > 1 else merged, mover):
            count += len(piece)
            if self._most_bytes is not None:
                self._total = min(self._total, self._most_bytes // smallest)
            pages: dict[tuple[str, bytes], Page] = {}
            for entry, page in piece:
                empty = Page(page.source, [], 0, page.is_busy)
                pages.setdefault((page.source, model_of(entry.key)), empty).entries.append(entry)
            yield from pages.values()
        if not self._errors:
            self._total = count  # Now that those held twice are known.

    def _pieces(
        self, pairs: Iterable[tuple[Entry, T]], mover: Mover
    ) -> Iterator[list[tuple[Entry, T]]]:
        """As far as `--most` allows."""
        left = self._most_bytes or math.inf

        def fits(pair: tuple[Entry, T]) -> bool:
            nonlocal left
            return (left := left - mover.size_of(pair[0])) >= 0

        return in_pieces(takewhile(fits, pairs), lambda pair: mover.size_of(pair[0]))

    def _entries(self, pages: Iterator[Page]) -> Iterator[tuple[Entry, Page]]:
        try:
            first = next(pages)
            self._total += first.total
            for page in chain([first], pages):
                yield from ((entry, page) for entry in page.entries)
        except PeerError as error:
            self._errors.append(error)

    # Where they go

    def _each(self, pages: Iterator[Page], take: Callable[[Page], bool]) -> None:
        """Until `take` says that it will take no more."""
        moved, first = self._moved, list(islice(pages, 1))
        with progress_bar("copying blocks", self._total) as show:
            for page in chain(first, pages):
                if not take(page):
                    break
                show(moved.copied + moved.skipped)
        moved.listed = self._total

    def _to_nodes(self, pages: Iterator[Page], mover: Mover, names: list[str]) -> None:
        receivers = mover.meet(names, Settings.parse(self._settings).peer_timeout_s)
        self._errors += [PeerError(*refusal) for refusal in receivers.refusals]

        def take(page: Page) -> bool:
            mover.give(page, receivers, self._moved)
            return bool(receivers.room) and not mover.is_late

        if receivers.room:
            self._each(pages, take)
            mover.conclude(self._moved, receivers)

    def _to_file(self, pages: Iterator[Page], node: Node, mover: Mover, out: Path) -> None:
        moved, failed = self._moved, set[str]()

        def take(page: Page) -> bool:
            began_at = time.monotonic()
            if page.source not in failed and not self._fetch(page, node, mover, writer):
                failed.add(page.source)
            mover.rest(began_at, page.is_busy)
            return not mover.is_late

        try:
            layouts = [space.layout for space in mover.spaces.values()]
            with SnapshotWriter(out.resolve(), layouts) as writer:
                self._each(pages, take)
                if moved.left and mover.is_late:
                    moved.fell_short(Cause(Reason.TIMEOUT, "it ran out of time"))
                if writer.num_blocks:
                    is_sound = moved.reason in (Reason.COMPLETE, Reason.MISS) and not self._errors
                    writer.save((path := out if is_sound else free_name(out)).resolve())
                    self._report.out = str(path)
        except OSError as error:
            raise Failure(f"{out}: {cause(error)}") from None

    def _fetch(self, page: Page, node: Node, mover: Mover, writer: SnapshotWriter) -> bool:
        """False if its source has failed."""
        entries, layout = page.entries, mover.spaces[model_of(page.entries[0].key)].layout
        while entries:
            timeout_s = self._deadline.left_s(node.settings.load_timeout_s)
            node.evict(Evict("", everything=True))
            reply = node.fill(Fill("", page.source, layout, entries, timeout_s))
            with node.read(layout, [entry.key for entry in entries[: reply.held]]) as blocks:
                for entry, block in zip(entries, blocks, strict=False):
                    writer.append(block, entry)
                mover.copied_bytes += len(blocks) * layout.block_bytes
            self._moved.copied, entries = writer.num_blocks, entries[reply.held :]
            if reply.reason == Reason.MISS:
                entries = without_first_and_its_tails(entries)
                self._moved.fell_short(Cause(Reason.MISS, f"{page.source} has since evicted some"))
            elif reply.reason and not (reply.held and reply.reason == Reason.TIMEOUT):
                self._moved.fell_short(reply.cause(page.source))
                return False
        return True


def _model_of_pair(pair: tuple[Entry, object]) -> bytes:
    return model_of(pair[0].key)


def _distinct(pairs: Iterator[tuple[Entry, Page]]) -> Iterator[tuple[Entry, Page]]:
    seen: set[bytes] = set()
    for entry, page in pairs:
        if entry.key not in seen:
            seen.add(entry.key)
            yield entry, page
