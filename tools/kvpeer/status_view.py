"""A node's status, for people and for scripts. All of its text is the peer's."""

from collections.abc import Mapping

import msgspec

from kvpeer.console import say, say_beside, show_table
from p2p import PeerInfo, Status
from p2p.core.layout import TABLE_SUFFIX, digest
from tiering.sizes import format_size


def as_object(info: PeerInfo) -> dict[str, object]:
    status = msgspec.to_builtins(info.status) if info.status else {}
    layout = msgspec.to_builtins(info.layout)
    return {"address": info.address, "is_stock": info.is_stock, "layout": layout, **status}


def show(info: PeerInfo) -> None:
    layout = info.layout
    _line("node", f"{info.address} ({'stock vLLM' if info.is_stock else 'kvpeer'})")
    identity = {**layout.fields, "fingerprint": layout.fingerprint, "hash_seed": layout.hash_seed}
    weights = identity.pop("weight_version", None)
    _line("identity", ", ".join(f"{n}={brief(n, value)}" for n, value in identity.items() if value))
    if weights is not None:
        _line("weights", weights)
    if info.status is None:
        _line("pool", f"blocks of {format_size(layout.block_bytes)}; a stock peer tells no more")
        return
    _show_figures(info.status)
    _show_peers(info.status)
    _show_failures(info.status)


def brief(name: str, value: str) -> str:
    """A table of settings would fill the screen. `status --json` has it whole."""
    return f"#{digest(value)[:8]}" if name.endswith(TABLE_SUFFIX) else value


def _show_figures(status: Status) -> None:
    pool = status.pool
    stored = "" if pool.stored is None else f"{pool.stored} stored, "
    use = f"{stored}{pool.pinned} pinned, {pool.quarantined} in quarantine"
    _line("pool", f"{pool.slots} slots of {format_size(pool.block_bytes)}: {use}")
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


def _show_peers(status: Status) -> None:
    rows = [
        (
            peer.address,
            f"{peer.state} (stock)" if peer.is_stock else peer.state,
            "-" if peer.latency_s is None else _milliseconds(peer.latency_s),
            "-" if peer.bytes_per_s is None else f"{format_size(peer.bytes_per_s)}/s",
        )
        for peer in status.peers
    ]
    if rows:
        say("")
        show_table(["peer", "state", "latency", "speed"], rows)
    for peer in status.peers:
        if peer.detail:
            _line("refused", peer.detail)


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
