"""One round of the server role, from its request to the end of its last write.

    ANSWERING → ended                 a lookup that pins nothing
    HOLDING → SENDING → ended         a stock client's lookup, then its fetch
              SENDING → DRAINING → ended

Blocks go in the order asked, a slice at a time, up to the first that is missing or fails.
A draining round starts no write and waits for those that are posted, fencing them if they take
too long. Only then does it unpin its blocks and tell the client that it has ended, once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from p2p.core.clock import Timer
from p2p.core.effects import Checksum, Context, FenceWrites
from p2p.core.messages import AbortAck, Failing, LookupResp, SliceDone, TransferDone
from p2p.core.reasons import Reason
from p2p.core.server.offers import Offers
from p2p.core.server.supply import LOOKAHEAD_KEYS, Supply
from p2p.core.session.session import Session
from transports import Completion, Endpoint, Outcome, Write
from transports.data import BLANK, Ticket


class ServerState(Enum):
    ANSWERING = auto()
    HOLDING = auto()
    SENDING = auto()
    DRAINING = auto()
    ENDED = auto()


@dataclass(frozen=True)
class Order:
    """What a client has asked to be sent."""

    keys: list[bytes]
    destinations: list[int]
    target: Endpoint
    timeout_s: float
    verify: bool
    offer: str | None
    is_background: bool = False
    tcp_only: bool = False


@dataclass(eq=False)
class Slice:
    round: "ServerRound"
    write_id: int
    start: int
    count: int
    posted_at: float
    moved_at: float  # When it, or a write queued before it, was last known to be moving.
    queue_bytes: int
    outcome: Outcome | None = None
    checksums: bytes | None = None
    origins: bytes = b""

    @property
    def is_sending(self) -> bool:
        is_done = self.outcome is not None and self.checksums is not None
        return not is_done and self.round.state is ServerState.SENDING


class ServerRound:
    def __init__(
        self,
        context: Context,
        offers: Offers,
        on_change: Callable[["ServerRound"], None],
        session: Session,
        id: str,
        seq: int,
    ) -> None:
        self._context, self._offers, self._on_change = context, offers, on_change
        self.session, self.id, self.seq = session, id, seq
        self.state = ServerState.HOLDING
        self._timer = Timer(context.clock)
        self.order: Order | None = None
        self.slices: list[Slice] = []
        self.size = 0  # Keys named so far.
        self._supply = Supply(context, session.space, pin=True, on_found=self._advance)
        self._lookups: list[list[bytes]] = []
        # Positions in the order: sent <= found, and nothing from `stop` on will be confirmed.
        self._asked = self._found = self._sent = self._stop = 0
        self._reason, self._detail = Reason.COMPLETE, ""
        self._settled = True
        self._abort_asked = False

    @property
    def ready_blocks(self) -> int:
        return min(self._found, self._stop) - self._sent if self.state is ServerState.SENDING else 0

    @property
    def unsent_blocks(self) -> int:
        return max(self._stop - self._sent, 0) if self.state is ServerState.SENDING else 0

    # What the client asks

    def look_up(self, keys: list[bytes], pin: bool) -> None:
        if not pin:
            self.state = ServerState.ANSWERING
            self._supply = Supply(
                self._context, self.session.space, pin=False, on_found=self._advance
            )
        if not self._timer.is_set:
            self._time_out_in(self._context.settings.hold_timeout_s)
        self.size += len(keys)
        self._lookups.append(keys)
        self._supply.find(keys)
        self._advance()

    def send(self, order: Order) -> None:
        self.order, self.state = order, ServerState.SENDING
        self.size = max(self.size, len(order.keys))
        self._stop, self._supply.is_use = len(order.keys), not order.is_background
        self._time_out_in(order.timeout_s)
        if order.offer is not None:
            self._supply.is_handoff = True
            self._offers.claim(order.offer, self)
        self._advance()

    def abort(self) -> None:
        self._abort_asked = True
        self.drain(Reason.CANCELLED)

    # What the producer does

    def renamed(self, id: str) -> None:
        assert self.order
        self.order = replace(self.order, offer=id)

    def offered(self, keys: list[bytes] | None) -> None:
        """The offer has gained `keys`. With None it has ended, so look once more for the rest."""
        if self.state is ServerState.SENDING:
            absent = self._supply.absent
            self._supply.find(list(absent if keys is None else filter(absent.__contains__, keys)))
            self._advance()

    # Sending

    def post(self, most_blocks: int, ahead_bytes: int) -> Slice:
        assert self.order is not None
        order, context = self.order, self._context
        start, count = self._sent, min(most_blocks, self.ready_blocks)
        self._sent, write_id = start + count, context.serial()
        keys = order.keys[start : self._sent]
        sources = list(map(self._supply.slots.__getitem__, keys))
        queue_bytes = ahead_bytes + count * order.target.block_len
        slice = Slice(self, write_id, start, count, context.now, context.awake.now, queue_bytes)
        if BLANK not in sources:
            slice.origins = self.session.space.owner.origins(sources)
        self.slices.append(slice)
        if not order.is_background:
            context.foreground_at = context.now
        destinations, ticket = order.destinations[start : self._sent], self._ticket(order, start)
        context.emit(Write(write_id, order.target, sources, destinations, ticket))
        if order.verify:
            reply = partial(self._summed, slice)
            context.emit(Checksum(self.session.space, keys, sources, reply, is_stored=True))
        else:
            slice.checksums = b""
        self._look_ahead(order)
        return slice

    def completed(self, slice: Slice, completion: Completion) -> None:
        if completion.outcome is not Outcome.UNKNOWN:
            slice.outcome = completion.outcome
        is_broken, path = completion.outcome is Outcome.BROKEN, completion.path
        # The client fences TCP by itself, and breaks a write whenever it gives up.
        is_cut = is_broken and path is not None and path.name == "tcp"
        if is_broken and not is_cut:
            self._settled = False
        self.session.path = path or self.session.path
        if completion.outcome is not Outcome.DONE and self.state is ServerState.SENDING:
            detail = f"a write to {self.session.address} failed: {completion.detail}"
            if not is_cut:
                self._context.warn("write failed", detail)
            self.stop_at(slice.start, Reason.TRANSFER_FAILED, detail)
        self._review_slice(slice)

    def stop_at(self, index: int, reason: Reason, detail: str = "") -> None:
        """Give up from `index` on. The slices before it are a useful prefix, and may finish."""
        if self.state is ServerState.SENDING and index < self._stop:
            self._stop, self._reason, self._detail = index, reason, detail[:400]
            self._advance()

    def _ticket(self, order: Order, start: int) -> Ticket | None:
        peer = self.session
        if peer.reach is None:
            return None
        return Ticket(peer.address, peer.reach, self.id, start, order.tcp_only, peer.origin)

    def _summed(self, slice: Slice, checksums: bytes | None) -> None:
        if checksums is None:
            self.drain(Reason.TRANSFER_FAILED, "it could not sum its blocks")
        slice.checksums = checksums or b""
        self._review_slice(slice)

    def _review_slice(self, slice: Slice) -> None:
        if slice.outcome is None or slice.checksums is None:
            self._on_change(self)
            return
        self.slices.remove(slice)
        if slice.outcome is Outcome.DONE and self.state is ServerState.SENDING:
            num_bytes = slice.count * self.session.space.block_bytes
            self._context.counts.update(blocks_sent=slice.count, bytes_sent=num_bytes)
            if not self.session.is_stock:
                path = self.session.path
                self.session.send(
                    SliceDone(
                        self.id, slice.start, slice.count, slice.checksums, path, slice.origins
                    )
                )
        self._advance()

    def _advance(self) -> None:
        if self._lookups and not self._supply.unanswered:
            self._answer_lookups()
        if self.state is ServerState.SENDING and self.order:
            self._match(self.order)
            if self._sent >= self._stop and all(s.start >= self._stop for s in self.slices):
                self.drain(self._reason, self._detail)
        elif self.state is ServerState.DRAINING and not self.slices:
            self._end()
        self._on_change(self)

    def _answer_lookups(self) -> None:
        pinned = self.state is not ServerState.ANSWERING
        for keys in self._lookups:
            hits = list(map(self._supply.slots.__contains__, keys))
            self.session.send(LookupResp(self.id, keys if pinned else [], hits))
        self._lookups = []
        if not pinned:
            self.state = ServerState.ENDED
            self._timer.cancel()

    def _match(self, order: Order) -> None:
        self._look_ahead(order)
        self._found = self._supply.leading(order.keys, self._found)
        if self._found >= min(self._asked, self._stop) or self._supply.unanswered:
            return
        ending = Reason.MISS if order.offer is None else self._offers.ending(order.offer)
        if ending and order.keys[self._found] in self._supply.lacks_room_for:
            ending = Reason.NO_SPACE
        if ending:
            self._stop, self._reason, self._detail = self._found, ending, ""

    def _look_ahead(self, order: Order) -> None:
        if self._asked < self._stop and self._asked - self._sent <= LOOKAHEAD_KEYS // 2:
            asked, self._asked = self._asked, min(self._sent + LOOKAHEAD_KEYS, self._stop)
            self._supply.find(order.keys[asked : self._asked])

    # Ending

    def drain(self, reason: Reason, detail: str = "") -> None:
        if self.state in (ServerState.DRAINING, ServerState.ENDED):
            return
        if self.session.is_stock:
            for keys in self._lookups:  # It drops the session if a lookup goes unanswered.
                self.session.send(LookupResp(self.id, keys, [False] * len(keys)))
        elif self.slices and not self._abort_asked:
            self.session.send(Failing(self.id, reason=reason, detail=detail))
        self._lookups = []
        self.state, self._reason, self._detail = ServerState.DRAINING, reason, detail
        if self.slices:
            self._timer.set_in(self._context.settings.drain_timeout_s, self._fence_writes)
            self.hurry()
        self._advance()

    def hurry(self) -> None:
        """A reset waits less for a draining round's writes."""
        if self._timer.is_set and self._context.fence_by < self._timer.at:
            self._timer.set(self._context.fence_by, self._fence_writes)

    def _time_out_in(self, seconds: float) -> None:
        self._timer.set_in(seconds, partial(self.drain, Reason.TIMEOUT))

    def _fence_writes(self) -> None:
        self._context.counts["write_fences"] += 1
        self._context.emit(FenceWrites([s.write_id for s in self.slices if not s.outcome]))

    def _end(self) -> None:
        self.state = ServerState.ENDED
        self._timer.cancel()
        self._supply.close()
        if self.order and self.order.offer is not None:
            self._offers.unclaim(self.order.offer, self)
            if self.session.is_stock:
                self._offers.release(self.order.offer)  # It sends no notice of its own.
        if self._abort_asked:
            self.session.send(AbortAck(self.id, self.seq, self._settled))
        elif self.order or not self.session.is_stock:
            success = self._reason is Reason.COMPLETE
            done = TransferDone(self.id, success, self.seq, self._settled)
            if not success:
                done.reason, done.detail = self._reason, self._detail
            self.session.send(done)
