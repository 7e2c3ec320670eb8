"""Finding who holds a load's blocks: the disk first, then the caller's hints, then the fleet."""

import math
from collections.abc import Sequence
from typing import Protocol

from p2p import Reason
from p2p.interface import CANCELLED, MISS, TURN_KEYS, UNSET, Cause, Fetch, Probe
from tiering.loading.sources import DISK, Sources

# Shares of a stall timeout. Once one peer can serve the load's first block, the others get only
# a moment more to answer. A hint gets as long on its own before the fleet is asked too.
STRAGGLER_STALLS = 0.2
# Otherwise a member gets a little over one, so that a frozen one is reported and remembered.
MEMBER_STALLS = 1.1

# A hint *holds* if the peer had this share of the keys. One more turn of a chat is often less.
TRUE_HINT_SHARE = 0.9

# A member that is only absent is shown as down, and its load is a miss like any other.
_ABSENT = (Reason.UNREACHABLE, Reason.STALLED, Reason.PEER_DOWN)


class Searcher(Protocol):
    deadline_at: float

    def replan(self) -> None:
        """There is news."""


class Search:
    """Positions are those of `keys`."""

    def __init__(
        self, sources: Sources, keys: Sequence[bytes], block_s: float | None, load: Searcher
    ) -> None:
        self._sources, self._context, self._clock = sources, sources.context, sources.context.awake
        self._keys, self._block_s = keys, block_s
        self._load = load
        self.holders: dict[str, bytearray] = {}  # A flag for each key answered so far.
        self.failure = MISS  # Why to say that the load fell short.
        self._hints: Sequence[str] = ()
        self._asked: set[object] = set()
        self._redialled: tuple[str, ...] = ()
        self._left_at_gap: dict[str, int] = {}  # The load's missing blocks at a peer's last gap.
        self._probes: dict[Probe, None] = {}
        self._awaited: dict[Probe, float] = {}  # Those worth waiting for, and until when.
        self._patience = self._widening = UNSET
        self._unasked_hints: Sequence[str] = ()
        self._may_widen = self._is_discovering = self._trusts_hint = False
        self._producer: str | None = None

    @property
    def is_over(self) -> bool:
        """No answer is worth waiting for, though a late one still counts."""
        return not self._awaited and not self._is_discovering

    @property
    def busy_at(self) -> float:
        return max(map(self._sources.busy_at, self._awaited), default=-math.inf)

    def start(self, hints: Sequence[str], trust_hint: bool, disk: bool, fleet: bool) -> None:
        """Trusting a lone hint saves a round trip, at the price of slots for blocks it may lack."""
        self._hints = self._unasked_hints = hints
        self._may_widen, self._trusts_hint = fleet, trust_hint and len(hints) == 1
        has_disk = disk and self._sources.disk and self._sources.disk.is_usable
        if has_disk and self._is_worth_asking(DISK):
            self._probe(DISK, math.inf)
        else:
            self._widen()

    def start_with(self, producer: str) -> None:
        """A hand-off has one source, whose blocks may not exist yet. It is never skipped."""
        self._producer = producer
        if len(self._keys) <= TURN_KEYS or self._sources.is_stock(producer) is not None:
            self._assume(producer)
        else:  # Whether it may be cut into turns depends on the kind of peer, so shake hands first.
            space, deadline_at = self._sources.space, self._load.deadline_at
            self._ask(Probe(space, producer, (), deadline_at, self._answered, True), math.inf)

    def drop(self, fetch: Fetch, cause: Cause, blocks_left: int, skip_missing: bool) -> None:
        """A peer let this fetch down. Others may still serve the load."""
        peer = fetch.peer
        if cause.reason is Reason.NO_SPACE and self._has_gained(peer, blocks_left):
            return  # It serves from its disk, and its pool holds only so much at once.
        if self.holders.pop(peer, None) is None:
            return
        if self._sources.is_spent(fetch):
            self._redialled += (peer,)  # Waiting for it could bring nothing.
        elif skip_missing and cause.reason is Reason.MISS:
            self._look_past_gap(peer, blocks_left)
        if peer in self._hints:
            self._judge_hint(
                peer, len(self._keys) - blocks_left if cause.reason is Reason.MISS else 0
            )
        self._let_down(peer, cause, is_to_blame=True)

    def stop(self) -> None:
        self._may_widen = self._is_discovering = False
        self._unasked_hints = ()
        self._patience.cancel()
        self._widening.cancel()
        probes, self._probes, self._awaited = self._probes, {}, {}
        for probe in probes:
            self._sources.cancel(probe, CANCELLED)

    def _stalls(self, share: float) -> float:
        return self._context.settings.stall_timeout_s * share

    def _assume(self, peer: str) -> None:
        self.holders[peer] = bytearray([True]) * len(self._keys)

    def _is_worth_asking(self, peer: str) -> bool:
        node = self._context.health.of(peer)  # One for all of a peer's names.
        if node in self._asked or self._sources.is_self(peer):
            return False
        self._asked.add(node)
        objection = self._sources.policy.objection(peer, len(self._keys), self._block_s)
        is_absent = objection and objection.reason in _ABSENT and node.trouble is not None
        if objection and (peer in self._hints or not is_absent):  # A live one may hold the blocks.
            self._note(objection)
        return objection is None

    def _look_past_gap(self, peer: str, blocks_left: int) -> None:
        """A fetch ends at its first gap, so ask what else the peer has, while that brings any."""
        if self._has_gained(peer, blocks_left):
            self._probe(peer, self._stalls(MEMBER_STALLS))

    def _has_gained(self, peer: str, blocks_left: int) -> bool:
        """Whether blocks have come since this peer last fell short, if it has."""
        before, self._left_at_gap[peer] = self._left_at_gap.get(peer, math.inf), blocks_left
        return blocks_left < before

    def _probe(self, peer: str, patience_s: float) -> None:
        space, deadline_at = self._sources.space, self._load.deadline_at
        self._ask(Probe(space, peer, self._keys, deadline_at, self._answered), patience_s)

    def _ask(self, probe: Probe, patience_s: float) -> None:
        self._probes[probe] = None
        if patience_s:
            self._awaited[probe] = self._clock.now + patience_s
            self._stop_waiting_in_time()
        self._sources.probe(probe)

    def _answered(self, probe: Probe, cause: Cause | None) -> None:
        if probe not in self._probes:
            return
        was_awaited = probe in self._awaited
        if cause is None:  # More is coming, and can be fetched meanwhile.
            if was_awaited:
                more_at = self._clock.now + self._stalls(MEMBER_STALLS)
                self._awaited[probe] = max(self._awaited[probe], more_at)
            if True in probe.hits:
                self.holders[probe.peer] = probe.hits
        else:
            del self._probes[probe]
            self._awaited.pop(probe, None)
            if cause.reason is Reason.COMPLETE:
                self._found(probe.peer, probe.hits)
            elif was_awaited:
                is_named = probe.peer in self._hints or probe.peer == self._producer
                self._let_down(probe.peer, cause, is_named or cause.reason not in _ABSENT)
        self._load.replan()

    def _found(self, peer: str, hits: bytearray) -> None:
        if peer == self._producer and not hits:  # That was only the handshake.
            self._assume(peer)
            return
        if peer in self._hints:
            self._judge_hint(peer, hits.count(True))
        if True in hits:
            self.holders[peer] = hits
        if hits[0]:
            hurry_at = self._clock.now + self._stalls(STRAGGLER_STALLS)
            self._awaited = {other: min(at, hurry_at) for other, at in self._awaited.items()}
            self._stop_waiting_in_time()
        if False not in hits:
            self._widening.cancel()
        elif not self._awaited:
            self._widen()

    def _judge_hint(self, peer: str, held: int) -> None:
        self._context.health.of(peer).hints_hold = held >= TRUE_HINT_SHARE * len(self._keys)

    def _let_down(self, peer: str, cause: Cause, is_to_blame: bool) -> None:
        if cause.reason is Reason.UNREACHABLE and peer not in self._redialled:
            # It may have just restarted, and if it is gone the refusal comes at once.
            self._redialled += (peer,)
            if peer == self._producer:
                self.start_with(peer)
            else:
                self._probe(peer, self._stalls(1))
        if is_to_blame:
            self._note(cause)
        if not self._awaited:
            self._widen()

    def _note(self, cause: Cause) -> None:
        if self.failure is MISS or self.failure.reason is Reason.MISS is not cause.reason:
            self.failure = cause

    def _stop_waiting_in_time(self) -> None:
        at = min(self._awaited.values(), default=math.inf)
        self._patience = self._clock.reset(self._patience, at, self._lose_patience)

    def _lose_patience(self) -> None:
        """A member that says that it is only busy is waited for, unless another can serve."""
        now, is_served = self._clock.now, self._is_served()
        for probe, give_up_at in list(self._awaited.items()):
            if not is_served:
                busy_until = self._sources.busy_at(probe) + self._stalls(MEMBER_STALLS)
                self._awaited[probe] = give_up_at = max(give_up_at, busy_until)
            if give_up_at <= now:
                del self._awaited[probe]
        self._stop_waiting_in_time()
        self._load.replan()

    def _is_served(self) -> bool:
        return any(hits[0] for hits in self.holders.values())

    def _ask_hints(self) -> None:
        hints, self._unasked_hints = list(filter(self._is_worth_asking, self._unasked_hints)), ()
        if not hints:
            self._widen()
        elif self._trusts_hint and not self.holders:
            self._assume(hints[0])
        else:
            for peer in hints:
                self._probe(peer, math.inf)
            at = self._clock.now + self._stalls(STRAGGLER_STALLS)
            self._widening = self._clock.reset(self._widening, at, self._widen)

    def _widen(self) -> None:
        if self._unasked_hints:
            self._ask_hints()
        elif self._may_widen:
            self._may_widen, self._is_discovering = False, True
            self._widening.cancel()
            self._sources.discover(self._keys, self._discovered)

    def _discovered(self, peers: list[str]) -> None:
        if not self._is_discovering:
            return
        self._is_discovering = False
        patience_s = self._stalls(STRAGGLER_STALLS if self._is_served() else MEMBER_STALLS)
        for peer in filter(self._is_worth_asking, peers):
            # A silent member is asked, so that we notice its return, but it is not waited for.
            self._probe(peer, 0 if self._context.health.is_silent(peer) else patience_s)
        self._load.replan()
