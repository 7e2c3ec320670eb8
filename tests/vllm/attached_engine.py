"""The stand-in engine, with `PeerConnector`."""

import os
import signal
import threading
from itertools import count

from vllm.config import KVEventsConfig, KVTransferConfig

from kvpeer.lab.bench.servers import attached_to
from tests.support.waiting import wait_until
from tests.vllm.cpu.offload import PINNED
from tests.vllm.engine import Engine, make_config
from tests.vllm.servers import in_multi_connector


class AttachedEngine(Engine):
    def _configure(self, path, flags, pool_bytes, beside, extra):
        is_nested = extra.pop("is_nested", False)
        transfer = attached_to(path)
        transfer["kv_connector_extra_config"] |= extra
        transfer = KVTransferConfig(**(in_multi_connector(transfer) if is_nested else transfer))
        config = make_config({**dict(flags), "kv_transfer_config": transfer})
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        return config

    @property
    def tier(self):
        return self.manager.calls.tier

    def open_ledger(self):
        self._events, self._messages, self._sources = [], 0, []
        self._scheduler.kv_event_publisher.publish = lambda batch: self._events.extend(batch.events)
        connector = self._scheduler.connector
        allocated = connector.update_state_after_alloc

        def note_sources(request, blocks, tokens):
            allocated(request, blocks, tokens)
            if tokens:  # vLLM asks this next, if it keeps statistics.
                self._sources.append(connector.get_external_cache_hit_sources(request, tokens))

        connector.update_state_after_alloc = note_sources

    def run(self, tokens, params=None, **options):
        cached = super().run(tokens, params, **options)
        self.manager.calls.send(int).result()  # Its stores have reached the node.
        return cached

    def address(self):
        return self.tier.address

    def is_attached(self):
        return self.manager.calls.ready is not None

    def pinned_pieces(self):
        return list(PINNED.values())

    def last_sources(self):
        return {source.value: tokens for source, tokens in self._sources[-1].items()}

    def routable(self):
        """The blocks that a router would think it has outside its device."""
        with self._between_steps:  # An idle engine would publish these in its next step.
            self._events += self._scheduler.connector.take_events()
        held = set()
        for event in self._events:
            if getattr(event, "medium", None) == "CPU":
                is_stored = type(event).__name__ == "BlockStored"
                (held.update if is_stored else held.difference_update)(event.block_hashes)
        return len(held)

    def announced(self, medium):
        """Each block's hash, parent, tokens and extra keys, in the order of its events."""
        self.routable()
        blocks = []
        for event in self._events:
            if type(event).__name__ == "BlockStored" and event.medium == medium:
                hashes, size = [event.parent_block_hash, *event.block_hashes], event.block_size
                for at, extra in enumerate(event.extra_keys or [None] * len(event.block_hashes)):
                    tokens = event.token_ids[at * size : (at + 1) * size]
                    blocks.append((hashes[at + 1], hashes[at], tokens, extra))
        return blocks

    def messages_sent(self):
        """Since this was first called."""
        connection = self.manager.calls.ready
        if "_send" not in vars(connection):
            send = connection._send

            def counted(*arguments):
                self._messages += 1
                send(*arguments)

            connection._send = counted
        return self._messages

    def kill_node_before_next_copy(self, pid):
        """Between a HIT and the workers' copy, so that their pool has gone when they come to it."""
        prepare_load = self.manager.prepare_load

        def interrupted(*arguments):
            del self.manager.prepare_load
            os.kill(pid, signal.SIGKILL)
            copier = self.offloading(self._workers[0]).connector_worker.worker
            wait_until(lambda: copier._incarnation is None)
            return prepare_load(*arguments)

        self.manager.prepare_load = interrupted

    def delay_node_until_lookup(self, number):
        lookup, calls, may_go_on = self.manager.lookup, self.manager.calls, threading.Event()
        calls.send(may_go_on.wait)
        numbers = count(1)

        def counted(*arguments):
            if next(numbers) == number:
                may_go_on.set()
                calls.send(int).result()
            return lookup(*arguments)

        self.manager.lookup = counted

    def leftovers(self):
        status = self.status()
        counts = {**status.tables, "taken_slots": 0, "pinned": status.pool.pinned}
        return {name: left for name, left in counts.items() if left}
