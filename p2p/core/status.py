"""A node's account of itself, for `kvpeer status`, the metrics and `Tier.status`."""

from functools import cache

from msgspec import Struct, field

from p2p.core.layout import Layout

LOAD_SECONDS_BOUNDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
EVICTION_AGE_BOUNDS = (1.0, 10.0, 60.0, 300.0, 1800.0, 7200.0, 28_800.0, 86_400.0, 604_800.0)


@cache
def installed_version() -> str:
    from importlib.metadata import version  # It takes 30 ms, which most commands can do without.

    return version("kvpeer")


class PoolStatus(Struct):
    slots: int  # Of every size.
    block_bytes: int  # Of the latest engine's model.
    pinned: int
    quarantined: int = 0
    stored: int | None = None  # Unknown when the pool is an engine's.
    windows_left: int | None = None  # For fences. Unknown if the transport has no windows.
    bytes: int = 0


class DiskStatus(Struct):
    slots: int
    stored: int
    unwritten: int  # Blocks that are waiting their turn.
    trouble: str = ""  # Why it is out of use, if it is.
    bytes_per_s: float | None = None
    is_full: bool = False  # Its volume is. It is still read, even if it has trouble.
    times_lost: int = 0  # Its files were deleted or replaced, and it began again.


class Evictions(Struct):
    """Blocks that made way for others, by the seconds since they were last used."""

    age_buckets: list[int]  # Up to each of EVICTION_AGE_BOUNDS, then the rest.
    age_seconds_total: float = 0.0


class Gain(Struct):
    """What engines asked for, and what was found in the "pool", on the "disk" or at a "peer"."""

    blocks_asked: int = 0
    tokens_asked: float = 0.0
    blocks_found: dict[str, int] = {}
    tokens_found: dict[str, float] = {}
    seconds_saved: float = 0.0  # The estimated time to recompute those, less the time to load them.
    prompts: dict[str, int] = {}  # A "hit" began with cached KV, and a "miss" with none.


class PinStatus(Struct):
    """A prefix that `kvpeer pin` keeps."""

    last_key: str  # In hex.
    blocks: int


class ModelStatus(Struct):
    id: str  # Short, for people and for `--model`.
    name: str  # What its latest engine calls it.
    layout: Layout
    engines: int
    stored: int | None  # Blocks in the pool. Unknown when that is an engine's.
    on_disk: int
    gain: Gain
    pins: list[PinStatus] = []


class PeerStatus(Struct):
    address: str
    state: str  # Its session's state, or "silent", "failing" or "closed".
    is_stock: bool = False
    latency_s: float | None = None
    bytes_per_s: float | None = None
    detail: str = ""  # How its nearest model differs from one of ours that it lacks.
    path: str = ""  # The one that its latest blocks took: "tcp", "cma" or "rdma".
    path_reason: str = ""


class Failure(Struct):
    seconds_ago: float
    reason: str
    detail: str


class Status(Struct):
    address: str
    pool: PoolStatus
    peers: list[PeerStatus]
    tables: dict[str, int]  # Rounds, offers and queues. All are 0 on an idle node.
    queued_bytes: int
    counts: dict[str, int]  # Since the node started.
    loads: dict[str, int]  # By reason.
    load_seconds_buckets: list[int]  # Loads up to each of LOAD_SECONDS_BOUNDS, then the rest.
    load_seconds_total: float
    failures: list[Failure]
    prefill_tokens_per_s: float | None = None
    engines: int | None = None  # Those attached, on a node that has a socket for them.
    gain: Gain = field(default_factory=Gain)
    disk: DiskStatus | None = None
    evacuating: bool = False
    version: str = ""
    evictions: dict[str, Evictions] = {}  # From the "pool" and the "disk", unless they are vLLM's.
    models: list[ModelStatus] = []  # The latest engine's comes first.
