"""What a `connect` means, given the session that we have with its sender.

Each kvpeer node names its half of a session with a token. A `connect` with another token may mean
that the peer has started afresh. It may also be a dead node's last word, or the same peer dialling
us under a second name. So it replaces a session only if it answers our own token. If it does not,
we answer it with doubts, and a peer that means it says so again.
"""

from enum import Enum, auto

from p2p.core.effects import Context
from p2p.core.keyspace import KeySpace
from p2p.core.messages import VERSION, Connect, Hello
from p2p.core.session.session import Session, SessionState
from transports import Endpoint


class Meaning(Enum):
    OPENS = auto()  # There is no session, and it asks for one.
    ORPHANED = auto()  # It answers a session that we no longer have.
    EARLY = auto()  # We may not speak yet, so it is kept for later.
    FIRST = auto()  # The other half of a session that we opened.
    REPEATED = auto()
    DOUBTFUL = auto()  # Another session, which has not shown that it knows ours.
    STALE = auto()  # A session that the peer is known to have left behind.
    REPLACES = auto()


def greeting(
    context: Context,
    space: KeySpace,
    window: Endpoint,
    token: int = 0,
    answers: int = 0,
    doubts: bool = False,
) -> Connect:
    layout, stall_s = space.layout, context.settings.stall_timeout_s
    hello = Hello(VERSION, context.incarnation, token, stall_s, dict(layout.fields))
    hello.answers, hello.doubts, hello.fingerprint = answers, doubts, layout.fingerprint
    hello.reach = context.reach
    return Connect(
        peer_id=context.address,
        agent_metadata=window.metadata,
        base_addr=window.base_addr,
        num_blocks=space.num_slots,
        block_len=space.block_bytes,
        hash_seed=layout.hash_seed,
        config_fingerprint=layout.for_stock().fingerprint,
        kvpeer=hello,
    )


def meaning_of(connect: Connect, session: Session | None) -> Meaning:
    """The first line that holds decides."""
    new = connect.kvpeer
    if session is None:
        return Meaning.ORPHANED if new and new.answers else Meaning.OPENS
    if session.state is SessionState.RESTING:
        return Meaning.EARLY
    if session.theirs is None:
        return Meaning.FIRST
    old = session.hello
    if new is None or old is None:  # A stock peer has no token, but a new agent for each run.
        is_same = new is old and connect.agent_metadata == session.theirs.agent_metadata
        return Meaning.REPEATED if is_same else Meaning.REPLACES
    if new.token == old.token:
        return Meaning.REPEATED
    if new.answers != session.token:
        return Meaning.DOUBTFUL
    if new.incarnation == old.incarnation and new.token <= session.proven:
        return Meaning.STALE
    return Meaning.REPLACES
