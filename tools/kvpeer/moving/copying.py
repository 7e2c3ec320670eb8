"""A copy between nodes and files. A file's blocks pass through the command's own small pool."""

import heapq
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from kvpeer.console import BadInput, Failure, cause, progress_bar
from kvpeer.download import free_name
from kvpeer.files.snapshot import Snapshot, SnapshotWriter
from kvpeer.flags import GivenSettings
from kvpeer.moving.nodes import Nodes, meet_all, summary
from kvpeer.peers import Deadline, open_tier
from p2p import Layout, PeerError, PeerInfo, Reason, Settings
from p2p.core.messages import Entry, Fill
from p2p.core.reasons import Cause
from tiering import Moved, Tier
from tiering.moving.mover import Mover, Page, piece_blocks, without_first_and_its_tails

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

    def run(self, source: Path | str, target: Path | str, namespace: str | None) -> Report:
        moved, report = self._moved, self._report
        try:
            with ExitStack() as stack:
                self._run(source, target, namespace, stack)
        except PeerError as error:
            self._errors.append(error)
        if self._errors:
            moved.fell_short(Cause(self._errors[0].reason, str(summary(self._errors))))
        report.listed, report.copied, report.skipped = moved.listed, moved.copied, moved.skipped
        report.reason, report.detail = moved.reason, moved.detail
        report.seconds = self._deadline.elapsed_s()
        return report

    def _run(
        self, source: Path | str, target: Path | str, namespace: str | None, stack: ExitStack
    ) -> None:
        snapshot = Snapshot(source) if isinstance(source, Path) else None
        senders, takers = self._meet(source, target, namespace, snapshot)
        if not (snapshot or senders):
            return
        layout = snapshot.layout if snapshot else _common_layout(senders)
        facing, slots = (takers or senders)[0].address, POOL_PIECES * piece_blocks(layout)
        tier = stack.enter_context(
            open_tier(PeerInfo(facing, layout, False), facing, slots, self._settings)
        )
        mover = Mover(tier._service, layout, self._timeout_s and self._deadline.left_s())
        most = None if self._most_bytes is None else self._most_bytes // layout.block_bytes
        if most == 0:
            raise BadInput(f"--most is less than one block, which has {layout.block_bytes} bytes")
        pages = self._read(snapshot, tier, most) if snapshot else self._list(senders, mover, most)
        try:
            if isinstance(target, Path):
                self._to_file(pages, tier, mover, target)
            else:
                self._to_nodes(pages, mover, [taker.address for taker in takers])
        finally:
            self._report.bytes = self._moved.copied * layout.block_bytes

    def _meet(
        self, source: Path | str, target: Path | str, namespace: str | None, file: Snapshot | None
    ) -> tuple[list[PeerInfo], list[PeerInfo]]:
        """A node that is named on both sides counts on the side that names fewer."""
        sides, namespace = (
            [Nodes(), Nodes()],
            namespace or (file.layout.namespace if file else None),
        )
        # A directory needs a namespace, which the other side can give.
        for at, name in sorted(enumerate([source, target]), key=lambda side: "://" in str(side[1])):
            if isinstance(name, str):
                sides[at] = nodes = meet_all(name, namespace, self._settings, self._deadline)
                nodes.require_one()
                self._errors += nodes.errors
                namespace = namespace or next(
                    (n.layout.namespace for n in _holders(nodes.able)), None
                )
        senders, takers = sides[0].able, sides[1].able
        fewer, more = sorted([takers, senders], key=len)
        if fewer:
            more[:] = [node for node in more if all(node.address != n.address for n in fewer)]
            if not more:
                raise BadInput("FROM and TO are the same nodes")
        return _holders(senders), takers

    # Where blocks come from

    def _read(self, snapshot: Snapshot, tier: Tier, most: int | None) -> Iterator[Page]:
        self._total = min(snapshot.num_blocks, most or snapshot.num_blocks)
        entries, blocks = islice(snapshot.entries(), most), snapshot.blocks()
        while piece := list(islice(entries, piece_blocks(snapshot.layout))):
            tier._pool.forget(tier._pool.keys())
            tier._blocks.put(piece, islice(blocks, len(piece)))
            yield Page(tier.address, piece, self._total)

    def _list(self, senders: list[PeerInfo], mover: Mover, most: int | None) -> Iterator[Page]:
        """All their lists as one, in which a block that several hold comes once."""
        lists = [self._entries(mover.pages(sender.address)) for sender in senders]
        merged = heapq.merge(*lists, key=lambda pair: -pair[0].used_at)
        distinct = _distinct(merged) if len(lists) > 1 else merged
        limited, count = islice(distinct, most), 0
        while piece := list(islice(limited, mover.piece_blocks)):
            self._total, count = min(self._total, most or self._total), count + len(piece)
            pages: dict[str, Page] = {}
            for entry, page in piece:
                own = pages.setdefault(page.source, Page(page.source, [], 0, page.is_busy))
                own.entries.append(entry)
            yield from pages.values()
        if not self._errors:
            self._total = count  # Now that those held twice are known.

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

    def _to_file(self, pages: Iterator[Page], tier: Tier, mover: Mover, out: Path) -> None:
        moved, failed = self._moved, set[str]()

        def take(page: Page) -> bool:
            began_at = time.monotonic()
            if page.source not in failed and not self._fetch(page, tier, writer):
                failed.add(page.source)
            mover.rest(began_at, page.is_busy)
            return not mover.is_late

        try:
            with SnapshotWriter(out.resolve(), tier.layout) as writer:
                self._each(pages, take)
                if moved.left and mover.is_late:
                    moved.fell_short(Cause(Reason.TIMEOUT, "it ran out of time"))
                if writer.num_blocks:
                    is_sound = moved.reason in (Reason.COMPLETE, Reason.MISS) and not self._errors
                    writer.save((path := out if is_sound else free_name(out)).resolve())
                    self._report.out = str(path)
        except OSError as error:
            raise Failure(f"{out}: {cause(error)}") from None

    def _fetch(self, page: Page, tier: Tier, writer: SnapshotWriter) -> bool:
        """False if its source has failed."""
        entries = page.entries
        while entries:
            timeout_s = self._deadline.left_s(tier.settings.load_timeout_s)
            tier._pool.forget(tier._pool.keys())
            reply = tier._blocks.fill(Fill("", page.source, tier.layout, entries, timeout_s))
            with tier.get(entry.key for entry in entries[: reply.held]) as blocks:
                for entry, block in zip(entries, blocks, strict=False):
                    writer.append(block, entry)
            self._moved.copied, entries = writer.num_blocks, entries[reply.held :]
            if reply.reason == Reason.MISS:
                entries = without_first_and_its_tails(entries)
                self._moved.fell_short(Cause(Reason.MISS, f"{page.source} has since evicted some"))
            elif reply.reason and not (reply.held and reply.reason == Reason.TIMEOUT):
                self._moved.fell_short(reply.cause(page.source))
                return False
        return True


def _holders(nodes: Sequence[PeerInfo]) -> list[PeerInfo]:
    """Those that may hold blocks. An empty one may have no layout of its own yet."""
    return [
        node
        for node in nodes
        if node.status
        and (node.status.pool.stored != 0 or (node.status.disk and node.status.disk.stored))
    ]


def _common_layout(nodes: Sequence[PeerInfo]) -> Layout:
    """It states every field that any of them does, since a receiver compares only those."""
    common = max((node.layout for node in nodes), key=lambda layout: layout.fingerprint)
    for node in nodes:
        if differences := common.differences(node.layout):
            name, (usual, its) = next(iter(differences.items()))
            why = f"{name} is {its!r} at {node.address} and {usual!r} at another"
            raise PeerError(Reason.INCOMPATIBLE, f"FROM holds two models: {why}")
        common = replace(common, fields={**common.fields, **node.layout.fields})
    return common


def _distinct(pairs: Iterator[tuple[Entry, Page]]) -> Iterator[tuple[Entry, Page]]:
    seen: set[bytes] = set()
    for entry, page in pairs:
        if entry.key not in seen:
            seen.add(entry.key)
            yield entry, page
