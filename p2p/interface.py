"""All that `tiering` may use of this package, beside its public exports.

A node opens a `Driver` over its pool, and gives its `Core` a `KeySpace` for each model. On the
driver's thread it then asks the core to `probe` and `fetch`, and sets `Timer`s on the context's
clocks. `import-linter` keeps `tiering` out of everything else. These names are not public.
"""

from p2p.checksums import UNKNOWN, completed, sums_of
from p2p.core.admin import Caller, Host
from p2p.core.clock import UNSET, Timer
from p2p.core.core import Core
from p2p.core.effects import NO_ROOM, Context, Find, Unpin
from p2p.core.health import Meter, Peer, Trouble
from p2p.core.keyspace import KeySpace, PoolOwner
from p2p.core.layout import (
    HASH_LABEL,
    ID_BYTES,
    LABEL_PREFIX,
    MODEL_LABEL,
    NO_MODEL,
    STOCK_LABEL,
    WEIGHTS_LABEL,
    abridged,
    digest,
    in_words,
    masked,
    table,
)
from p2p.core.messages import (
    LONGEST_S,
    MAX_ENTRIES,
    MAX_ID_CHARS,
    MAX_KEY_BYTES,
    MAX_KEYS,
    MAX_READERS,
    AdminReply,
    AdminRequest,
    Entry,
    Evict,
    Fill,
    ListBlocks,
)
from p2p.core.reasons import CANCELLED, COMPLETE, MISS, Cause
from p2p.core.recent import Recent
from p2p.core.requests import TURN_KEYS, Claim, Fetch, Probe, pick
from p2p.core.sizes import format_size, parse_size
from p2p.core.status import (
    LOAD_SECONDS_BOUNDS,
    DiskStatus,
    Failure,
    Gain,
    ModelStatus,
    PeerStatus,
    PoolStatus,
    installed_version,
)
from p2p.core.tenants import id_for_tenant, plain_id
from p2p.discovery import Discovery, is_directory, open_discovery
from p2p.discovery.replicas import finding_replicas
from p2p.driver import Driver
from p2p.promise import Promise
from p2p.threaded import ThreadedDriver
from p2p.workers import Workers
from transports.log import RateLimitedLog, logger, printable

__all__ = [
    "CANCELLED",
    "COMPLETE",
    "HASH_LABEL", "ID_BYTES",
    "LABEL_PREFIX",
    "LOAD_SECONDS_BOUNDS",
    "LONGEST_S",
    "MAX_ENTRIES",
    "MAX_ID_CHARS",
    "MAX_KEYS",
    "MAX_KEY_BYTES",
    "MAX_READERS",
    "MISS",
    "MODEL_LABEL",
    "NO_MODEL",
    "NO_ROOM",
    "STOCK_LABEL",
    "TURN_KEYS",
    "UNKNOWN",
    "UNSET",
    "WEIGHTS_LABEL",
    "AdminReply",
    "AdminRequest",
    "Caller",
    "Cause",
    "Claim",
    "Context",
    "Core",
    "Discovery",
    "DiskStatus",
    "Driver",
    "Entry",
    "Evict",
    "Failure",
    "Fetch",
    "Fill",
    "Find",
    "Gain",
    "Host",
    "KeySpace",
    "ListBlocks",
    "Meter",
    "ModelStatus",
    "Peer",
    "PeerStatus",
    "PoolOwner",
    "PoolStatus",
    "Probe",
    "Promise",
    "RateLimitedLog",
    "Recent",
    "ThreadedDriver",
    "Timer",
    "Trouble",
    "Unpin",
    "Workers",
    "abridged",
    "completed",
    "digest",
    "finding_replicas",
    "format_size",
    "id_for_tenant",
    "in_words", "installed_version",
    "is_directory",
    "logger",
    "masked",
    "open_discovery",
    "parse_size",
    "pick",
    "plain_id",
    "printable",
    "sums_of",
    "table",
]  # fmt: skip
