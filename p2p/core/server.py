"""The server role: the side that writes blocks.

It admits requests within its limits, shares the data plane between clients and between each
client's rounds, and keeps telling clients that their rounds are alive. `server_round.py` is the
life of one round. Rounds outlive their session: an orphan drains with nobody to answer.
"""

from dataclasses import dataclass, field, replace

from p2p.core import stock
from p2p.core.effects import Context, Detach
from p2p.core.messages import (
    MAX_KEYS,
    AbortAck,
    AbortFetch,
    BadRequest,
    FetchBlocks,
    Lookup,
    LookupResp,
    Push,
    TransferDone,
    Working,
    too_long_for_a_frame,
)
from p2p.core.offers import Offers
from p2p.core.pace import MAX_WRITES_IN_FLIGHT, Pace
from p2p.core.pairing import Announcer
from p2p.core.reasons import Reason
from p2p.core.server_round import Order, Round, Slice, State
from p2p.core.session import Session
from p2p.core.session import State as SessionState
from transports import Completion, Endpoint, Outcome

MAX_ROUNDS_PER_PEER = 2048
MAX_KEYS_PER_PEER = 2 * MAX_KEYS  # This bounds its pins too.
MAX_FINDS_WAITING = 16_384
NOTICES_PER_STALL = 4
SHORTEST_STALL_S = 0.05


@dataclass(eq=False)
class _Client:
    session: Session
    stall_timeout_s: float
    pace: Pace
    target: Endpoint | None = None
    rounds: dict[tuple[str, int], Round] = field(default_factory=dict)
    notify_at: float = 0.0


class Server:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.offers = Offers(context)
        self.is_serving = True  # False from `drain_all` until the cache has been reset.
        self._announcer = Announcer()
        self._clients: dict[Session, _Client] = {}
        self._busy: dict[Session, _Client] = {}  # Those with rounds.
        self._writes: dict[int, Slice] = {}
        self._oldest_landed: int | None = None  # The lowest write id since the last sweep.

    def rounds(self) -> list[Round]:
        return [round for client in self._busy.values() for round in client.rounds.values()]

    def uses(self, session: Session) -> bool:
        return session in self._busy

    def is_writing(self, session: Session) -> bool:
        return any(slice.round.session is session for slice in self._writes.values())

    def queued_bytes(self) -> int:
        return sum(map(self._queued_for, self._busy.values()))

    def _queued_for(self, client: _Client) -> int:
        blocks = sum(round.unsent_blocks for round in client.rounds.values())
        return blocks * self._context.endpoint.block_len

    # What clients ask

    def look_up(self, session: Session, lookup: Lookup) -> None:
        client = self._client(session)
        round = client.rounds.get((lookup.kv_request_id, lookup.round_seq))
        if round and (round.state is not State.HOLDING or not lookup.pin):
            session.send(LookupResp(lookup.kv_request_id, lookup.keys, [False] * len(lookup.keys)))
        elif problem := self._overload(client, len(lookup.keys) or 1):
            self._refuse(session, lookup, Reason.OVERLOADED, problem)
        elif lookup.keys or not lookup.pin:
            round = round or self._open(client, lookup.kv_request_id, lookup.round_seq)
            round.look_up(lookup.keys, lookup.pin)

    def fetch(self, session: Session, fetch: FetchBlocks) -> None:
        client, id = self._client(session), fetch.kv_request_id
        if not fetch.keys and not fetch.block_indexes:
            self._close_id(client, id)
            return
        round = client.rounds.get((id, fetch.round_seq))
        if round and round.state is not State.HOLDING:
            return
        order = self._order(session, fetch, looked_up=round is not None)
        if problem := _flaw(order):
            self._refuse(session, fetch, Reason.DENIED, problem)
        elif problem := self._overload(client, len(fetch.keys)) or self._backlog(client):
            self._refuse(session, fetch, Reason.OVERLOADED, problem)
        else:
            self._retarget(client, order.target)
            (round or self._open(client, id, fetch.round_seq)).send(order)

    def abort(self, session: Session, abort: AbortFetch) -> None:
        id, seq = abort.kv_request_id, abort.round_seq
        if round := self._client(session).rounds.get((id, seq)):
            round.abort()
        else:
            # If the round has ended, its own last message said whether its bytes have settled.
            session.send(AbortAck(id, seq, settled=False))

    def refuse_malformed(self, session: Session, request: BadRequest) -> None:
        if (request.kv_request_id, request.round_seq) not in self._client(session).rounds:
            self._refuse(session, request, Reason.DENIED, f"bad request: {request.problem}")

    def _order(self, session: Session, fetch: FetchBlocks, looked_up: bool) -> Order:
        assert session.theirs is not None
        target, offer, timeout_s = session.theirs.endpoint, fetch.offer, fetch.timeout_s
        if fetch.window:
            target = replace(
                target, metadata=fetch.window.metadata, base_addr=fetch.window.base_addr
            )
        if session.is_stock:
            offer = None if looked_up or fetch.round_seq else fetch.kv_request_id
            timeout_s = self._context.settings.handoff_timeout_s
        else:
            timeout_s += self._context.settings.stall_timeout_s  # The client's deadline goes first.
        return Order(fetch.keys, fetch.block_indexes, target, timeout_s, fetch.verify, offer)

    def _close_id(self, client: _Client, id: str) -> None:
        """A stock client has finished with an id: with its lookups, or with a hand-off."""
        held = [r for r in client.rounds.values() if r.id == id and r.state is State.HOLDING]
        for round in held:
            round.drain(Reason.CANCELLED)
        if not held:
            self.offers.release(id)

    def _overload(self, client: _Client, keys: int) -> str:
        if not self.is_serving:
            return "its cache is being reset"
        if len(client.rounds) >= MAX_ROUNDS_PER_PEER:
            return f"a peer may have {MAX_ROUNDS_PER_PEER} rounds at once"
        if keys + sum(round.size for round in client.rounds.values()) > MAX_KEYS_PER_PEER:
            return f"a peer's rounds may name {MAX_KEYS_PER_PEER} keys at once"
        if self._context.counts["finds_waiting"] >= MAX_FINDS_WAITING:
            return "the engine is not answering lookups"
        return ""

    def _backlog(self, client: _Client) -> str:
        """Only what is already queued counts, so a prompt of any length can be served."""
        limit = self._context.settings.max_queued_bytes
        half = (limit + 1) // 2
        if self._queued_for(client) >= half:
            return f"this peer has half of max_queued_bytes ({limit}) waiting"
        # One peer's one huge fetch must not shut the others out.
        if sum(min(self._queued_for(other), half) for other in self._busy.values()) >= limit:
            return f"max_queued_bytes ({limit}) are waiting"
        return ""

    def _refuse(
        self, session: Session, request: Lookup | FetchBlocks | BadRequest, reason: Reason, why: str
    ) -> None:
        id = request.kv_request_id
        self._context.counts["requests_refused"] += 1
        self._context.warn("request refused", f"{session.address}: {why}")
        if session.is_stock and isinstance(request, Lookup):
            session.send(LookupResp(id, request.keys, [False] * len(request.keys)))
            return
        if (held := self._client(session).rounds.get((id, request.round_seq))) is not None:
            held.drain(reason, why)
        if held is None or session.is_stock:
            session.send(TransferDone(id, False, request.round_seq, reason=reason, detail=why))

    # What the producer does

    def offered(self, offer: str, keys: list[bytes] | None) -> None:
        for round in self.rounds():
            if round.order and round.order.offer == offer:
                round.offered(keys)

    def push(self, session: Session, offer: str, keys: list[bytes]) -> None:
        """Send an offer's blocks unasked, unless the consumer is already fetching them."""
        assert session.theirs is not None
        client, settings = self._client(session), self._context.settings
        claimed = any(r.order and r.order.offer == offer for r in client.rounds.values())
        if (
            claimed
            or session.is_stock
            or too_long_for_a_frame(keys)
            or self._overload(client, len(keys))
        ):
            return
        id, target = self._context.new_id(), session.theirs.endpoint
        session.send(Push(id, offer, keys, settings.verify))
        order = Order(keys, [], target, settings.handoff_timeout_s, settings.verify, offer)
        self._open(client, id, 0).send(order)

    def drain_all(self) -> None:
        self.is_serving = False
        self.offers.abort_all()
        for round in self.rounds():
            round.drain(Reason.MISS, "its cache is being reset")

    # Sharing the data plane

    def completed(self, completion: Completion) -> None:
        slice = self._writes.get(completion.write_id)
        if slice is None:
            return
        if completion.outcome is not Outcome.UNKNOWN:
            del self._writes[slice.write_id]
        if completion.outcome is Outcome.DONE:
            self._oldest_landed = min(slice.write_id, self._oldest_landed or slice.write_id)
            pace = self._clients[slice.round.session].pace
            pace.landed(slice.queue_bytes, self._context.now - slice.posted_at)
        slice.round.completed(slice, completion)

    def round_changed(self, round: Round) -> None:
        client = self._busy.get(round.session)
        if client is None:
            return
        if round.state is State.ENDED and client.rounds.get((round.id, round.seq)) is round:
            del client.rounds[round.id, round.seq]
        if client.rounds:
            self._fill_window(client)
        else:
            del self._busy[client.session]
            self._forget_if_closed(client)

    def _fill_window(self, client: _Client) -> None:
        if client.session.state is SessionState.CLOSED:
            return
        block_bytes = self._context.endpoint.block_len
        sending = [round for round in client.rounds.values() if round.state is State.SENDING]
        # Slices still being summed count too, or hashing could fall ever further behind.
        counts = [slice.count for round in sending for slice in round.slices]
        budget = client.pace.budget_bytes(len(self._busy))
        while len(counts) < MAX_WRITES_IN_FLIGHT:
            ready = [round for round in sending if round.ready_blocks > 0]
            if sum(counts) * block_bytes >= budget:  # A tiny round need not wait for room.
                ready = [r for r in ready if r.size * block_bytes * MAX_WRITES_IN_FLIGHT <= budget]
            if not ready:
                return
            round = min(ready, key=lambda round: round.turn)
            most_blocks = client.pace.slice_blocks(budget, round.size, block_bytes)
            slice = round.post(most_blocks, ahead_bytes=sum(counts) * block_bytes)
            self._writes[slice.write_id] = slice
            counts.append(slice.count)
            if self._context.ordered:
                self._announcer.announce(client.session, round.id, slice.start, slice.count)

    # Clients

    def _client(self, session: Session) -> _Client:
        if session not in self._clients:
            stall_s = session.hello.stall_timeout_s if session.hello else stock.PATIENCE_S
            stall_s = max(stall_s, SHORTEST_STALL_S)
            self._clients[session] = _Client(session, stall_s, Pace(stall_s))
        return self._clients[session]

    def _open(self, client: _Client, id: str, seq: int) -> Round:
        if not client.rounds:
            client.notify_at = self._context.now + client.stall_timeout_s / NOTICES_PER_STALL
        round = Round(self._context, self.offers, self, client.session, id, seq)
        client.rounds[id, seq] = round
        self._busy[client.session] = client
        return round

    def _retarget(self, client: _Client, target: Endpoint | None) -> None:
        if client.target and client.target != target:
            self._context.emit(Detach(client.target))
        client.target = target

    def session_changed(self, session: Session) -> None:
        client = self._clients.get(session)
        if client and session.state is SessionState.CLOSED:
            for round in list(client.rounds.values()):
                round.drain(Reason.UNREACHABLE)
            self._forget_if_closed(client)

    def _forget_if_closed(self, client: _Client) -> None:
        if client.session.state is SessionState.CLOSED and not client.rounds:
            self._retarget(client, None)
            self._clients.pop(client.session, None)

    # Time

    def sweep(self, fence_by: float) -> None:
        self.offers.sweep()
        self._sweep_writes()
        for client in list(self._busy.values()):
            for round in list(client.rounds.values()):
                round.sweep(fence_by)
            ids = [r.id for r in client.rounds.values() if r.state is not State.DRAINING]
            if ids and client.session.hello and self._context.clock.passed(client.notify_at):
                client.notify_at = self._context.now + client.stall_timeout_s / NOTICES_PER_STALL
                client.session.send(Working(ids))

    def _sweep_writes(self) -> None:
        """A write has stalled if neither it nor any write queued before it has landed lately."""
        oldest_landed, self._oldest_landed = self._oldest_landed, None
        for slice in list(self._writes.values()):
            if oldest_landed is not None and oldest_landed < slice.write_id:
                slice.moved_at = self._context.now
            if slice.round.state is not State.SENDING:
                continue
            client = self._clients[slice.round.session]
            if self._context.clock.passed(slice.moved_at + client.pace.patience_s):
                client.pace.stalled()
                detail = f"writes to {client.session.address} are not arriving"
                self._context.warn("write stalled", detail)
                slice.round.stop_at(slice.start, Reason.STALLED, detail)


def _flaw(order: Order) -> str:
    slots = order.destinations
    if len(slots) != len(order.keys):
        return f"the fetch has {len(order.keys)} keys and {len(slots)} slots"
    if max(slots) >= order.target.num_blocks:
        return f"slot {max(slots)} is outside a pool of {order.target.num_blocks}"
    if len(set(slots)) != len(slots):
        return "the fetch names a slot twice"
    return ""
