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
    ROOT_SUFFIX,
    STOCK_LABEL,
    WEIGHTS_LABEL,
    abridged,
    digest,
    in_words,
    masked,
    table,
)
from p2p.core.messages import (
    KEPT,
    LONGEST_S,
    MAX_ENTRIES,
    MAX_ID_CHARS,
    MAX_KEY_BYTES,
    MAX_KEYS,
    MAX_NUMBER,
    MAX_READERS,
    AdminReply,
    AdminRequest,
    Entry,
    Evict,
    Fill,
    ListBlocks,
    Number,
    Pin,
)
from p2p.core.reasons import CANCELLED, COMPLETE, MISS, Cause
from p2p.core.recent import Recent
from p2p.core.requests import TURN_KEYS, Claim, Fetch, Probe, pick
from p2p.core.sizes import format_size, parse_size
from p2p.core.status import (
    EVICTION_AGE_BOUNDS,
    LOAD_SECONDS_BOUNDS,
    DiskStatus,
    Evictions,
    Failure,
    Gain,
    ModelStatus,
    PeerStatus,
    PinStatus,
    PoolStatus,
    installed_version,
)
from p2p.core.tenants import id_for_tenant, plain_id, tenant_for
from p2p.discovery import Discovery, is_directory, open_discovery
from p2p.discovery.replicas import finding_replicas
from p2p.driver import Driver
from p2p.promise import Promise
from p2p.threaded import ThreadedDriver
from p2p.workers import Workers
from transports.log import RateLimitedLog, logger, printable
