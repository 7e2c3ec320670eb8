"""kvpeer's two sides, through `Tier`."""

import time
from collections.abc import Mapping

from kvpeer import contents
from kvpeer.console import Failure
from p2p import Settings, open_transport
from tiering import Layout, Parts, Reason, Tier
from transports.faults import Fault, FaultyTransport, Plan, Rule


class Throttle:
    """The parts for a tier whose sending can be slowed."""

    def __init__(self) -> None:
        self.parts = Parts(transport=self._open)

    def set(self, bytes_per_s: float) -> None:
        self._transport.set_plan(Plan([Rule(Fault.THROTTLE, bytes_per_s=bytes_per_s)]))

    def _open(self, pool: memoryview, block_bytes: int, settings: Settings) -> FaultyTransport:
        self._transport = FaultyTransport(open_transport(pool, block_bytes, settings), Plan())
        return self._transport


class Holder:
    """A server with `count` blocks in scattered slots. Runs in a child."""

    def __init__(
        self,
        count: int,
        block_bytes: int,
        slots: int = 0,
        is_throttled: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        link = Throttle()
        self.throttle = link.set
        parts = link.parts if is_throttled else None
        self._tier = Tier(
            Layout(block_bytes), (slots or count) * block_bytes, parts=parts, **settings or {}
        )
        keys = contents.keys_of(count)
        for number in contents.scattered(count):
            with_parent = keys[max(number - 1, 0) : number + 1]  # They are one prompt.
            block = contents.block_for(keys[number], block_bytes)
            self._tier.put(with_parent, [block], len(with_parent) - 1)

    def address(self) -> str:
        return self._tier.address

    def idle_cores(self, seconds: float) -> float:
        used_s = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - used_s) / seconds


class Puller:
    """A client that starts each load with an empty cache."""

    def __init__(self, slots: int, block_bytes: int, settings: Mapping[str, object]) -> None:
        self.tier = Tier(Layout(block_bytes), slots * block_bytes, parts=None, **settings)

    def pull(self, peer: str | list[str], count: int) -> float:
        seconds = self.load(peer, count)
        self.check(count)
        return seconds

    def load(self, peer: str | list[str], count: int) -> float:
        keys = contents.keys_of(count)
        started_at = time.perf_counter()
        with self.tier.load(keys, peer) as load:
            result = load.result()
            seconds = time.perf_counter() - started_at
        if result.reason is not Reason.COMPLETE:
            raise Failure(f"a load ended with {result.reason}: {result.detail}")
        return seconds

    def check(self, count: int) -> None:
        with self.tier.get(contents.keys_of(count)) as blocks:
            if len(blocks) < count:
                raise Failure(f"only {len(blocks)} of {count} blocks were loaded")
            contents.check_and_spoil(self.tier.memory, blocks.slots)
        self.tier.clear()

    def close(self) -> None:
        self.tier.close()
