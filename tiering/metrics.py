"""Prometheus metrics, every one read from a `Status`.

`METRICS` is a plain table, so an engine with an exporter of its own can publish the same ones.
A counter's value is its total since the node started.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Literal

from p2p import Reason, Status
from p2p.interface import (
    EVICTION_AGE_BOUNDS,
    LOAD_SECONDS_BOUNDS,
    DiskStatus,
    Gain,
    ModelStatus,
    PeerStatus,
    printable,
)

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry
    from prometheus_client import Metric as Family

    from tiering.tier import Tier

MAX_LABELLED_PEERS = 32
MAX_LABELLED_MODELS = 8  # The rest are added up, since training can make a new one every minute.
PEER_STATES = ("ready", "handshake", "resting", "closed", "silent", "failing", "down")
SOURCES = ("pool", "disk", "peer")
_UNHEALTHY = ("silent", "failing", "down")


@dataclass(frozen=True)
class Histogram:
    bounds: tuple[float, ...]
    counts: list[int]  # Not cumulative: one for each bound, then one for the rest.
    total: float


Values = Mapping[tuple[str, ...], float | Histogram]  # By label values.


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...]
    read: Callable[[Status], Values]


def _counter(name: str, help: str, count: str) -> Metric:
    return Metric(name, "counter", help, (), lambda status: {(): status.counts.get(count, 0)})


def _gauge(name: str, help: str, value: Callable[[Status], float | None]) -> Metric:
    def read(status: Status) -> Values:
        return {} if (known := value(status)) is None else {(): known}

    return Metric(name, "gauge", help, (), read)


def _peer_gauge(name: str, help: str, value: Callable[[PeerStatus], float | None]) -> Metric:
    def read(status: Status) -> Values:
        values = {(printable(peer.address),): value(peer) for peer in _labelled_peers(status)}
        return {label: known for label, known in values.items() if known is not None}

    return Metric(name, "gauge", help, ("peer",), read)


def _gain(name: str, help: str, value: Callable[[Gain], float]) -> Metric:
    return Metric(name, "counter", help, (), lambda status: {(): value(status.gain)})


def _found(name: str, help: str, found: Callable[[Gain], Mapping[str, float]]) -> Metric:
    def read(status: Status) -> Values:
        return {(source,): found(status.gain).get(source, 0) for source in SOURCES}

    return Metric(name, "counter", help, ("source",), read)


def _disk_gauge(name: str, help: str, value: Callable[[DiskStatus], float]) -> Metric:
    return _gauge(name, help, lambda status: value(status.disk) if status.disk else None)


def _model_gauge(name: str, help: str, value: Callable[[ModelStatus], float | None]) -> Metric:
    def read(status: Status) -> Values:
        models = sorted(status.models, key=lambda m: (-m.engines, -(m.stored or 0) - m.on_disk))
        values: dict[tuple[str, ...], float] = defaultdict(int)
        for rank, model in enumerate(models):
            own = model.id, printable(model.name)
            values[own if rank < MAX_LABELLED_MODELS else ("other", "")] += value(model) or 0
        return values

    return Metric(name, "gauge", help, ("model", "name"), read)


def _labelled_peers(status: Status) -> list[PeerStatus]:
    """Those in trouble come first, then those that blocks are loaded from."""

    def rank(peer: PeerStatus) -> tuple[bool, bool, str]:
        return peer.state not in _UNHEALTHY, peer.latency_s is None, peer.address

    return sorted(status.peers, key=rank)[:MAX_LABELLED_PEERS]


def _prompts(status: Status) -> Values:
    prompts = status.gain.prompts
    return {(outcome,): prompts.get(outcome, 0) for outcome in ("hit", "miss")}


def _loads(status: Status) -> Values:
    return {(reason.value,): status.loads.get(reason, 0) for reason in Reason}


def _load_seconds(status: Status) -> Values:
    counts, total = status.load_seconds_buckets, status.load_seconds_total
    return {(): Histogram(LOAD_SECONDS_BOUNDS, counts, total)}


def _evictions(status: Status) -> Values:
    return {(tier,): sum(own.age_buckets) for tier, own in status.evictions.items()}


def _eviction_ages(status: Status) -> Values:
    return {
        (tier,): Histogram(EVICTION_AGE_BOUNDS, own.age_buckets, own.age_seconds_total)
        for tier, own in status.evictions.items()
    }


def _moved(unit: str) -> Metric:
    def read(status: Status) -> Values:
        return {(way,): status.counts.get(f"{unit}_{way}", 0) for way in ("received", "sent")}

    return Metric(f"kvpeer_{unit}_total", "counter", f"The {unit} moved.", ("direction",), read)


def _fences(status: Status) -> Values:
    counts = status.counts
    return {("receiver",): counts.get("fences", 0), ("sender",): counts.get("write_fences", 0)}


def _paths(status: Status) -> Values:
    peers = [peer for peer in _labelled_peers(status) if peer.path]
    return {(printable(peer.address), printable(peer.path)): 1 for peer in peers}


def _peers(status: Status) -> Values:
    counts = Counter(peer.state for peer in status.peers)
    return {(state,): counts[state] for state in PEER_STATES}


def _queues(status: Status) -> Values:
    sizes = {**status.tables, "finds_waiting": status.counts.get("finds_waiting", 0)}
    return {(name,): size for name, size in sizes.items()}


METRICS = (
    Metric("kvpeer_prompts_total", "counter", "Prompts, by outcome.", ("outcome",), _prompts),
    _gain("kvpeer_blocks_asked_total", "Blocks that engines asked for.", lambda g: g.blocks_asked),
    _gain("kvpeer_tokens_asked_total", "Tokens that engines asked for.", lambda g: g.tokens_asked),
    _found("kvpeer_blocks_found_total", "Blocks found, by where.", lambda g: g.blocks_found),
    _found("kvpeer_tokens_found_total", "Tokens found, by where.", lambda g: g.tokens_found),
    _gain(
        "kvpeer_prefill_seconds_saved_total", "Estimated prefill saved.", lambda g: g.seconds_saved
    ),
    Metric("kvpeer_loads_total", "counter", "Loads, by why they ended.", ("reason",), _loads),
    Metric("kvpeer_load_seconds", "histogram", "How long loads took.", (), _load_seconds),
    Metric("kvpeer_evictions_total", "counter", "Blocks that made way.", ("tier",), _evictions),
    Metric(
        "kvpeer_eviction_age_seconds", "histogram", "Their time unused.", ("tier",), _eviction_ages
    ),
    _counter(
        "kvpeer_twice_the_room_hits_total",
        "Misses that twice the room would have held.",
        "twice_the_room_hits",
    ),
    _moved("blocks"),
    _moved("bytes"),
    Metric("kvpeer_fences_total", "counter", "Fences against late writes.", ("side",), _fences),
    _counter("kvpeer_checksum_failures_total", "Blocks that arrived damaged.", "checksum_failures"),
    _counter("kvpeer_rotten_blocks_total", "Blocks damaged in storage.", "rotten_blocks"),
    _counter("kvpeer_connections_refused_total", "Callers not admitted.", "connections_refused"),
    _counter("kvpeer_dials_refused_total", "Peers not admitted, nor dialled.", "dials_refused"),
    _counter("kvpeer_requests_refused_total", "Peers' requests refused.", "requests_refused"),
    _counter("kvpeer_pushes_refused_total", "Pushed hand-offs refused.", "pushes_refused"),
    _counter("kvpeer_offers_expired_total", "Offers that expired unreleased.", "offers_expired"),
    _counter("kvpeer_internal_errors_total", "Bugs in kvpeer.", "internal_errors"),
    _gauge("kvpeer_pool_slots", "Slots in the pool.", lambda status: status.pool.slots),
    Metric("kvpeer_version", "gauge", "Always 1.", ("version",), lambda s: {(s.version,): 1}),
    _gauge("kvpeer_pool_bytes", "The size of the pool.", lambda status: status.pool.bytes),
    _gauge("kvpeer_models", "Models that the node holds.", lambda status: len(status.models)),
    _model_gauge("kvpeer_model_engines", "A model's engines.", lambda model: model.engines),
    _model_gauge(
        "kvpeer_model_pool_bytes",
        "A model's blocks in the pool.",
        lambda model: (model.stored or 0) * model.layout.block_bytes,
    ),
    _model_gauge(
        "kvpeer_model_disk_bytes",
        "A model's blocks on the disk.",
        lambda model: model.on_disk * model.layout.block_bytes,
    ),
    _gauge("kvpeer_stored_blocks", "Blocks in the pool.", lambda status: status.pool.stored),
    _gauge("kvpeer_pinned_slots", "Slots kept from eviction.", lambda status: status.pool.pinned),
    _gauge(
        "kvpeer_quarantined_slots",
        "Slots that a late write may still reach.",
        lambda status: status.pool.quarantined,
    ),
    _gauge(
        "kvpeer_windows_left",
        "Fences that can still open a window of their own.",
        lambda status: status.pool.windows_left,
    ),
    Metric("kvpeer_queue_depth", "gauge", "Entries in each table of work.", ("queue",), _queues),
    _gauge("kvpeer_queued_bytes", "Bytes waiting to be sent.", lambda status: status.queued_bytes),
    _gauge(
        "kvpeer_prefill_tokens_per_second",
        "The speed of recomputing, which a pull must beat.",
        lambda status: status.prefill_tokens_per_s,
    ),
    _gauge("kvpeer_attached_engines", "Engines that use this node.", lambda status: status.engines),
    _gauge("kvpeer_evacuating", "1 while it gives its blocks away.", lambda s: int(s.evacuating)),
    _disk_gauge("kvpeer_disk_slots", "Blocks that the disk may hold.", lambda disk: disk.slots),
    _disk_gauge("kvpeer_disk_blocks", "Blocks on the disk.", lambda disk: disk.stored),
    _disk_gauge(
        "kvpeer_disk_healthy", "0 if it is out of use.", lambda disk: int(not disk.trouble)
    ),
    Metric("kvpeer_peers", "gauge", "Known peers, by state.", ("state",), _peers),
    _peer_gauge(
        "kvpeer_peer_healthy",
        "0 if the peer is silent, failing or down, and 1 otherwise.",
        lambda peer: int(peer.state not in _UNHEALTHY),
    ),
    _peer_gauge(
        "kvpeer_peer_latency_seconds", "The peer's time to answer.", lambda peer: peer.latency_s
    ),
    Metric("kvpeer_peer_path", "gauge", "1 for the path last taken.", ("peer", "path"), _paths),
    _peer_gauge("kvpeer_peer_bytes_per_second", "The peer's speed.", lambda peer: peer.bytes_per_s),
)


class Collector:
    """Reads one status for each scrape. A tier that is closed, or has lost its node, has none."""

    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def describe(self) -> Iterator["Family"]:
        return (_family(metric, {}) for metric in METRICS)

    def collect(self) -> Iterator["Family"]:
        try:
            status = self._status()
        except (ValueError, ConnectionError):
            return
        for metric in METRICS:
            yield _family(metric, metric.read(status))


def register(tier: "Tier", registry: "CollectorRegistry | None" = None) -> Collector:
    """Export a tier's metrics through `registry`, or through prometheus_client's default one."""
    from prometheus_client import REGISTRY

    collector = Collector(tier.status)
    (REGISTRY if registry is None else registry).register(collector)
    return collector


def _family(metric: Metric, values: Values) -> "Family":
    from prometheus_client import Metric as Family

    # Prometheus names a counter's family without the suffix that its samples have.
    family = Family(metric.name.removesuffix("_total"), metric.help, metric.kind)
    for label_values, value in values.items():
        labels = dict(zip(metric.labels, label_values, strict=True))
        if not isinstance(value, Histogram):
            family.add_sample(metric.name, labels, value)
            continue
        bounds = [*map(str, value.bounds), "+Inf"]
        for bound, count in zip(bounds, accumulate(value.counts), strict=True):
            family.add_sample(f"{metric.name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{metric.name}_count", labels, sum(value.counts))
        family.add_sample(f"{metric.name}_sum", labels, value.total)
    return family
