"""Evicting, pinning and unpinning blocks on every member of a fleet."""

from collections.abc import Callable

from kvpeer.client.choice import Choice
from kvpeer.client.peers import Deadline, open_node
from kvpeer.client.wanted import Wanted, keys_for
from kvpeer.console import BadInput, Status, finish
from kvpeer.flags import GivenSettings
from kvpeer.moving.nodes import meet_all, summary
from p2p import PeerError, Reason
from p2p.core.messages import MAX_ENTRIES, AdminReply, Evict, Pin
from p2p.core.reasons import Cause
from tiering.moving.mover import LIST_S, Mover


class FleetRequest:
    def __init__(
        self,
        fleet: str,
        choice: Choice,
        wanted: Wanted,
        settings: GivenSettings,
        timeout_s: float | None,
    ) -> None:
        if "peers" in settings:
            raise BadInput("name the fleet as the argument, and not with --peers")
        self._fleet, self._choice, self._wanted = fleet.strip(), choice, wanted
        self._settings, self._timeout_s = settings, timeout_s
        self._keys: list[list[bytes]] = []  # Those that are wanted, for each model.
        self._models: list[bytes] = []  # With none, it is every model.
        self._errors: list[PeerError] = []
        self._members: list[str] = []  # Those that have not failed.
        self._counts: dict[str, int] = {}  # Of those that answered.

    def run(self, verb: str, work: Callable[[Mover], None], as_json: bool) -> None:
        """Say how it went, and raise `Failure` unless every member did its part."""
        try:
            self._meet_and(work)
        except PeerError as error:
            self._errors.append(error)
        errors, total, count = self._errors, sum(self._counts.values()), len(self._counts)
        reason, detail = (
            (errors[0].reason, str(summary(errors))) if errors else (Reason.COMPLETE, "")
        )
        said = f"{verb} {total} blocks {'from' if verb == 'evicted' else 'on'} {count} node"
        said += "s" * (count != 1)
        report = {verb: total, "nodes": self._counts, "reason": reason, "detail": detail}
        finish(report, Status.FAILED if errors else Status.OK, said, bool(count), as_json)

    def evict(self, request: Evict, mover: Mover) -> None:
        """A prompt's tail may be on another member, so each hears of what the others evicted."""
        request.models, named = self._models, [key for keys in self._keys for key in keys]
        is_fleet = len(self._members) > 1
        is_spread = is_fleet and bool(named or request.tenant)
        for _ in range(1 + is_fleet):  # One may have loaded from another before that had evicted.
            known = set(named)
            requests = [Evict("", keys) for keys in _cut(named)] if self._wanted else [request]
            while requests:
                replies = [reply for each in requests for reply in self._ask_all(mover, each)]
                gone = {entry.key for reply in replies for entry in reply.entries} - known
                known |= gone
                requests = [Evict("", keys) for keys in _cut([*gone])] if is_spread else []

    def pin(self, mover: Mover) -> None:
        """It is enough that one version of a model's weights has them all."""
        lacking = []
        for keys in self._keys:
            replies = [r for part in _cut(keys) for r in self._ask_all(mover, Pin("", part))]
            lacking.append(len(set(keys) - {entry.key for r in replies for entry in r.entries}))
        if all(lacking):
            which = f"{min(lacking)} of the blocks" if lacking else "the blocks"
            why = f"{which} are on no member that can pin them; PeerTier cannot"
            raise PeerError(Reason.MISS, why)

    def unpin(self, mover: Mover) -> None:
        parts = [part for keys in self._keys for part in reversed(_cut(keys))]
        for keys in parts if self._wanted else [[]]:
            self._ask_all(mover, Pin("", keys, undo=True, models=self._models))

    def _meet_and(self, work: Callable[[Mover], None]) -> None:
        deadline = Deadline(self._timeout_s)
        nodes = meet_all(self._fleet, self._settings, deadline)
        nodes.require_one()
        self._errors += nodes.errors
        self._members = [node.address for node in nodes.able]
        layouts = self._choice.held_by(nodes.able, self._fleet)
        self._models = [layout.id for layout in layouts if self._choice]
        for layout in layouts if self._wanted else ():
            keys = keys_for(self._wanted, self._fleet, layout)
            self._keys.append([layout.id + key for key in keys])
        with open_node(self._members[0], 1, self._settings) as node:
            work(Mover(node.peering, [], self._timeout_s and deadline.left_s()))

    def _ask_all(self, mover: Mover, request: Evict | Pin) -> list[AdminReply]:
        replies, unasked = [], self._members[::-1]
        while unasked:
            reply = mover.ask(name := unasked.pop(), request, LIST_S)
            if isinstance(reply, Cause) or reply.reason:
                cause = reply if isinstance(reply, Cause) else reply.cause(name)
                self._errors.append(PeerError(*cause))
                self._members.remove(name)
            elif reply.again:
                unasked.append(name)
            if isinstance(reply, AdminReply) and (reply.total or not reply.reason):
                self._counts[name] = self._counts.get(name, 0) + reply.total
                replies.append(reply)
        return replies


def _cut(keys: list[bytes]) -> list[list[bytes]]:
    return [keys[at : at + MAX_ENTRIES] for at in range(0, len(keys), MAX_ENTRIES)]
