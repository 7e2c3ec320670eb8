"""`PeerConnector`'s scheduler side, and the node that it attaches to. Each runs in a child."""

import gc
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvpeer import contents
from kvpeer.lab.bench.scheduler import BLOCK_TOKENS, Scheduler, no_engine, offloading_spec
from p2p import Settings
from tiering import Layout
from tiering.host.client import SocketClient
from tiering.host.server import HostServer

STEP_TOKENS = 8192  # vLLM's usual `max_num_batched_tokens`.

_TIMED_CALLS = (
    "complete_load",
    "lookup",
    "on_new_request",
    "on_request_finished",
    "on_schedule_end",
    "prepare_load",
)


class Node:
    """What `kvpeer serve --socket` runs."""

    def __init__(self, path: Path, capacity: int, settings: Mapping[str, Any]) -> None:
        self._node = HostServer(path, capacity, Settings.parse(settings))
        self._node.start()
        gc.freeze()

    def address(self) -> str:
        return self._node.node.address


class AttachedHost(Scheduler):
    """The real manager, with no workers: like the tiers' loads, its loads end in host memory."""

    def __init__(self, path: Path, block_bytes: int) -> None:
        super().__init__()
        from tiering.vllm.attached.manager import Manager
        from tiering.vllm.attached.node_calls import NodeCalls
        from tiering.vllm.naming import Naming

        layout = Layout(block_bytes, fields={"tokens_per_key": str(BLOCK_TOKENS)})
        calls = NodeCalls(SocketClient(layout, path), workers=0)
        self._tier = calls.tier
        self._watch_tier()
        spec = offloading_spec("bench", block_bytes, cpu_bytes_to_use=block_bytes)
        engine = no_engine()
        self.manager = Manager(spec, calls, Naming(engine, None), STEP_TOKENS, engine)
        self.memory = self._tier.memory
        self._start_engine()

    def address(self) -> str:
        return self._tier.address

    def fill(self, count: int) -> None:
        self.forget()
        in_order = contents.keys_of(count)
        keys = [in_order[number] for number in contents.scattered(count)]
        contents.put(self._tier, keys)

    def forget(self) -> None:
        self.manager.calls.send(self._tier.clear).result()  # After the last request's calls.

    def _contestant(self) -> tuple[object, Sequence[str]]:
        return self.manager, _TIMED_CALLS

    def _watch_tier(self) -> None:
        """A job lasts until its blocks are pinned, since only then can `lookup` say HIT."""
        load, pin = self._tier.load, self._tier.client.pin

        def load_and_note(*arguments: Any, **options: Any) -> Any:
            for pull in self._pulls:
                pull.jobs.add("load")
            return load(*arguments, **options)

        def pin_and_note(*arguments: Any) -> Any:
            slots = pin(*arguments)
            for pull in self._pulls:
                pull.jobs.clear()
                pull.reported_at = time.perf_counter()
            return slots

        vars(self._tier)["load"], vars(self._tier.client)["pin"] = load_and_note, pin_and_note
