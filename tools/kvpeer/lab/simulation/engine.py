"""A node's caller. It uses the tier as an engine would, and checks every answer."""

import atexit
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from kvpeer.contents import Memory, block_for
from kvpeer.lab.simulation.network import address_of
from kvpeer.lab.simulation.process import Process
from tiering import Load, LoadResult, LookupResult, Offer, Reason, Remote, Tier

# A node takes a few steps to act on a deadline.
DEADLINE_SLACK_S = 0.1
RESET_S = 1.0


class Engine:
    def __init__(self, process: Process, model: int = 0) -> None:
        self.process, self.client = process, process.clients[model]
        self.tier, self.pool = Tier.over(self.client), process.pools[self.client.layout.block_bytes]
        atexit.unregister(self.tier.close)
        self.neighbours: list[Engine] = []  # One for each model on its node, with itself.
        self.name, self.address = process.name, address_of(process.name)
        self.loads: list[Load] = []
        self.patient_pulls: list[Load] = []  # With no faults, these have no cause to time out.
        self._released: set[Load] = set()

    def put(self, keys: Sequence[bytes]) -> int:
        self.process.note("puts", list(keys))
        return self.tier.put(keys, self._blocks(keys))

    def add(self, offer: Offer, keys: Sequence[bytes]) -> None:
        self.process.note(f"adds to {offer.remote.id}", list(keys))
        offer.add(keys, self._blocks(keys))

    def load(self, keys: Sequence[bytes], *peers: str, timeout_s: float | None = None) -> Load:
        name = f"load {len(self.loads) + 1}"
        self.process.note(f"starts {name} from {' '.join(peers) or 'the fleet'}", list(keys))
        limit_s = self.tier.settings.load_timeout_s if timeout_s is None else timeout_s
        load = self._start_load(keys, peers, limit_s)
        if timeout_s is None:
            self.patient_pulls.append(load)
        return self._watch(name, load, keys, limit_s)

    def claim(self, remote: Remote, keys: Sequence[bytes]) -> Load:
        name = f"load {len(self.loads) + 1}"
        self.process.note(f"starts {name}, claiming {remote.id} from {remote.address}", list(keys))
        timeout_s = self.tier.settings.handoff_timeout_s
        return self._watch(name, self._start_claim(remote, keys), keys, timeout_s)

    def release(self, load: Load) -> None:
        """Only once, since a second release would make up for one that left blocks pinned."""
        if load not in self._released:
            self._released.add(load)
            load.release()

    def lookup(self, keys: Sequence[bytes], peer: str) -> Future[LookupResult]:
        self.process.note(f"looks up at {peer}", list(keys))
        answer = self.tier.lookup(keys, peer)
        self._expect("a lookup", answer.done, self.tier.settings.load_timeout_s)
        return answer

    # `Tier.clear` and `Tier.close` wait for the driver's thread. These do the same, and return.

    def clear(self) -> None:
        self.process.note("clears its cache")
        self._reset(self.pool.clear)

    def close(self) -> None:
        self.process.note("closes")
        self._reset(partial(self.process.later, 0.0, self.process.exit))

    def _reset(self, then: Callable[[], None]) -> None:
        done: Future[None] = Future()

        def on_done() -> None:
            self.process.note("has reset")
            then()
            done.set_result(None)

        self.process.node.peering.reset(on_done)
        # A transport that cannot poll or fence gives no evidence, so the reset has to wait.
        transport = self.process.transport
        before = transport.breakdowns

        def is_excused_or_done() -> bool:
            return done.done() or transport.breakdowns > before

        # A frozen node may not even have begun it, so it gets the whole time again.
        self._expect("a reset", is_excused_or_done, RESET_S, after_freeze_s=RESET_S)

    def _blocks(self, keys: Sequence[bytes]) -> list[Memory]:
        """Models have the same keys, and other bytes."""
        return [
            block_for(key, self.pool.block_bytes) for key in self.client.model.space.inward(keys)
        ]

    def _watch(self, name: str, load: Load, keys: Sequence[bytes], timeout_s: float) -> Load:
        self.loads.append(load)
        load.add_done_callback(partial(self._check_result, name, keys))
        self._expect_load(name, load, timeout_s)
        return load

    def _start_load(self, keys: Sequence[bytes], peers: Sequence[str], timeout_s: float) -> Load:
        return self.tier.load(keys, peers, timeout_s)

    def _start_claim(self, remote: Remote, keys: Sequence[bytes]) -> Load:
        return self.tier.claim(remote, keys)

    def _expect_load(self, name: str, load: Load, timeout_s: float) -> None:
        self._expect(name, load.done, timeout_s)

    def _expect(
        self, name: str, is_done: Callable[[], bool], within_s: float, after_freeze_s: float = 0.0
    ) -> None:
        process = self.process

        def check() -> None:
            if is_done():
                return
            if process.now() - process.resumed_at < after_freeze_s + DEADLINE_SLACK_S:
                process.later(DEADLINE_SLACK_S, check)
            else:
                process.fail(f"{name} has no result after its {within_s:g} s")

        process.later(within_s + DEADLINE_SLACK_S, check)

    def _check_result(self, name: str, keys: Sequence[bytes], result: LoadResult) -> None:
        process, pool, id = self.process, self.pool, self.client.model.id
        process.note(f"ends {name} with", result)
        if result.reason is Reason.COMPLETE and result.usable != len(keys):
            process.fail(f"{name} is complete with {result.usable} of {len(keys)} blocks")
        usable = keys[: result.usable]
        for key, slot in zip(usable, self.client.find(usable), strict=True):
            if slot is None or not pool.holds(slot, id + key):
                process.fail(f"{name} reports {key.decode()}, which is missing or wrong")
