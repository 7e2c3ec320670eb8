"""The tier that an engine embeds: a pool of blocks that it serves to peers and loads from them."""

import atexit
import math
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from p2p import Layout, Reason, Settings, Status
from p2p.interface import LONGEST_S, MAX_KEYS, Cause, Probe, logger, parse_size
from tiering.blocks import Blocks, Buffer, Reservation, Slots, checked_keys
from tiering.handoff import Offer, Remote
from tiering.keys import Model
from tiering.load import Answer, Load, Order, Progress, refuse_to_wait
from tiering.loading.gain import Reuse
from tiering.loading.request import LoadRequest, Purpose
from tiering.moving.admin import AdminServer
from tiering.moving.evacuation import evacuate
from tiering.moving.mover import Moved
from tiering.moving.own import OwnBlocks
from tiering.parts import Parts, assemble
from tiering.results import LookupResult
from tiering.service import RESET_TIMEOUT_S
from tiering.shard import groups_per_block, slot_keys
from tiering.store.embedded import EmbeddedLoad, EmbeddedOffer
from tiering.store.owner import OwnPoolOwner
from tiering.store.storage import Storage
from tiering.store.survey import Survey
from transports.address import Address

T = TypeVar("T")

DEFAULT_CAPACITY = "1GiB"


class Tier:
    """Thread-safe. Only `clear`, `evacuate`, `close` and a result's methods wait on peers."""

    def __init__(
        self,
        model: Model | Layout,
        capacity: int | str = DEFAULT_CAPACITY,
        *,
        parts: Parts | None = None,
        **settings: object,
    ) -> None:
        self._settings = Settings.parse(settings, also_known=["capacity"])
        layout = model.layout if isinstance(model, Model) else model
        block_bytes = layout.block_bytes
        if not 0 < block_bytes <= parse_size(capacity):
            raise ValueError(f"a capacity of {capacity} cannot hold a block of {block_bytes} bytes")
        parts = parts or Parts()
        self._pool = pool = parts.pool(parse_size(capacity) // block_bytes, block_bytes)
        self._slots: Slots[Any] = pool
        block_tokens = layout.fields.get("block_tokens") or layout.fields.get("tokens_per_key", "")
        self._block_tokens = int(block_tokens) if block_tokens.isdecimal() else None
        self._lacks_block_tokens = self._block_tokens is None  # Until that has been said.
        if self.settings.prefill_tokens_per_s:
            self._require_block_tokens()
        self._storage = storage = Storage(pool, layout, self.settings)
        try:
            self._service = service = assemble(
                parts,
                self.settings,
                pool.memory.data,
                block_bytes,
                lambda: storage.layout,
                storage.keys,
            )
        except BaseException:
            storage.close()
            raise
        storage.on_stored, storage.on_evicted = service.discovery.stored, service.discovery.evicted
        self._driver = service.driver
        self._owner = OwnPoolOwner(service, storage)
        self._blocks = OwnBlocks(service, self._owner, storage)
        self._admin = AdminServer(service, self._blocks)
        self._closing = threading.Lock()
        self._is_closed = False
        self._driver.start(self._owner)
        atexit.register(self.close)  # NIXL's threads must not outlive the interpreter.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def layout(self) -> Layout:
        """The one that it was given, with any further fields of the blocks that it has taken in."""
        return self._storage.layout

    @property
    def num_slots(self) -> int:
        return len(self._slots.memory)

    @property
    def address(self) -> str:
        """Where peers reach this tier."""
        self._pool.home.require()
        return self._driver.link.address

    @property
    def memory(self) -> NDArray[np.uint8]:
        """The pool, a row for each slot. Touch only slots that you have pinned or reserved."""
        self._slots.home.require()
        return self._slots.memory

    # Local blocks

    def put(self, keys: Iterable[bytes], blocks: Iterable[Buffer], start: int = 0) -> int:
        """Copy in the blocks for `keys[start:]`. Returns how many of them, from the first, fit."""
        with self.reserve(keys, start) as reservation:
            reservation.fill(blocks, start)
        return reservation.stored

    def reserve(self, keys: Iterable[bytes], start: int = 0) -> Reservation:
        """Slots for `keys[start:]`, to fill in place inside a `with`."""
        self._require_open()
        return Reservation(self._slots, checked_keys(keys), start)

    def match(self, keys: Iterable[bytes]) -> int:
        """How many leading blocks are here."""
        keys, groups = slot_keys(self.layout, keys)
        return [*self._slots.find(keys), None].index(None) // groups

    def get(self, keys: Iterable[bytes]) -> Blocks:
        """The leading blocks that are here, pinned."""
        return Blocks(self._slots, checked_keys(keys))

    # Pulls

    def load(
        self,
        keys: Iterable[bytes],
        peer: str | Sequence[str] | None = None,
        timeout_s: float | None = None,
        *,
        skip_missing: bool = False,
        after: bytes | None = None,
        counted: bool = True,
    ) -> Load:
        """Bring `keys` here from `peer`, which is tried first, and from the `peers` setting.

        It ends at the first block that nobody holds, unless `skip_missing` is set. An engine that
        loads a prompt in pieces names the key that each comes `after`, so that tails are evicted
        before heads. It also turns `counted` off, and calls `record_reuse` instead.
        """
        peers = [peer] if isinstance(peer, str) else peer or []
        hints = [str(Address.parse(hint)) for hint in peers]
        timeout_s = _checked_timeout(timeout_s, self.settings.load_timeout_s)
        keys, groups = slot_keys(self.layout, keys)
        order = Order(keys, timeout_s, hints, skip_missing, self._parent(after), counted)
        return Load(self._start(order), groups)

    def lookup(
        self, keys: Iterable[bytes], peer: str | None = None, *, fleet: bool = False
    ) -> Future[LookupResult]:
        """Which of `keys` a peer holds. Nothing stays pinned there.

        With no `peer`, or with `fleet`, it is which of them a load would find anywhere.
        """
        keys, groups = slot_keys(self.layout, keys)
        peer = None if peer is None else str(Address.parse(peer))
        if len(keys) > MAX_KEYS:
            raise ValueError(f"a lookup may have at most {MAX_KEYS} keys")
        answer: Future[LookupResult] = Answer(lambda: self._is_on_own_thread)
        self._look_up(keys, peer, fleet, lambda result: answer.set_result(result.in_blocks(groups)))
        return answer

    def record_prefill(self, tokens: int, seconds: float) -> None:
        """Say how long this engine took to prefill, so that pulls that would lose are skipped.

        With no tokens, `seconds` is the time of a step that prefilled nothing. That fixed cost is
        taken off later prefills.
        """
        self._pool.home.require()
        if tokens >= 0 and 0 < seconds < math.inf:
            self._require_block_tokens()
            self._service.policy.record_prefill(tokens, seconds)

    def record_reuse(self, reuse: Reuse) -> None:
        """Add what a prompt asked for and found to the gain that `status` and the metrics show."""
        self._pool.home.require()
        self._driver.call(partial(self._service.loader.tally.add, reuse))

    def name_weights(self, weights: str) -> None:
        """Say which weights the keys are now `masked` with, for commands and stock peers."""
        self._blocks.admit(self.layout.with_weights(weights))

    # Hand-offs

    def offer(self, id: str | None = None, *, will_end: bool = False) -> Offer:
        """Begin a hand-off, as its producer.

        `will_end` is a promise to seal or abort it. It then cannot expire before that, however long
        its request waits in the engine's queue.
        """
        self._require_open()
        return self._open_offer(uuid.uuid4().hex if id is None else id, will_end)

    def claim(
        self,
        remote: Remote,
        keys: Iterable[bytes],
        timeout_s: float | None = None,
        *,
        in_turn: bool = False,
        skip_missing: bool = False,
        after: bytes | None = None,
        counted: bool = True,
    ) -> Load:
        """Receive a hand-off, before or after it is offered. Its end releases the producer.

        `in_turn` is for one part of a larger hand-off. It queues even if its blocks are here,
        since pinning them could starve an earlier hand-off that its other parts wait behind.
        """
        timeout_s = _checked_timeout(timeout_s, self.settings.handoff_timeout_s)
        keys, groups = slot_keys(self.layout, keys)
        order = Order(keys, timeout_s, [], skip_missing, self._parent(after), counted)
        return Load(self._start(order, remote, in_turn), groups)

    def release(self, remote: Remote) -> None:
        """Tell a producer that its offer will not be claimed. There is no result."""
        self._pool.home.require()
        self._driver.call(partial(self._owner.release, remote._claim()))

    # The whole tier

    def status(self) -> Status:
        return self._while_open(partial(self._service.ask, self._owner.status)).wait()()

    def clear(self) -> None:
        """Cancel every load and offer and forget every block. No peer writes here afterwards.

        Raises `OSError` if a disk could not be erased, so that a restart would find its blocks.
        """
        refuse_to_wait(self._is_on_own_thread, "clear it")
        if disk := self._while_open(lambda: self._storage.disk):
            disk.clear()  # A large one takes seconds, which the driver cannot spare.
        done = self._while_open(partial(self._service.reset, self._storage.clear))
        try:
            done.wait(RESET_TIMEOUT_S)
        except TimeoutError:
            self._storage.clear()  # What is still pinned or in quarantine stays so.
        if disk and not self._storage.flush(RESET_TIMEOUT_S, stores=False):
            raise OSError(f"cannot erase the disk at {disk.folder}: {disk.trouble or 'it is slow'}")

    def evacuate(self, timeout_s: float | None = None) -> Moved:
        """Before closing, give the blocks that only this tier holds to its `peers`."""
        timeout_s = _checked_timeout(timeout_s, self.settings.evacuate_timeout_s)
        refuse_to_wait(self._is_on_own_thread, "evacuate it")
        self._require_open()
        return evacuate(self._service, self.layout, self._storage.ranked, timeout_s)

    def close(self) -> None:
        """In a forked child this does nothing, since the node is the parent's."""
        if self._pool.home.is_here:
            refuse_to_wait(self._is_on_own_thread, "close it")
            with self._closing:
                was_closed, self._is_closed = self._is_closed, True
            try:
                self._service.close()
            finally:
                if not was_closed:
                    self._admin.close()
                    self._owner.close()
            atexit.unregister(self.close)

    # What an attached tier does otherwise

    @property
    def _is_on_own_thread(self) -> bool:
        return self._driver.is_current_thread

    def _start(self, order: Order, remote: Remote | None = None, in_turn: bool = False) -> Progress:
        now, claim = self._driver.now(), remote._claim() if remote else None
        must_queue = claim is not None and (in_turn or None in self._pool.find(order.keys))
        request = LoadRequest(
            tuple(order.keys),
            now,
            order.timeout_s,
            self._tokens_per_key(order.keys),
            tuple(order.hints),
            claim,
            order.skip_missing,
            is_counted=order.counted,
            after=order.after,
        )
        job, lease = self._owner.new_job(request)
        load = EmbeddedLoad(self._driver, job, self._pool, lease)  # So it is never ownerless.
        self._call(partial(self._owner.start, job, must_queue))
        return load

    def _look_up(
        self,
        keys: list[bytes],
        peer: str | None,
        fleet: bool,
        answer: Callable[[LookupResult], None],
    ) -> None:
        now, timeout_s = self._driver.now(), self.settings.load_timeout_s
        if fleet or peer is None:
            hints, tokens_per_key = [peer] if peer else [], self._tokens_per_key(keys)
            request = LoadRequest(
                tuple(keys), now, timeout_s, tokens_per_key, hints, purpose=Purpose.LOOKUP
            )
            survey = Survey(self._pool, self._service.loader, request)
            self._call(partial(survey.start, answer))
            return

        def on_news(probe: Probe, cause: Cause | None) -> None:
            if cause:
                hits = probe.hits if cause.reason is Reason.COMPLETE else bytes(len(keys))
                answer(LookupResult(list(map(bool, hits)), *cause))

        self._call(partial(self._driver.node.probe, Probe(peer, keys, now + timeout_s, on_news)))

    def _open_offer(self, id: str, will_end: bool) -> Offer:
        remote = Remote(self.address, id)
        return Offer(self._pool, remote, EmbeddedOffer(self._driver, self._pool, id, will_end))

    def _parent(self, after: bytes | None) -> bytes | None:
        return None if after is None else slot_keys(self.layout, [after])[0][-1]

    def _tokens_per_key(self, keys: list[bytes]) -> float | None:
        return self._block_tokens and self._block_tokens / groups_per_block(keys)

    def _require_block_tokens(self) -> None:
        if self._lacks_block_tokens:
            self._lacks_block_tokens = False
            logger.warning(
                "the prefill rate is not used, since the layout does not say how many tokens a "
                'block holds: make it with fields={"block_tokens": "16"}, or use a Model'
            )

    def _call(self, action: Callable[[], object]) -> None:
        self._while_open(partial(self._driver.call, action))

    def _while_open(self, begin: Callable[[], T]) -> T:
        """For work that someone will wait on, and that a closed tier would never do."""
        self._pool.home.require()  # A fork may have copied the lock while it was held.
        with self._closing:
            self._require_open()
            return begin()

    def _require_open(self) -> None:
        self._slots.home.require()
        if self._is_closed:
            raise ValueError("this tier is closed")


def _checked_timeout(timeout_s: float | None, default_s: float) -> float:
    if timeout_s is not None and not 0 <= timeout_s <= LONGEST_S:
        raise ValueError(f"timeout_s must be between 0 and a day, not {timeout_s}")
    return default_s if timeout_s is None else float(timeout_s)
