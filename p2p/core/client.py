"""The client role: the side that receives blocks.

A fetch is one round with a kvpeer server, and several with a stock one. A round owns its slots:

    LOOKING → FETCHING → ended
              FETCHING → ABANDONED → ended

A write cannot be cancelled, so a deadline only ever abandons a round. The caller is told, and the
slots stay in quarantine until there is evidence that nothing more will land in them: the server's
word that its writes have ended, or a fence. A broken session is not evidence.

A fence closes the window that all peers write through. It abandons every round, and the fetches
that were healthy ask for the rest of their blocks through the new window.
"""

import math
from functools import partial

from p2p.core import stock
from p2p.core.claims import Claims
from p2p.core.client_round import Progress, Round, State
from p2p.core.effects import Checksum, Context, FenceWindow
from p2p.core.lobby import Lobby, Visit
from p2p.core.messages import (
    AbortAck,
    AbortFetch,
    Failing,
    FetchBlocks,
    Lookup,
    LookupResp,
    RoundMessage,
    SliceDone,
    TransferDone,
    Window,
    too_long_for_a_frame,
)
from p2p.core.reasons import Reason
from p2p.core.requests import Fetch
from p2p.core.session import Session
from p2p.core.session import State as SessionState
from p2p.core.sessions import Sessions
from p2p.core.silence import Silence, reason_in
from transports import Endpoint

CHECKSUM_BYTES = 8

# A quarantine that holds this share of the pool is fenced after a stall timeout, not a drain one.
LARGE_QUARANTINE = 0.25


class Client:
    def __init__(
        self, context: Context, sessions: Sessions, lobby: Lobby, silence: Silence, claims: Claims
    ) -> None:
        self._context = context
        self._sessions = sessions
        self._lobby = lobby
        self._silence = silence
        self._claims = claims
        self._fetches: dict[Fetch, Progress] = {}
        self.rounds: dict[tuple[Session, str], Round] = {}
        self._window_is_open = True
        self._fence_again_at = math.inf  # After a failed fence, which leaves no window open.

    def __len__(self) -> int:
        return len(self._fetches)

    def uses(self, session: Session) -> bool:
        return any(round.session is session for round in self.rounds.values())

    def quarantined_slots(self) -> int:
        abandoned = (r for r in self.rounds.values() if r.state is State.ABANDONED)
        return sum(round.confirmed.count(0) for round in abandoned)

    # What the caller asks

    def start(self, fetch: Fetch) -> None:
        progress = self._fetches[fetch] = Progress(fetch, list(range(len(fetch.keys))))
        if problem := too_long_for_a_frame(fetch.keys):
            self._note(progress, Reason.TOO_LARGE, problem)
        self._review_fetch(progress)

    def adopt(self, fetch: Fetch, session: Session, id: str, verify: bool) -> None:
        """Receive a round that the server has started by itself."""
        progress = self._fetches[fetch] = Progress(fetch, [])
        self._open_round(progress, session, id, list(range(len(fetch.keys)))).verify = verify

    def cancel(self, fetch: Fetch, reason: Reason = Reason.CANCELLED, detail: str = "") -> None:
        if progress := self._fetches.get(fetch):
            self._stop(progress, reason, detail)

    def cancel_all(self) -> None:
        for fetch in list(self._fetches):
            self.cancel(fetch)

    @property
    def can_adopt(self) -> bool:
        return self._window_is_open

    # Starting rounds

    def _send_rounds(self, progress: Progress, session: Session) -> None:
        progress.visit = None
        fetch = progress.fetch
        if not self._window_is_open:
            return  # The end of the fence brings it back here.
        if not session.is_stock:
            indexes, progress.unsent = progress.unsent, []
            self._ask(self._open_round(progress, session, self._context.new_id(), indexes))
        elif session.window != self._context.endpoint:
            self._sessions.close(session)
            self._review_fetch(progress)
        elif fetch.offer is None:
            size = stock.blocks_per_round(self._context.endpoint.block_len)
            while progress.unsent and len(progress.rounds) < stock.ROUNDS_IN_FLIGHT:
                indexes, progress.unsent = progress.unsent[:size], progress.unsent[size:]
                round = self._open_round(progress, session, self._context.new_id(), indexes)
                round.state = State.LOOKING
                session.send(Lookup(round.id, [fetch.keys[i] for i in indexes], round_seq=0))
        elif self._claims.spend(session, fetch.offer):
            indexes, progress.unsent = progress.unsent, []
            self._ask(self._open_round(progress, session, fetch.offer, indexes))
        else:
            self._stop(progress, Reason.MISS, "a stock producer serves each hand-off only once")

    def _open_round(
        self, progress: Progress, session: Session, id: str, indexes: list[int]
    ) -> Round:
        verify = self._context.settings.verify and not session.is_stock
        round = Round(id, session, progress, indexes, verify, heard_at=self._context.now)
        round.confirmed = bytearray(len(indexes))
        self.rounds[session, id] = round
        progress.rounds.append(round)
        return round

    def _ask(self, round: Round) -> None:
        fetch, window = round.progress.fetch, self._context.endpoint
        keys = [fetch.keys[i] for i in round.indexes]
        message = FetchBlocks(round.id, keys, [fetch.slots[i] for i in round.indexes], round_seq=0)
        if not round.session.is_stock:
            message.timeout_s = min(max(fetch.deadline_at - self._context.now, 0.0), 86_400.0)
            message.verify, message.offer = round.verify, fetch.offer
            if round.session.window != window:
                message.window = Window(window.metadata, window.base_addr)
        round.state = State.FETCHING
        round.session.send(message)

    # What the server says

    def receive(self, session: Session, message: RoundMessage) -> None:
        round = self.rounds.get((session, message.kv_request_id))
        if round is None:
            return
        round.heard_at = self._context.now
        match round.state, message:
            case State.LOOKING, LookupResp() as answer:
                self._on_lookup_resp(round, answer)
            case State.FETCHING, SliceDone(start=start, count=count, checksums=checksums):
                self._confirm(round, start, count, checksums)
            case State.FETCHING, TransferDone(success=True) if session.is_stock:
                self._confirm(round, 0, len(round.indexes), b"")
            case State.FETCHING, Failing() as failing:
                self._stop(round.progress, *reason_in(session, failing))
            case State.FETCHING | State.ABANDONED, TransferDone() as done:
                self._on_transfer_done(round, done)
            case State.ABANDONED, AbortAck(settled=True):
                round.writes_ended = True
        self._review_round(round)

    def still_working(self, session: Session, id: str) -> None:
        if round := self.rounds.get((session, id)):
            round.heard_at = self._context.now

    def destinations(self, session: Session, id: str, start: int, count: int) -> list[int] | None:
        """The slots for an announced slice, or None if nobody wants it any more."""
        round = self.rounds.get((session, id))
        if round is None or round.state is not State.FETCHING or not round.awaits(start, count):
            return None
        round.announced.add((start, count))
        return [round.progress.fetch.slots[i] for i in round.indexes[start : start + count]]

    def _on_lookup_resp(self, round: Round, answer: LookupResp) -> None:
        held = [*answer.hits[: len(round.indexes)], False].index(False)
        if held < len(round.indexes):
            self._note(round.progress, Reason.MISS, "")
            del round.indexes[held:], round.confirmed[held:]
        if held:
            self._ask(round)
        else:
            round.writes_ended = True

    def _on_transfer_done(self, round: Round, done: TransferDone) -> None:
        if done.success or not round.session.is_stock:
            round.writes_ended = True
            round.needs_fence |= not done.settled
        if round.state is State.FETCHING and 0 in round.confirmed:
            self._note(round.progress, *reason_in(round.session, done))
            self._abandon(round)

    def _confirm(self, round: Round, start: int, count: int, checksums: bytes) -> None:
        never_received = self._context.ordered and (start, count) not in round.announced
        if never_received or not round.awaits(start, count):
            return
        round.confirmed[start : start + count] = b"\1" * count
        round.writes_ended = 0 not in round.confirmed
        fetch, indexes = round.progress.fetch, round.indexes[start : start + count]
        if not round.verify:
            self._arrived(fetch, indexes)
            return
        round.checks += 1
        keys, slots = [fetch.keys[i] for i in indexes], [fetch.slots[i] for i in indexes]
        self._context.emit(Checksum(keys, slots, partial(self._checked, round, indexes, checksums)))

    def _checked(self, round: Round, indexes: list[int], theirs: bytes, ours: bytes) -> None:
        round.checks -= 1
        good = indexes
        if ours != theirs:
            spans = (slice(at, at + CHECKSUM_BYTES) for at in range(0, len(ours), CHECKSUM_BYTES))
            good = [i for i, at in zip(indexes, spans, strict=True) if ours[at] == theirs[at]]
        if bad := len(indexes) - len(good):
            # The server said that these had landed. If they have not, they still might.
            round.needs_fence = True
            detail = f"{bad} blocks from {round.session.address} failed their checksums"
            self._context.counts["checksum_failures"] += bad
            self._context.warn("corrupt blocks", detail)
            self._note(round.progress, Reason.CORRUPT, detail)
        self._arrived(round.progress.fetch, good)
        self._review_round(round)

    def _arrived(self, fetch: Fetch, indexes: list[int]) -> None:
        self._context.counts["blocks_received"] += len(indexes)
        self._context.call(fetch.listener.arrived, fetch, indexes)

    def session_changed(self, session: Session) -> None:
        if session.state is not SessionState.CLOSED:
            return
        for round in [round for round in self.rounds.values() if round.session is session]:
            if round.is_live:
                detail = f"the session with {session.address} ended"
                self._stop(round.progress, Reason.UNREACHABLE, detail)

    # Ending

    def _note(self, progress: Progress, reason: Reason, detail: str) -> None:
        """The fetch will fall short, but its live rounds may finish."""
        progress.unsent = []
        if progress.fetch.reason is None:
            progress.fetch.reason, progress.fetch.detail = reason, detail

    def _stop(self, progress: Progress, reason: Reason, detail: str) -> None:
        live = [round for round in progress.rounds if round.is_live]
        if live or progress.unsent:
            self._note(progress, reason, detail)
        for round in live:
            self._abandon(round)
        for round in live:
            self._review_round(round)
        self._review_fetch(progress)

    def _abandon(self, round: Round) -> None:
        if round.state is State.LOOKING:
            round.writes_ended = True
        elif not round.writes_ended:
            round.session.send(AbortFetch(round.id, round_seq=0))
        round.state, round.abandoned_at = State.ABANDONED, self._context.now

    def _review_round(self, round: Round) -> None:
        if round.writes_ended and not round.checks and round in round.progress.rounds:
            if not round.needs_fence:
                del self.rounds[round.session, round.id]
                round.progress.rounds.remove(round)
                if round.session.is_stock:
                    round.session.send(stock.closing_fetch(round.id))
            elif round.state is not State.ABANDONED:
                self._abandon(round)
        self._review_fetch(round.progress)

    def _review_fetch(self, progress: Progress) -> None:
        fetch = progress.fetch
        if progress.unsent:
            has_room = len(progress.rounds) < stock.ROUNDS_IN_FLIGHT
            if has_room and self._window_is_open and progress.visit is None:
                admit, refuse = partial(self._send_rounds, progress), partial(self._stop, progress)
                progress.visit = Visit(fetch.peer, admit, refuse, patient=fetch.offer is not None)
                self._lobby.enter(progress.visit)
            return
        if progress.visit:
            self._lobby.leave(progress.visit)
        if any(round.checks or round.state is not State.ABANDONED for round in progress.rounds):
            return
        if not progress.told:
            progress.told = True
            fetch.reason = fetch.reason or Reason.COMPLETE
            self._context.call(fetch.listener.ended, fetch)
        if not progress.rounds and not fetch.is_released:
            fetch.is_released = True
            del self._fetches[fetch]
            self._context.call(fetch.listener.released, fetch)

    # Time, and the fence

    def sweep(self, fence_by: float) -> None:
        clock, settings = self._context.clock, self._context.settings
        for progress in list(self._fetches.values()):
            if not progress.told and clock.passed(progress.fetch.deadline_at):
                self._stop(
                    progress, Reason.TIMEOUT, f"{progress.fetch.peer} did not finish in time"
                )
        for round in list(self.rounds.values()):
            # A stock producer that is still computing says nothing at all.
            unwatched = round.session.is_stock and round.progress.fetch.offer is not None
            if unwatched or not round.is_live:
                continue
            if self._silence.too_long(round.session, round.heard_at):
                self._stop(round.progress, Reason.STALLED, f"{round.session.address} went silent")

        oldest_at = min((round.abandoned_at for round in self.rounds.values()), default=math.inf)
        if not self._window_is_open:
            if clock.passed(self._fence_again_at):
                self._fence()
            return
        if oldest_at == math.inf:
            return
        patience_s = settings.drain_timeout_s
        if self.quarantined_slots() > LARGE_QUARANTINE * self._context.endpoint.num_blocks:
            patience_s = min(patience_s, settings.stall_timeout_s)
        if clock.passed(min(oldest_at + patience_s, fence_by)):
            self._fence()

    def _fence(self) -> None:
        self._window_is_open, self._fence_again_at = False, math.inf
        for round in list(self.rounds.values()):
            if not round.is_live:
                continue
            if round.progress.fetch.reason in (None, Reason.MISS):
                round.progress.unsent = sorted([*round.unconfirmed(), *round.progress.unsent])
            self._abandon(round)
            self._review_round(round)
        self._context.emit(FenceWindow(self._fenced))

    def _fenced(self, window: Endpoint | None) -> None:
        if window is None:
            self._fence_again_at = self._context.now + self._context.settings.stall_timeout_s
            return
        self._context.endpoint = window
        self._context.counts["fences"] += 1
        for round in list(self.rounds.values()):
            round.writes_ended, round.needs_fence = True, False
            self._review_round(round)
        self._window_is_open = True
        for progress in list(self._fetches.values()):
            self._review_fetch(progress)
