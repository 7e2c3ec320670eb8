"""A whole fleet's status, for people and for scripts. All of its text is the members'."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from kvpeer.console import say, say_beside, show_table
from kvpeer.views import node_view
from kvpeer.views.node_view import share
from p2p import Layout, PeerError, PeerInfo, Reason, Status
from p2p.core.status import Gain

Number = TypeVar("Number", int, float)
Answers = Mapping[str, PeerInfo | PeerError]  # By the address that was asked.
Differences = dict[str, tuple[object, object]]  # A member's value, and that of most others.

_HEADINGS = ("member", "state", "pool", "disk", "hit ratio", "from peers", "saved", "failed")
# These end a load that went as it should.
_NOT_FAILURES = (Reason.COMPLETE, Reason.MISS, Reason.CANCELLED, Reason.TOO_SLOW)


@dataclass(frozen=True)
class Totals:
    slots: int  # These two leave out pools that do not say what they hold.
    stored: int
    disk_slots: int
    disk_stored: int
    bytes: int
    stored_bytes: int
    failed_loads: int
    gain: Gain


def as_object(answers: Answers) -> dict[str, object]:
    odd = _odd_ones(answers)
    members = [
        {"member": name, "state": _state(answer, name in odd), "differences": odd.get(name, {})}
        | node_view.as_object(answer)
        for name, answer in answers.items()
    ]
    counts = {"members": len(answers), "up": len(_up(answers))}
    totals = msgspec.to_builtins(_add_up(_statuses(answers)))
    return {"members": members, "totals": counts | totals}


def show(answers: Answers) -> None:
    odd = _odd_ones(answers)
    rows = [
        (name, _state(answer, name in odd), *_cells(_statuses({name: answer})))
        for name, answer in answers.items()
    ]
    total = ("total", f"{len(_up(answers))}/{len(answers)} up", *_cells(_statuses(answers)))
    show_table(_HEADINGS, [*rows, total])
    node_view.show_models(model for status in _statuses(answers) for model in status.models)
    if notes := list(_notes(answers, odd)):
        say("")
    for label, text in notes:
        say_beside(f"{label:<9} ", text)


def _notes(answers: Answers, odd: Mapping[str, Differences]) -> Iterable[tuple[str, str]]:
    is_mixed = len({status.version for status in _statuses(answers)}) > 1
    for name, answer in answers.items():
        if isinstance(answer, PeerError):
            yield "down", f"{answer.reason}: {answer}"
            continue
        if answer.status and is_mixed:
            yield "version", f"{name}: {answer.status.version or 'earlier'}"
        if name in odd:
            field, (own, usual) = next(iter(odd[name].items()))
            yield "differs", f"{name}: {field} is {own!r} there and {usual!r} on most"
        if answer.status and answer.status.disk and answer.status.disk.trouble:
            yield "disk", f"{name}: out of use: {answer.status.disk.trouble}"


def _up(answers: Answers) -> dict[str, PeerInfo]:
    return {name: answer for name, answer in answers.items() if isinstance(answer, PeerInfo)}


def _statuses(answers: Answers) -> list[Status]:
    """A node that is listed under two names counts once."""
    by_node = {info.address: info.status for info in _up(answers).values()}
    return [status for status in by_node.values() if status]


def _odd_ones(answers: Answers) -> dict[str, Differences]:
    """Those that lack the model that most members have, with how their nearest differs."""
    held = {name: up.layouts for name, up in _up(answers).items() if up.layouts}
    kinds = {layouts[0].id: layouts[0] for layouts in held.values()}

    def nearest(kind: Layout) -> dict[str, Differences]:
        return {
            name: min((_differences(layout, kind) for layout in layouts), key=len)
            for name, layouts in held.items()
        }

    def rank(kind: Layout) -> tuple[bool, int]:
        # A stock member states little and so matches all, which says nothing of the others.
        return bool(kind.fields), sum(not found for found in nearest(kind).values())

    usual = max(kinds.values(), key=rank, default=None)
    return {name: found for name, found in nearest(usual).items() if found} if usual else {}


def _differences(ours: Layout, theirs: Layout) -> Differences:
    if ours.fields and theirs.fields:
        return ours.differences(theirs)
    return ours.for_stock().differences(theirs.for_stock())


def _state(answer: PeerInfo | PeerError, is_odd: bool) -> str:
    if isinstance(answer, PeerError):
        return "down"
    if is_odd:
        return "differs"
    if answer.status is None:
        return "stock"
    if answer.status.evacuating:
        return "evacuating"
    return "up" if answer.layouts else "empty"


def _add_up(statuses: list[Status]) -> Totals:
    pools = [status.pool for status in statuses if status.pool.stored is not None]
    disks = [status.disk for status in statuses if status.disk]
    gains = [status.gain for status in statuses]
    loads = _merge(status.loads for status in statuses)
    return Totals(
        slots=sum(pool.slots for pool in pools),
        stored=sum(pool.stored or 0 for pool in pools),
        disk_slots=sum(disk.slots for disk in disks),
        disk_stored=sum(disk.stored for disk in disks),
        bytes=sum(pool.bytes for pool in pools),
        stored_bytes=sum(
            (model.stored or 0) * model.layout.block_bytes for s in statuses for model in s.models
        ),
        failed_loads=sum(count for reason, count in loads.items() if reason not in _NOT_FAILURES),
        gain=Gain(
            blocks_asked=sum(gain.blocks_asked for gain in gains),
            tokens_asked=sum(gain.tokens_asked for gain in gains),
            blocks_found=_merge(gain.blocks_found for gain in gains),
            tokens_found=_merge(gain.tokens_found for gain in gains),
            seconds_saved=sum(gain.seconds_saved for gain in gains),
            prompts=_merge(gain.prompts for gain in gains),
        ),
    )


def _merge(tables: Iterable[Mapping[str, Number]]) -> dict[str, Number]:
    merged: dict[str, Number] = {}
    for table in tables:
        for name, count in table.items():
            merged[name] = merged.get(name, 0) + count
    return merged


def _cells(statuses: list[Status]) -> list[str]:
    if not statuses:
        return ["-"] * (len(_HEADINGS) - 2)
    totals = _add_up(statuses)
    asked, found = totals.gain.blocks_asked, totals.gain.blocks_found
    return [
        share(totals.stored_bytes, totals.bytes),
        share(totals.disk_stored, totals.disk_slots),
        share(sum(found.values()), asked),
        share(found.get("peer", 0), asked),
        node_view.duration(totals.gain.seconds_saved) if totals.gain.seconds_saved else "-",
        str(totals.failed_loads),
    ]
