"""Finding who holds a load's blocks: the caller's hints first, then the fleet."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from p2p.core.reasons import Reason
from p2p.core.requests import Probe
from tiering.fleet import Fleet

# Shares of a stall timeout. Once one peer can serve the load's first block, the others get only
# a moment more to answer. A hint gets as long on its own before the fleet is asked too.
STRAGGLER_SHARE = 0.2


class Search:
    """Lives on the driver's thread. Its owner calls `sweep`, and hears `on_change` after news."""

    def __init__(
        self,
        fleet: Fleet,
        keys: list[bytes],
        deadline_at: float,
        on_change: Callable[[], None],
        avoid: Iterable[str] = (),
    ) -> None:
        self._fleet, self._context = fleet, fleet.context
        self._keys = keys
        self._deadline_at = deadline_at
        self._on_change = on_change
        self.holders: dict[str, Sequence[bool]] = {}  # A flag for each key.
        self.failure: tuple[Reason, str] = (Reason.MISS, "")  # Why to say that the load fell short.
        self._asked: set[str] = set(avoid)
        self._redialled: set[str] = set()
        self._awaited: dict[str, float] = {}  # Peers yet to answer, and when to stop waiting.
        self._widen_at: float | None = math.inf  # None once the fleet has been asked.
        self._is_discovering = False
        self._is_fixed = False

    @property
    def is_over(self) -> bool:
        """No answer is worth waiting for, though a late one still counts."""
        return not self._awaited and not self._is_discovering

    def start(self, hints: Sequence[str], trust_hint: bool = False) -> None:
        """Trusting a lone hint saves a round trip, at the price of slots for blocks it may lack."""
        for peer in hints:
            if trust_hint and len(hints) == 1 and self._is_worth_asking(peer):
                self.holders[peer] = [True] * len(self._keys)
            else:
                self._ask(peer, self._deadline_at)
        if self._awaited:
            self._widen_at = self._context.now + self._grace_s
        elif not self.holders:
            self._widen()

    def start_with(self, producer: str) -> None:
        """A hand-off has one source, whose blocks may not exist yet. It is never skipped."""
        self._is_fixed, self._widen_at = True, None
        self.holders[producer] = [True] * len(self._keys)

    def drop(self, peer: str, reason: Reason, detail: str) -> None:
        """This peer let the load down. Others may still serve it."""
        self.holders.pop(peer, None)
        if reason is Reason.UNREACHABLE and peer not in self._redialled:
            # It may have just restarted, and if it is gone the refusal comes at once.
            self._redialled.add(peer)
            if self._is_fixed:
                self.start_with(peer)
            else:
                self._probe(peer, self._context.now + self._context.settings.stall_timeout_s)
        if self.failure[0] is Reason.MISS:
            self.failure = (reason, detail)
        if not self._awaited:
            self._widen()

    def sweep(self) -> None:
        passed = self._context.clock.passed
        if self._widen_at is not None and passed(self._widen_at):
            self._widen()
        late = [peer for peer, give_up_at in self._awaited.items() if passed(give_up_at)]
        for peer in late:
            del self._awaited[peer]
        if late:
            self._on_change()

    @property
    def _grace_s(self) -> float:
        return self._context.settings.stall_timeout_s * STRAGGLER_SHARE

    def _is_worth_asking(self, peer: str) -> bool:
        if peer in self._asked or peer in self._fleet.node.sessions.own_names:
            return False
        self._asked.add(peer)
        objection = self._fleet.policy.objection(peer, len(self._keys))
        if objection and self.failure[0] is Reason.MISS:
            self.failure = objection
        return objection is None

    def _ask(self, peer: str, give_up_at: float | None) -> None:
        if self._is_worth_asking(peer):
            self._probe(peer, give_up_at)

    def _probe(self, peer: str, give_up_at: float | None) -> None:
        if give_up_at is not None:
            self._awaited[peer] = give_up_at
        self._fleet.node.probe(Probe(peer, self._keys, self._deadline_at, self._answered))

    def _answered(self, probe: Probe) -> None:
        was_awaited = self._awaited.pop(probe.peer, None) is not None
        if probe.reason is Reason.COMPLETE:
            self._found(probe.peer, probe.hits)
        elif was_awaited and probe.reason:
            self.drop(probe.peer, probe.reason, probe.detail)
        self._on_change()

    def _found(self, peer: str, hits: Sequence[bool]) -> None:
        if any(hits):
            self.holders[peer] = hits
        if hits and hits[0]:
            hurry_at = self._context.now + self._grace_s
            self._awaited = {other: min(at, hurry_at) for other, at in self._awaited.items()}
        if not self._awaited and not all(hits):
            self._widen()
        elif all(hits) and self._widen_at is not None:
            self._widen_at = math.inf

    def _widen(self) -> None:
        if self._widen_at is not None:
            self._widen_at, self._is_discovering = None, True
            call = self._fleet.driver.call
            self._fleet.discovery.candidates(
                self._keys, lambda peers: call(partial(self._discovered, peers))
            )

    def _discovered(self, peers: list[str]) -> None:
        self._is_discovering = False
        is_served = any(hits[0] for hits in self.holders.values())
        # A little over a stall timeout, so that a frozen member is reported and remembered.
        patience_s = self._grace_s if is_served else 1.1 * self._context.settings.stall_timeout_s
        for peer in peers if self._context.now < self._deadline_at else ():
            # A silent member is asked, so that we notice its return, but it is not waited for.
            is_silent = self._fleet.node.sessions.is_silent(peer)
            self._ask(peer, None if is_silent else self._context.now + patience_s)
        self._on_change()
