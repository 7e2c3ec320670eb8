"""Evicting blocks from every member of a fleet."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvpeer.choice import Choice
from kvpeer.flags import GivenSettings
from kvpeer.moving.nodes import meet_all, summary
from kvpeer.peers import Deadline, open_node
from kvpeer.wanted import Wanted, keys_for
from p2p import PeerError, Reason
from p2p.core.messages import MAX_ENTRIES, Evict
from p2p.core.reasons import Cause
from tiering.moving.mover import LIST_S, Mover


@dataclass
class Report:
    """What `evict --json` prints."""

    evicted: int = 0
    nodes: dict[str, int] = field(default_factory=dict)  # Those that answered, with their counts.
    reason: Reason = Reason.COMPLETE
    detail: str = ""


def evict_from(
    fleet: str,
    choice: Choice,
    what: Evict | Wanted,
    settings: GivenSettings,
    timeout_s: float | None,
) -> Report:
    report, deadline, errors = Report(), Deadline(timeout_s), list[PeerError]()
    try:
        nodes = meet_all(fleet, settings, deadline)
        nodes.require_one()
        errors += nodes.errors
        names, layouts = [node.address for node in nodes.able], choice.held_by(nodes.able, fleet)
        if not isinstance(what, Evict):
            what = Evict("", [m.id + key for m in layouts for key in keys_for(what, fleet, m)])
        elif choice:
            what.models = [layout.id for layout in layouts]
        with open_node(names[0], 1, settings) as node:
            mover = Mover(node.peering, [], timeout_s and deadline.left_s())
            errors += _evict(mover, names, what, report)
    except PeerError as error:
        errors.append(error)
    if errors:
        report.reason, report.detail = errors[0].reason, str(summary(errors))
    report.evicted = sum(report.nodes.values())
    return report


def _evict(mover: Mover, names: Sequence[str], first: Evict, report: Report) -> list[PeerError]:
    """A prompt's tail may be on another member, so each hears of what the others have evicted."""
    errors: dict[str, PeerError] = {}
    known, requests = set(first.keys), _cut(first.keys) or [first]
    while requests:
        gone: list[bytes] = []
        for request in requests:
            for name in (name for name in names if name not in errors):
                reply = mover.ask(name, request, LIST_S)
                if isinstance(reply, Cause):
                    errors[name] = PeerError(*reply)
                    continue
                if reply.reason:
                    errors[name] = PeerError(*reply.cause(name))
                if reply.total or not reply.reason:
                    report.nodes[name] = report.nodes.get(name, 0) + reply.total
                new = [entry.key for entry in reply.entries if entry.key not in known]
                known.update(new)
                gone += new
        requests = _cut(gone) if first.keys and len(names) > 1 else []
    return list(errors.values())


def _cut(keys: list[bytes]) -> list[Evict]:
    return [Evict("", keys[at : at + MAX_ENTRIES]) for at in range(0, len(keys), MAX_ENTRIES)]
