"""A node's status, for people and for scripts. All of its text is the peer's."""

from collections.abc import Iterable, Mapping

import msgspec

from kvpeer.console import say, say_beside, show_table
from p2p import PeerError, PeerInfo, Status
from p2p.core.layout import TABLE_SUFFIX, digest
from p2p.core.sizes import format_size
from p2p.core.status import DiskStatus, Gain, ModelStatus
from tiering.metrics import SOURCES


def as_object(info: PeerInfo | PeerError) -> dict[str, object]:
    if isinstance(info, PeerError):
        return {"reason": info.reason, "detail": str(info)}
    status = msgspec.to_builtins(info.status) if info.status else {}
    layout = msgspec.to_builtins(info.layout)
    return {"address": info.address, "is_stock": info.is_stock, "layout": layout, **status}


def show(info: PeerInfo | PeerError) -> None:
    if isinstance(info, PeerError):
        say(f"{info.reason}: {info}")
        return
    layout = info.layout
    kind = f"kvpeer {info.status.version}".strip() if info.status else "stock vLLM"
    _line("node", f"{info.address} ({kind})")
    identity = {**layout.compared_fields, "model": layout.model_name}
    identity |= {"fingerprint": layout.fingerprint, "hash_seed": layout.hash_seed}
    if info.layouts:
        _line(
            "identity",
            ", ".join(f"{n}={brief(n, value)}" for n, value in identity.items() if value),
        )
    if layout.weights:
        _line("weights", layout.weights)
    if info.status is None:
        _line("pool", f"blocks of {format_size(layout.block_bytes)}; a stock peer tells no more")
        return
    _show_figures(info.status)
    show_models(info.status.models)
    _show_peers(info.status)
    _show_failures(info.status)


def show_models(models: Iterable[ModelStatus]) -> None:
    """A row for each, which adds up its parts on several members."""
    by_id: dict[str, list[ModelStatus]] = {}
    for model in models:
        by_id.setdefault(model.id, []).append(model)
    rows = []
    for id, parts in by_id.items():
        size = parts[0].layout.block_bytes
        blocks = sum(part.stored or 0 for part in parts), sum(part.on_disk for part in parts)
        found = sum(sum(part.gain.blocks_found.values()) for part in parts)
        hit_ratio = share(found, sum(part.gain.blocks_asked for part in parts))
        sizes = (format_size(size * count) if count else "-" for count in (1, *blocks))
        rows.append(
            (id, parts[0].name or "-", str(sum(p.engines for p in parts)), *sizes, hit_ratio)
        )
    if rows:
        say("")
        show_table(["model", "name", "engines", "block", "pool", "disk", "hit ratio"], rows)
    pins = {
        (m.id, p.last_key, str(p.blocks)) for own in by_id.values() for m in own for p in m.pins
    }
    if pins:
        say("")
        show_table(["pinned in model", "last key", "blocks"], sorted(pins))


def share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def brief(name: str, value: str) -> str:
    """A table of settings would fill the screen. `status --json` has it whole."""
    return f"#{digest(value)[:8]}" if name.endswith(TABLE_SUFFIX) else value


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def _show_figures(status: Status) -> None:
    pool = status.pool
    stored = "" if pool.stored is None else f"{pool.stored} stored, "
    use = f"{stored}{pool.pinned} in use, {pool.quarantined} in quarantine"
    has_one_size = len({model.layout.block_bytes for model in status.models}) == 1
    size = f"{pool.slots} slots of {format_size(pool.block_bytes)}"
    _line("pool", f"{size if has_one_size else format_size(pool.bytes)}: {use}")
    if status.disk:
        _show_disk(status.disk)
    if status.evacuating:
        _line("stopping", "it is giving its blocks to its peers")
    if status.engines is not None:
        _line("engines", f"{status.engines} attached")
    _line("rounds", _nonzero(status.tables))
    _line("queued", format_size(status.queued_bytes))
    loads = _nonzero(status.loads)
    if (count := sum(status.loads.values())) > 0:
        loads += f"; {_milliseconds(status.load_seconds_total / count)} on average"
    _line("loads", loads)
    _line("totals", _nonzero(status.counts))
    if status.prefill_tokens_per_s:
        _line("prefill", f"{status.prefill_tokens_per_s:.0f} tokens/s")
    _show_gain(status.gain)


def _show_disk(disk: DiskStatus) -> None:
    text = f"{disk.slots} slots: {disk.stored} stored, {disk.unwritten} waiting to be written"
    if disk.bytes_per_s:
        text += f"; {format_size(disk.bytes_per_s)}/s"
    if disk.times_lost:
        text += f"; its files were deleted or replaced ({disk.times_lost}x)"
    if disk.is_full:
        text += "; its volume is full"
    elif disk.trouble:
        text += f"; out of use: {disk.trouble}"
    _line("disk", text)


def _show_gain(gain: Gain) -> None:
    if total := sum(gain.prompts.values()):
        hits = gain.prompts.get("hit", 0)
        _line("prompts", f"{hits} of {total} ({hits / total:.0%}) began with cached KV")
    _show_found("blocks", gain.blocks_asked, gain.blocks_found)
    _show_found("tokens", gain.tokens_asked, gain.tokens_found)
    if gain.seconds_saved:
        _line("saved", f"about {duration(gain.seconds_saved)} of prefill")


def _show_found(unit: str, asked: float, found: Mapping[str, float]) -> None:
    if asked:
        total = sum(found.values())
        sources = ", ".join(f"{source} {found.get(source, 0):.0f}" for source in SOURCES)
        _line("found", f"{total:.0f} of {asked:.0f} {unit} ({total / asked:.0%}): {sources}")


def _show_peers(status: Status) -> None:
    rows = [
        (
            peer.address,
            f"{peer.state} (stock)" if peer.is_stock else peer.state,
            "-" if peer.latency_s is None else _milliseconds(peer.latency_s),
            "-" if peer.bytes_per_s is None else f"{format_size(peer.bytes_per_s)}/s",
            peer.path or "-",
        )
        for peer in status.peers
    ]
    if rows:
        say("")
        show_table(["peer", "state", "latency", "speed", "path"], rows)
    for path, why in dict.fromkeys((peer.path, peer.path_reason) for peer in status.peers):
        if path:
            _line("path", f"{path}, since {why}")
    for peer in status.peers:
        if peer.detail:
            _line("differs", peer.detail)


def _show_failures(status: Status) -> None:
    rows = [(f"{f.seconds_ago:.0f} s ago", f.reason, f.detail) for f in reversed(status.failures)]
    if rows:
        say("")
        show_table(["failed load", "reason", "detail"], rows)


def _line(label: str, text: str) -> None:
    say_beside(f"{label:<9} ", text or "none")


def _nonzero(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count)


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"
