"""The tier that an engine calls. Its node is in its own process, or is its host's."""

import atexit
import math
import os
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from p2p import Layout, Settings, Status
from p2p.interface import LONGEST_S, MAX_KEYS, parse_size
from tiering.host.client import SocketClient, refuse_node_settings
from tiering.keys import Model, tenant_of
from tiering.loading.gain import Reuse
from tiering.moving.mover import Moved
from tiering.node.blocks import Blocks, Buffer, Reservation, checked_keys
from tiering.node.client import Client
from tiering.node.load import Load, LoadOrder, LookupFuture, refuse_to_wait
from tiering.node.local import EmbeddedClient
from tiering.node.offer import Offer, Remote
from tiering.node.parts import Parts
from tiering.ranks.shard import slot_keys
from tiering.results import LookupResult
from transports.address import Address

DEFAULT_CAPACITY = "1GiB"


def attach(model: Model | Layout, path: str | os.PathLike[str], **settings: object) -> "Tier":
    """Use the node that `kvpeer serve --socket PATH` runs. It need not have started yet."""
    refuse_node_settings(settings)
    return Tier.over(SocketClient(_layout_of(model), path))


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
        parsed = Settings.parse(settings, also_known=["capacity"])
        self._use(EmbeddedClient(_layout_of(model), parse_size(capacity), parsed, parts))

    @classmethod
    def over(cls, client: Client[Any]) -> Self:
        tier = cls.__new__(cls)
        tier._use(client)
        return tier

    def _use(self, client: Client[Any]) -> None:
        self.client = client  # It has all of the state.
        atexit.register(self.close)  # NIXL's threads must not outlive the interpreter.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def settings(self) -> Settings:
        return self.client.settings

    @property
    def layout(self) -> Layout:
        return self.client.layout

    @property
    def num_slots(self) -> int:
        return len(self.client.memory)

    @property
    def address(self) -> str:
        """Where peers reach this tier."""
        return self._here().address

    @property
    def memory(self) -> NDArray[np.uint8]:
        """The pool, a row for each slot. Touch only slots that you have pinned or reserved."""
        return self._here().memory

    # Local blocks

    def put(self, keys: Iterable[bytes], blocks: Iterable[Buffer], start: int = 0) -> int:
        """Copy in the blocks for `keys[start:]`. Returns how many of them, from the first, fit."""
        with self.reserve(keys, start) as reservation:
            reservation.fill(blocks, start)
        return reservation.stored

    def reserve(self, keys: Iterable[bytes], start: int = 0) -> Reservation:
        """Slots for `keys[start:]`, to fill in place inside a `with`."""
        return Reservation(self._open(), checked_keys(keys), start, tenant_of(keys))

    def match(self, keys: Iterable[bytes]) -> int:
        """How many leading blocks are here."""
        keys, groups = slot_keys(self.layout, keys)
        return [*self.client.find(keys), None].index(None) // groups

    def get(self, keys: Iterable[bytes]) -> Blocks:
        """The leading blocks that are here, pinned."""
        return Blocks(self.client, checked_keys(keys))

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
        own, groups = slot_keys(self.layout, keys)
        order = LoadOrder(own, timeout_s, skip_missing, self._parent(after), counted, hints)
        order.tenant = tenant_of(keys)
        return self._open().load(order, groups)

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
        client = self._open()
        answer: Future[LookupResult] = LookupFuture(lambda: client.is_on_own_thread)
        client.look_up(keys, peer, fleet, lambda found: answer.set_result(found.in_blocks(groups)))
        return answer

    def record_prefill(self, tokens: int, seconds: float) -> None:
        """Say how long this engine took to prefill, so that pulls that would lose are skipped.

        With no tokens, `seconds` is the time of a step that prefilled nothing. That fixed cost is
        taken off later prefills.
        """
        client = self._here()
        if tokens >= 0 and 0 < seconds < math.inf:
            client.record_prefill(int(tokens), float(seconds))

    def record_reuse(self, reuse: Reuse) -> None:
        """Add what a prompt asked for and found to the gain that `status` and the metrics show."""
        self._here().record_reuse(reuse)

    def name_weights(self, weights: str) -> None:
        """Say which weights the keys are now `masked` with. To the node, it is another model."""
        self._open().name_weights(weights)

    # Hand-offs

    def offer(self, id: str | None = None, *, will_end: bool = False) -> Offer:
        """Begin a hand-off, as its producer.

        `will_end` is a promise to seal or abort it. It then cannot expire before that, however long
        its request waits in the engine's queue.
        """
        return self._open().offer(uuid.uuid4().hex if id is None else id, will_end)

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
        own, groups = slot_keys(self.layout, keys)
        order = LoadOrder(own, timeout_s, skip_missing, self._parent(after), counted)
        order.remote, order.in_turn, order.tenant = remote, in_turn, tenant_of(keys)
        return self._open().load(order, groups)

    def release(self, remote: Remote) -> None:
        """Tell a producer that its offer will not be claimed. There is no result."""
        self._here().release_offer(remote)

    # The whole tier

    def status(self) -> Status:
        """Raises `ConnectionError` while the host's node is away."""
        return self._open().status()

    def clear(self) -> None:
        """Cancel every load and offer and forget every block. No peer writes here afterwards.

        On the host's node, those are this engine's loads and offers, and its model's blocks.
        Raises `OSError` if some blocks may be left, as on a disk that could not be erased.
        """
        refuse_to_wait(self.client.is_on_own_thread, "clear it")
        self._open().clear()

    def evacuate(self, timeout_s: float | None = None) -> Moved:
        """Give the blocks that only this tier holds to its `peers`. `close` does it otherwise."""
        timeout_s = _checked_timeout(timeout_s, self.settings.evacuate_timeout_s)
        refuse_to_wait(self.client.is_on_own_thread, "evacuate it")
        return self._open().evacuate(timeout_s)

    def close(self) -> None:
        """In a forked child this does nothing, since the node is the parent's."""
        if self.client.process.is_current:
            refuse_to_wait(self.client.is_on_own_thread, "close it")
            self.client.close()
            atexit.unregister(self.close)

    def _parent(self, after: bytes | None) -> bytes | None:
        return None if after is None else slot_keys(self.layout, [after])[0][-1]

    def _here(self) -> Client[Any]:
        self.client.process.require_current()
        return self.client

    def _open(self) -> Client[Any]:
        if self._here().is_closed:
            raise ValueError("this tier is closed")
        return self.client


def _layout_of(model: Model | Layout) -> Layout:
    return model.layout if isinstance(model, Model) else model


def _checked_timeout(timeout_s: float | None, default_s: float) -> float:
    if timeout_s is not None and not 0 <= timeout_s <= LONGEST_S:
        raise ValueError(f"timeout_s must be between 0 and a day, not {timeout_s}")
    return default_s if timeout_s is None else float(timeout_s)
