"""The checks on memory and on rounds. They see a node's frames, writes and pool, not its state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kvpeer.lab.simulation.ledger import LedgerPool, Taking
from p2p import Layout
from p2p.core.messages import AbortAck, Connect, FetchBlocks, Message, SliceDone, TransferDone
from transports import Endpoint, Outcome, Write
from transports.ordered import Receive


@dataclass(frozen=True, slots=True)
class Ask:
    """A client's request for one key in one slot."""

    round: str
    key: bytes
    taking: Taking
    pool: LedgerPool

    @property
    def stands(self) -> bool:
        return self.pool.takings.get(self.taking.slot) is self.taking


# The latest ask for each window or ticket, block size and slot. A world's audits share one.
Asks = dict[tuple[bytes | str, int, int], Ask]


@dataclass(slots=True)
class _Posted:
    keys: list[bytes | None]
    asks: list[Ask | None]
    ending: Outcome | None = None  # What the node was told, which an injected fault may falsify.


class Audit:
    def __init__(
        self, pools: Mapping[int, LedgerPool], asks: Asks, fail: Callable[[str], None]
    ) -> None:
        self._pools = pools  # By the size of their blocks.
        self._layouts: dict[int, Layout] = {}  # By the token of their sessions.
        self._asks = asks
        self.fail = fail
        self._writes: dict[int, _Posted] = {}
        self._unended: dict[int, _Posted] = {}
        self._receives: dict[int, list[Taking | None]] = {}
        self._ended_rounds: set[str] = set()

    # Frames

    def sent(self, message: Message, window: Endpoint) -> None:
        match message:
            case Connect(kvpeer=hello) if hello:
                self._layouts[hello.token] = message.layout
            case FetchBlocks():
                self._asked(message, window)
            case SliceDone(kv_request_id=round) if round in self._ended_rounds:
                self.fail(f"round {round} confirmed a slice after its end")
            case TransferDone(success=False, reason=""):
                self.fail(f"round {message.kv_request_id} failed without saying why")
            # An unsettled acknowledgement is also the answer about a round that is not there.
            case TransferDone() | AbortAck(settled=True):
                self._round_ended(message.kv_request_id)

    def _asked(self, fetch: FetchBlocks, window: Endpoint) -> None:
        layout = self._layouts[fetch.stamp[0] if fetch.stamp else max(self._layouts)]
        pool = self._pools[layout.block_bytes]
        for key, slot in zip(fetch.keys, fetch.block_indexes, strict=True):
            if taking := pool.takings.get(slot):
                ask = Ask(fetch.kv_request_id, layout.id + key, taking, pool)
                for way in (window.metadata, fetch.kv_request_id):
                    self._asks[way, pool.block_bytes, slot] = ask
            else:
                self.fail(f"a fetch names slot {slot}, which is not taken")

    def _round_ended(self, round: str) -> None:
        if round in self._ended_rounds:
            self.fail(f"round {round} was ended twice")
        self._ended_rounds.add(round)
        for id, posted in self._unended.items():
            if any(ask and ask.round == round for ask in posted.asks):
                self.fail(f"round {round} was ended before its write #{id}")

    # Writes

    def submitted(self, write: Write) -> None:
        way = write.ticket.id if write.ticket else write.target.metadata
        size = write.target.block_len
        keys = [self._pools[size].key_in.get(slot) for slot in write.sources]
        asks = [self._asks.get((way, size, slot)) for slot in write.destinations]
        self._writes[write.id] = self._unended[write.id] = _Posted(keys, asks)

    def write_ended(self, id: int, outcome: Outcome) -> None:
        if outcome.is_ending and id in self._unended:
            self._unended.pop(id).ending = outcome

    def read(self, write: Write, index: int) -> None:
        slot, posted = write.sources[index], self._unended.get(write.id)
        pool = self._pools[write.target.block_len]
        if posted and not (slot in pool.pin_counts and pool.key_in[slot] in posted.keys):
            self.fail(f"write #{write.id} read slot {slot} after it was unpinned")

    def may_land(self, write: Write, index: int) -> bool:
        """A block is about to land in an open window. False makes the network lose it."""
        posted, slot = self._writes[write.id], write.destinations[index]
        ask = posted.asks[index]
        if ask and ask.stands and ask.key == posted.keys[index]:
            return True
        # A transport that falsely says DONE is only found out by a checksum. If none was taken,
        # nothing could have told the client to keep the slot.
        if ask and posted.ending is Outcome.DONE and not ask.taking.failed_checksum:
            return False
        self.fail(f"write #{write.id} landed in slot {slot}, which is not taken for it")
        return True

    def receiving(self, receive: Receive) -> None:
        [pool] = self._pools.values()  # An ordered transport serves one engine.
        self._receives[receive.id] = list(map(pool.takings.get, receive.slots or ()))

    def landing(self, receive: Receive) -> None:
        [pool] = self._pools.values()
        for taking in self._receives[receive.id]:
            if taking is None or pool.takings.get(taking.slot) is not taking:
                self.fail(f"receive #{receive.id} landed in a slot that is not taken for it")

    def summing(self, block_bytes: int, keys: Sequence[bytes], slots: Sequence[int]) -> None:
        pool = self._pools[block_bytes]
        for key, slot in zip(keys, slots, strict=True):
            if (taking := pool.takings.get(slot)) and not pool.holds(slot, key):
                taking.failed_checksum = True
