"""The server role: the side that writes blocks.

It admits requests within its limits, shares the data plane between clients, and watches that writes
move. Rounds outlive their session: an orphan drains with nobody to answer.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

from p2p.core.clock import Timer
from p2p.core.effects import Context, Detach
from p2p.core.messages import (
    MAX_KEYS_PER_PEER,
    MAX_ROUNDS_PER_PEER,
    AbortAck,
    AbortFetch,
    BadRequest,
    FetchBlocks,
    Lookup,
    LookupResp,
    Push,
    TransferDone,
    too_long_for_a_frame,
)
from p2p.core.ordering import Announcer
from p2p.core.reasons import Reason
from p2p.core.server.account import Account
from p2p.core.server.offers import Offers
from p2p.core.server.round import Order, ServerRound, ServerState, Slice
from p2p.core.session.session import Session, SessionState
from transports import Completion, Endpoint, Outcome

MAX_FINDS_WAITING = 16_384  # Two clients' worth of keys. An engine this far behind has stopped.
WRITE_CHECK_S = 0.05  # A stall is noticed this much late at most.
# While other writes crawl, our link is full, and TCP may back one connection off for this many
# times as long as a write is usually given.
CROWDED_PATIENCE = 4


class Server:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.offers = Offers(context)
        self.is_serving = True  # False from `drain_all` until the cache has been reset.
        self.rounds = self.queued_bytes = 0
        self._backlog_bytes = 0  # As `queued_bytes`, but no client counts for more than its half.
        self._announcer = Announcer()
        self._users: Counter[bytes] = Counter()  # Of each window.
        self._clients: dict[Session, Account] = {}
        self._busy: dict[Account, None] = {}  # Those with rounds.
        self._writes: dict[int, Slice] = {}
        self._oldest_moved: int | None = None  # The lowest write id since the last check.
        self._crawled_at = -math.inf  # When any slow write was last seen to move.
        self._write_check = Timer(context.awake)

    # What clients ask

    def look_up(self, session: Session, lookup: Lookup) -> None:
        client = self._client(session)
        round = client.rounds.get((lookup.kv_request_id, lookup.round_seq))
        if round and (round.state is not ServerState.HOLDING or not lookup.pin):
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
        if round and round.state is not ServerState.HOLDING:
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
            is_pull = looked_up or fetch.round_seq
            offer = None if is_pull else self.offers.meant_by_stock(fetch.kv_request_id)
            timeout_s = self._context.settings.handoff_timeout_s
        else:
            timeout_s += self._context.settings.stall_timeout_s  # The client's deadline goes first.
        slots, manner = fetch.block_indexes, (fetch.background, fetch.tcp_only)
        return Order(fetch.keys, slots, target, timeout_s, fetch.verify, offer, *manner)

    def _close_id(self, client: Account, id: str) -> None:
        """A stock client has finished with an id: with its lookups, or with a hand-off."""
        held = list(client.holding.get(id, ()))
        for round in held:
            round.drain(Reason.CANCELLED)
        if not held:
            self.offers.release(self.offers.meant_by_stock(id))

    def _overload(self, client: Account, keys: int) -> str:
        if not self.is_serving:
            return "its cache is being reset"
        if len(client.rounds) >= MAX_ROUNDS_PER_PEER:
            return f"a peer may have {MAX_ROUNDS_PER_PEER} rounds at once"
        if keys + client.keys > MAX_KEYS_PER_PEER:
            return f"a peer's rounds may name {MAX_KEYS_PER_PEER} keys at once"
        if self._context.counts["finds_waiting"] >= MAX_FINDS_WAITING:
            return "the engine is not answering lookups"
        return ""

    def _backlog(self, client: Account) -> str:
        """Only what is already queued counts, so a prompt of any length can be served."""
        limit = self._context.settings.max_queued_bytes
        if self._backlog_of(client) >= (limit + 1) // 2:
            return f"this peer has half of max_queued_bytes ({limit}) waiting"
        return f"max_queued_bytes ({limit}) are waiting" if self._backlog_bytes >= limit else ""

    def _backlog_of(self, client: Account) -> int:
        """One peer's one huge fetch must not shut the others out."""
        half = (self._context.settings.max_queued_bytes + 1) // 2
        return min(client.unsent_blocks * client.block_bytes, half)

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

    def push(self, session: Session, offer: str, keys: list[bytes]) -> None:
        """Send an offer's blocks unasked, unless the consumer is already fetching them."""
        assert session.theirs is not None
        client, settings = self._client(session), self._context.settings
        claimed = session in self.offers.claimed_by(offer)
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
        for round in [round for client in self._busy for round in client.rounds.values()]:
            round.drain(Reason.MISS, "its cache is being reset")
            round.hurry()
        self.offers.abort_all()

    # Sharing the data plane

    def completed(self, completion: Completion) -> None:
        slice = self._writes.get(completion.write_id)
        if slice is None:
            return
        session = slice.round.session
        if completion.outcome is Outcome.MOVING:
            self._clients[session].crawled_at = self._crawled_at = self._context.awake.now
            return
        if completion.outcome.is_ending:
            del self._writes[slice.write_id]
            session.writes -= 1
        if completion.outcome is Outcome.DONE:
            self._oldest_moved = min(slice.write_id, self._oldest_moved or slice.write_id)
            self._clients[session].pace.landed(
                slice.queue_bytes, slice.posted_at, self._context.now
            )
        slice.round.completed(slice, completion)

    def _round_changed(self, client: Account, round: ServerRound) -> None:
        rounds, blocks, backlog = len(client.rounds), client.unsent_blocks, self._backlog_of(client)
        budget_bytes = client.pace.budget_bytes(len(self._busy) or 1)
        client.update(round, budget_bytes)
        while client.session.state is not SessionState.CLOSED and (
            slice := client.post_next(budget_bytes)
        ):
            self._posted(slice)
        self.rounds += len(client.rounds) - rounds
        self.queued_bytes += (client.unsent_blocks - blocks) * client.block_bytes
        self._backlog_bytes += self._backlog_of(client) - backlog
        if not client.rounds:
            self._busy.pop(client, None)
            self._forget_if_closed(client)

    def _posted(self, slice: Slice) -> None:
        round = slice.round
        self._writes[slice.write_id] = slice
        round.session.writes += 1
        if not self._write_check.is_set:
            self._write_check.set_in(WRITE_CHECK_S, self._check_writes)
        if self._context.ordered:
            self._announcer.announce(round.session, round.id, slice.start, slice.count)

    def _check_writes(self) -> None:
        """A write has stalled if nothing to its client, and no write before it, has moved."""
        now, oldest_moved, self._oldest_moved = self._context.awake.now, self._oldest_moved, None
        for slice in [slice for slice in self._writes.values() if slice.is_sending]:
            if oldest_moved is not None and oldest_moved <= slice.write_id:
                slice.moved_at = now
            client = self._clients[slice.round.session]
            patience_s = client.pace.patience_s
            if now < self._crawled_at + patience_s:
                patience_s *= CROWDED_PATIENCE
            if slice.is_sending and now >= max(slice.moved_at, client.crawled_at) + patience_s:
                client.pace.stalled()
                detail = f"writes to {client.session.address} are not arriving"
                self._context.warn("write stalled", detail)
                slice.round.stop_at(slice.start, Reason.STALLED, detail)
            self._write_check.set_in(WRITE_CHECK_S, self._check_writes)

    # Clients

    def _client(self, session: Session) -> Account:
        if session not in self._clients:
            self._clients[session] = Account(self._context, session)
        return self._clients[session]

    def _open(self, client: Account, id: str, seq: int) -> ServerRound:
        on_change = partial(self._round_changed, client)
        round = ServerRound(self._context, self.offers, on_change, client.session, id, seq)
        client.add(round)
        self._busy[client] = None
        self.rounds += 1
        return round

    def _retarget(self, client: Account, target: Endpoint | None) -> None:
        """A peer's models share its window. Attaching to it again would cost UCX new sockets."""
        if target:
            self._users[target.metadata] += 1
        if old := client.target:
            self._users[old.metadata] -= 1
            if not self._users[old.metadata]:
                del self._users[old.metadata]
                self._context.emit(Detach(old))
        client.target = target

    def is_working_for(self, session: Session) -> bool:
        return session in self._clients and bool(self._clients[session].rounds)

    def session_closed(self, session: Session) -> None:
        if client := self._clients.get(session):
            for round in client.rounds.values():
                self._context.soon(round.drain, Reason.UNREACHABLE)
            self._forget_if_closed(client)

    def _forget_if_closed(self, client: Account) -> None:
        if client.session.state is SessionState.CLOSED and not client.rounds:
            self._retarget(client, None)
            self._clients.pop(client.session, None)


def _flaw(order: Order) -> str:
    slots = order.destinations
    if len(slots) != len(order.keys):
        return f"the fetch has {len(order.keys)} keys and {len(slots)} slots"
    if max(slots) >= order.target.num_blocks:
        return f"slot {max(slots)} is outside a pool of {order.target.num_blocks}"
    if len(set(slots)) != len(slots):
        return "the fetch names a slot twice"
    return ""
