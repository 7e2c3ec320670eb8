"""The client role's fetches. Each is one round with a kvpeer server, and several with a stock one.

A fence closes the window that peers write through. It abandons every round that may use it, and the
fetches that were healthy ask for the rest of their blocks: over TCP, or through the new window.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from p2p.core import stock
from p2p.core.client.liveness import Liveness
from p2p.core.client.quarantine import Quarantine
from p2p.core.client.round import (
    LIVE,
    QUARANTINED,
    RECEIVING,
    TRANSITIONS,
    ClientRound,
    ClientState,
    Event,
)
from p2p.core.client.waitlist import Waiter, Waitlist
from p2p.core.clock import Timer
from p2p.core.effects import Checksum, Context, FenceWindow, IssueTicket, RevokeTicket
from p2p.core.health import Meter
from p2p.core.messages import (
    CHECKSUM_BYTES,
    LONGEST_S,
    ORIGIN_BYTES,
    AbortAck,
    AbortFetch,
    Failing,
    FetchBlocks,
    Lookup,
    LookupResp,
    NewWindow,
    RoundMessage,
    SliceDone,
    TransferDone,
    too_long_for_a_frame,
)
from p2p.core.reasons import COMPLETE, MISS, Cause, Reason
from p2p.core.requests import Fetch
from p2p.core.session.session import Session
from p2p.core.session.table import Sessions
from p2p.core.tenants import plain_id
from transports import Endpoint
from transports.paths import best_path


@dataclass(eq=False)
class _Progress:
    unsent: Sequence[int]  # Indexes into the fetch that no round has asked for.
    timer: Timer
    rounds: list[ClientRound] = field(default_factory=list)
    waiter: Waiter | None = None
    meter: Meter | None = None
    failure: Cause | None = None
    is_told: bool = False


class Fetcher:
    def __init__(
        self,
        context: Context,
        sessions: Sessions,
        waitlist: Waitlist,
        liveness: Liveness,
        spent: stock.SpentOffers,
    ) -> None:
        self._context, self._sessions, self._waitlist = context, sessions, waitlist
        self._liveness, self._spent = liveness, spent
        self._fetches: dict[Fetch, _Progress] = {}
        self.rounds: dict[tuple[Session, str], ClientRound] = {}
        self.quarantine = Quarantine(context, self._close_window)
        self.window_is_open = True

    def __len__(self) -> int:
        return len(self._fetches)

    # What the caller asks

    def start(self, fetch: Fetch) -> None:
        self._track(fetch).unsent = range(len(fetch.keys))
        if problem := too_long_for_a_frame(fetch.keys):
            self._fall_short(fetch, Cause(Reason.TOO_LARGE, problem))
        self._review(fetch)

    def adopt(self, fetch: Fetch, session: Session, id: str, verify: bool) -> None:
        """Receive a round that the server has started by itself."""
        self._track(fetch).unsent = range(len(fetch.keys))
        self._open_round(fetch, session, id, len(fetch.keys), ClientState.FETCHING).verify = verify

    def stop(self, fetch: Fetch, cause: Cause) -> None:
        if progress := self._fetches.get(fetch):
            live = [round for round in progress.rounds if round.state in LIVE]
            if live or progress.unsent:
                self._fall_short(fetch, cause)
            for round in live:
                self._give_up(round)
            self._review(fetch)

    def stop_all(self, cause: Cause) -> None:
        for fetch in list(self._fetches):
            self.stop(fetch, cause)
        self.quarantine.review()

    def busy_at(self, fetch: Fetch) -> float:
        progress = self._fetches.get(fetch)
        if progress and progress.rounds:
            return self._liveness.busy_at(progress.rounds[-1].session, progress.rounds[-1].id)
        session = fetch.space.sessions.get(fetch.peer)
        return self._liveness.busy_at(session) if session else -math.inf

    def _track(self, fetch: Fetch) -> _Progress:
        progress = self._fetches[fetch] = _Progress([], Timer(self._context.clock))
        late = Cause(Reason.TIMEOUT, f"{fetch.peer} did not finish in time")
        progress.timer.set(fetch.deadline_at, partial(self.stop, fetch, late))
        return progress

    # Starting rounds

    def _send_rounds(self, fetch: Fetch, session: Session) -> None:
        context, progress = self._context, self._fetches[fetch]
        progress.waiter, size = None, len(progress.unsent)
        is_held = any(round.state in QUARANTINED for round in progress.rounds)
        if not self.window_is_open and (is_held or not session.reach):
            return  # The end of the fence, or of its own quarantine, brings it back here.
        if fetch.offer is None and progress.meter is None:  # A hand-off's pace is its producer's.
            progress.meter = Meter(context.clock, context.health.of(session.address))
        if not session.is_stock:
            self._ask(
                self._open_round(fetch, session, context.new_id(), size, ClientState.FETCHING)
            )
        elif distrust := stock.distrust(session):
            self._fall_short(fetch, distrust)
        elif session.window != context.endpoint:
            self._sessions.close(session)
        elif fetch.offer is None:
            size = stock.blocks_per_round(fetch.space.block_bytes)
            round = self._open_round(fetch, session, context.new_id(), size, ClientState.LOOKING)
            session.send(Lookup(round.id, round.keys_and_slots(0, size)[0], round_seq=0))
        elif self._spent.spend(session, fetch.offer):
            self._ask(
                self._open_round(fetch, session, plain_id(fetch.offer), size, ClientState.FETCHING)
            )
        else:
            self._fall_short(fetch, stock.SERVED_ONCE)
        self._review(fetch)

    def _open_round(
        self, fetch: Fetch, session: Session, id: str, size: int, state: ClientState
    ) -> ClientRound:
        progress = self._fetches[fetch]
        indexes, progress.unsent = progress.unsent[:size], progress.unsent[size:]
        verify = self._context.settings.verify and not session.is_stock
        round = ClientRound(id, session, fetch, indexes, verify, state, bytearray(len(indexes)))
        self.rounds[session, id] = round
        progress.rounds.append(round)
        session.users += 1
        # A stock producer that is still computing says nothing at all.
        timed = not session.is_stock or fetch.offer is None
        self._liveness.watch(session, id, len(indexes), partial(self._lost, round), timed)
        return round

    def _ask(self, round: ClientRound) -> None:
        fetch, session, window = round.fetch, round.session, self._context.endpoint
        message = FetchBlocks(round.id, *round.keys_and_slots(0, len(round.indexes)), round_seq=0)
        if not session.is_stock:
            message.timeout_s = min(max(fetch.deadline_at - self._context.now, 0.0), LONGEST_S)
            message.verify, message.offer = round.verify, fetch.offer
            message.background = fetch.is_background
            if session.window != window:
                message.window = NewWindow(window.metadata, window.base_addr)
        if (ours := self._context.reach) and (theirs := session.reach):
            is_tcp = not self.window_is_open or best_path(ours, theirs).name == "tcp"
            round.tcp_only = message.tcp_only = is_tcp
            round.sums = [0] * len(round.indexes) if round.verify else None
            self._context.emit(
                IssueTicket(round.id, fetch.space, message.keys, message.block_indexes, round.sums)
            )
        session.send(message)

    # What the server says

    def receive(self, session: Session, message: RoundMessage) -> None:
        round = self.rounds.get((session, message.kv_request_id))
        if isinstance(message, AbortAck) and message.settled:
            self.quarantine.writes_ended((session, message.kv_request_id))
        if round is None:
            return
        match message:
            case LookupResp() if round.state is ClientState.LOOKING:
                self._on_lookup_resp(round, message)
            case SliceDone():
                session.path = message.path
                self._confirm(round, message)
            case TransferDone(success=True) if session.is_stock and round.state in RECEIVING:
                self._confirm(round, SliceDone(message.kv_request_id, 0, len(round.indexes)))
            case Failing() if round.state in RECEIVING:
                self.stop(round.fetch, message.cause(session.address))
            case TransferDone():
                self._on_transfer_done(round, message)
            case AbortAck(settled=True) if round.state is ClientState.ABANDONED:
                self._happen(round, Event.WRITES_ENDED)
        self._review(round.fetch)

    def destinations(self, session: Session, id: str, start: int, count: int) -> list[int] | None:
        """The slots for an announced slice, or None if nobody wants it any more."""
        round = self.rounds.get((session, id))
        if round is None or not round.awaits(start, count):
            return None
        round.announced[start] = count
        return round.keys_and_slots(start, count)[1]

    def _on_lookup_resp(self, round: ClientRound, answer: LookupResp) -> None:
        held = [*answer.hits[: len(round.indexes)], False].index(False)
        if held < len(round.indexes):
            self._fall_short(round.fetch, MISS)
            round.indexes, round.confirmed = round.indexes[:held], round.confirmed[:held]
        if held:
            self._ask(round)
        self._happen(round, Event.ASKED if held else Event.GAVE_UP)

    def _on_transfer_done(self, round: ClientRound, done: TransferDone) -> None:
        if round.state in RECEIVING:
            self._fall_short(round.fetch, done.cause(round.session.address))
        if done.success or not round.session.is_stock:
            self._happen(round, Event.WRITES_ENDED if done.settled else Event.MAY_STILL_LAND)
        elif round.state in RECEIVING:
            self._give_up(round)

    def _confirm(self, round: ClientRound, done: SliceDone) -> None:
        start, count, checksums = done.start, done.count, done.checksums
        never_received = self._context.ordered and round.announced.get(start) != count
        if never_received or not round.awaits(start, count):
            return
        round.confirmed[start : start + count] = b"\1" * count
        indexes = round.indexes[start : start + count]
        if len(done.origins) == count * ORIGIN_BYTES:
            round.fetch.space.owner.set_origins(round.keys_and_slots(start, count)[1], done.origins)
        if round.verify:
            round.checks += 1
            reply = partial(self._checked, round, indexes, checksums)
            keys, slots = round.keys_and_slots(start, count)
            known = round.sums and round.sums[start : start + count]
            self._context.emit(Checksum(round.fetch.space, keys, slots, reply, known=known))
        else:
            self._arrived(round.fetch, indexes)
        if 0 not in round.confirmed:
            self._happen(round, Event.WRITES_ENDED)

    def _checked(
        self, round: ClientRound, indexes: Sequence[int], theirs: bytes, ours: bytes | None
    ) -> None:
        round.checks -= 1
        if ours is None:
            self._fall_short(round.fetch, Cause(Reason.TRANSFER_FAILED, "could not sum the blocks"))
            self._happen(round, Event.BAD_BLOCK)
            self._review(round.fetch)
            return
        good = indexes
        if ours != theirs:
            spans = (slice(at, at + CHECKSUM_BYTES) for at in range(0, len(ours), CHECKSUM_BYTES))
            good = [i for i, at in zip(indexes, spans, strict=True) if ours[at] == theirs[at]]
        if bad := len(indexes) - len(good):
            detail = f"{bad} blocks from {round.session.address} failed their checksums"
            self._context.counts["checksum_failures"] += bad
            suspects = [round.fetch.keys[i] for i in sorted(set(indexes).difference(good))]
            round.session.send(Lookup(self._context.new_id(), suspects, 0, False, damaged=True))
            self._context.warn("corrupt blocks", detail)
            self._fall_short(round.fetch, Cause(Reason.CORRUPT, detail))
            self._happen(round, Event.BAD_BLOCK)
        self._arrived(round.fetch, good)
        self._review(round.fetch)

    def _arrived(self, fetch: Fetch, indexes: Sequence[int]) -> None:
        num_bytes = len(indexes) * fetch.space.block_bytes
        self._context.counts.update(blocks_received=len(indexes), bytes_received=num_bytes)
        if not fetch.is_background:
            self._context.foreground_at = self._context.now
        if meter := self._fetches[fetch].meter:
            meter.arrived(num_bytes)
        self._context.call(fetch.listener.arrived, indexes)

    # Ending

    def _happen(self, round: ClientRound, event: Event) -> None:
        before = round.state
        after = TRANSITIONS.get((before, event), before)
        round.state = after = (
            ClientState.SETTLED if round.tcp_only and after in QUARANTINED else after
        )
        if before in LIVE and after not in LIVE:
            if round.session.reach:
                self._context.emit(RevokeTicket(round.id))
            self._liveness.forget(round.session, round.id)
        if after in QUARANTINED and before not in QUARANTINED:
            self.quarantine.add(round)
        elif before in QUARANTINED and after not in QUARANTINED:
            self.quarantine.remove(round)

    def _give_up(self, round: ClientRound) -> None:
        if round.state in RECEIVING:
            round.session.send(AbortFetch(round.id, round_seq=0))
        self._happen(round, Event.GAVE_UP)

    def _lost(self, round: ClientRound, cause: Cause) -> None:
        if round.state in LIVE:
            self.stop(round.fetch, cause)

    def _fall_short(self, fetch: Fetch, cause: Cause) -> None:
        """It asks for nothing more, but its live rounds may finish."""
        progress = self._fetches[fetch]
        progress.unsent, progress.failure = [], progress.failure or cause

    def _review(self, fetch: Fetch) -> None:
        progress = self._fetches.get(fetch)
        if progress is None:
            return
        for round in [
            r for r in progress.rounds if r.state is ClientState.SETTLED and not r.checks
        ]:
            progress.rounds.remove(round)
            del self.rounds[round.session, round.id]
            round.session.users -= 1
            stock.close_id(round.session, round.id)
        if progress.unsent:
            has_room = len(progress.rounds) < stock.ROUNDS_IN_FLIGHT
            if has_room and progress.waiter is None:
                admit, refuse = partial(self._send_rounds, fetch), partial(self.stop, fetch)
                size, is_handoff = len(progress.unsent), fetch.offer is not None
                progress.waiter = Waiter(fetch.space, fetch.peer, admit, refuse, size, is_handoff)
                self._waitlist.join(progress.waiter)
            return
        if progress.waiter:
            self._waitlist.leave(progress.waiter)
        if any(round.checks or round.state in LIVE for round in progress.rounds):
            return
        if not progress.is_told:
            progress.is_told, cause = True, progress.failure or COMPLETE
            progress.timer.cancel()
            if progress.meter:
                progress.meter.ended(cause.reason)
            self._context.call(fetch.listener.ended, cause)
            is_blocked = cause.reason in (Reason.STALLED, Reason.TRANSFER_FAILED)
            if is_blocked and self._context.needs_new_window():
                self._close_window()
        if not progress.rounds:
            del self._fetches[fetch]
            self._context.call(fetch.listener.released)

    # The fence. It concerns every round, so they take turns, in the order that they are queued.

    def _close_window(self) -> None:
        if self.window_is_open:
            self.window_is_open = False
            for round in self.rounds.values():
                self._context.soon(self._set_aside, round)
            self._context.soon(self._fence)

    def _set_aside(self, round: ClientRound) -> None:
        if round.state in LIVE and not round.tcp_only:
            progress = self._fetches[round.fetch]
            if progress.failure is None or progress.failure.reason is Reason.MISS:
                progress.unsent = sorted([*round.unconfirmed(), *progress.unsent])
            self._give_up(round)
            self._review(round.fetch)

    def _fence(self) -> None:
        self._context.emit(FenceWindow(self._fenced))

    def _fenced(self, window: Endpoint | None) -> None:
        context = self._context
        if window is None:  # No window is open until a fence succeeds.
            Timer(context.clock).set_in(context.settings.stall_timeout_s, self._fence)
            return
        if not any(round.checks for round in self.rounds.values()):  # One may yet show a lie.
            self.quarantine.window_fenced(context.endpoint)
        context.endpoint = window
        context.counts["fences"] += 1
        for round in self.quarantine.rounds:
            context.soon(self._happen, round, Event.FENCED)
        context.soon(self._open_window)

    def _open_window(self) -> None:
        self.window_is_open = True
        self.quarantine.review()
        for fetch in self._fetches:
            self._context.soon(self._review, fetch)
