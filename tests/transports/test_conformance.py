import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest

from kvpeer.lab.memory import MemoryNetwork
from transports import Completion, Outcome, conformance
from transports.faults import Fault, FaultyTransport, Plan, Rule
from transports.nixl import NixlTransport


def each(make):
    return lambda pools, block_len: [make(pool, block_len) for pool in pools]


def in_memory(wrap=lambda inner, pool: inner, schedule=None):
    network = MemoryNetwork(schedule)
    return each(lambda pool, block_len: wrap(network.transport(pool, block_len), pool))


def faulty(*rules):
    return in_memory(lambda inner, pool: FaultyTransport(inner, Plan(rules)))


def on_nixl(allow_cma):
    return each(lambda *pool: NixlTransport(*pool, allow_cma=allow_cma, loopback=True))


def on_gloo(pools, block_len):
    import torch.distributed as dist

    from transports.distributed import DistributedTransport

    store = dist.HashStore()

    def join(rank):
        group = dist.ProcessGroupGloo(store, rank, len(pools), timedelta(seconds=60))
        return DistributedTransport(pools[rank], block_len, group)

    with ThreadPoolExecutor(len(pools)) as threads:
        return list(threads.map(join, range(len(pools))))


def name(check):
    return check.__name__


ONE_SIDED = {
    "memory": in_memory,
    "memory-on-threads": lambda: in_memory(schedule=lambda step: threading.Timer(0, step).start()),
    "empty-plan": faulty,
    "throttled": lambda: faulty(Rule(Fault.THROTTLE, bytes_per_s=200e6)),
    "nixl-cma": lambda: on_nixl(allow_cma=True),
    "nixl-tcp": lambda: on_nixl(allow_cma=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("check", conformance.checks(), ids=name)
@pytest.mark.parametrize("kind", ONE_SIDED)
def test_one_sided_transports_conform(kind, check):
    conformance.run_check(check, ONE_SIDED[kind]())


@pytest.mark.parametrize("check", conformance.checks(ordered=True), ids=name)
def test_gloo_conforms(check):
    conformance.run_check(check, on_gloo)


def test_delays_injected_over_gloo_keep_the_order():
    plan = Plan([Rule(Fault.UNKNOWN, probability=0.3, delay_s=0.005)])

    def factory(pools, block_len):
        return [FaultyTransport(inner, plan) for inner in on_gloo(pools, block_len)]

    assert conformance.run(factory, ordered=True, fence=False) == {}


def test_a_gloo_peer_hears_that_the_pairing_broke_without_waiting_for_its_timeout():
    def check(bench):
        a, b = bench.start(2)
        waiting = b.receive(a.endpoint, 1, [0])
        a.expect(a.write(b.endpoint, [-1], []), Outcome.REFUSED)
        assert "the peer gave it up" in b.ending(waiting).detail

    conformance.run_check(check, on_gloo)


class Wrapper:
    def __init__(self, inner, pool=None):
        self.inner = inner

    def __getattr__(self, attribute):
        return getattr(self.inner, attribute)


class NeverFences(Wrapper):
    def start(self, wake):
        self.endpoint = self.inner.start(wake)
        return self.endpoint

    def fence_window(self):
        return self.endpoint


class NeverCloses(Wrapper):
    def close(self):
        pass


class NeverWakes(Wrapper):
    def start(self, wake):
        return self.inner.start(lambda: None)


class EndsTwice(Wrapper):
    def poll(self):
        return self.inner.poll() * 2


class CallsRefusalsDone(Wrapper):
    def poll(self):
        return [Completion(ending.write_id, Outcome.DONE) for ending in self.inner.poll()]


class CountsNoWindows(Wrapper):
    def __getattr__(self, attribute):
        if attribute == "windows_left":
            raise AttributeError(attribute)
        return super().__getattr__(attribute)


class WritesOneBlockMore(Wrapper):
    def submit(self, write):
        sources, destinations = [*write.sources, 0], [*write.destinations, 1]
        self.inner.submit(replace(write, sources=sources, destinations=destinations))


@pytest.mark.parametrize(
    ("broken", "caught_by"),
    [
        (NeverFences, "an_old_window_is_shut"),
        (NeverCloses, "a_closed_pool_is_not_written"),
        (NeverWakes, "an_empty_write_ends"),
        (EndsTwice, "every_write_ends_once"),
        (CallsRefusalsDone, "bad_writes_are_refused"),
        (CountsNoWindows, "an_empty_write_ends"),
        (WritesOneBlockMore, "blocks_land_in_their_slots_and_nowhere_else"),
    ],
)
def test_a_broken_transport_is_caught(broken, caught_by):
    failures = conformance.run(in_memory(broken), timeout_s=0.05 if broken is NeverWakes else 20)
    assert failures[caught_by].startswith("ConformanceError")


@pytest.mark.parametrize("fault", [Fault.SWAP_BLOCKS, Fault.SKIP_WRITE])
def test_wrong_bytes_are_caught(fault):
    failures = conformance.run(faulty(Rule(fault)))
    assert "other bytes" in failures["blocks_land_in_their_slots_and_nowhere_else"]


def test_an_ordered_transport_that_skips_discarded_transfers_is_caught():
    class SkipsDiscards(Wrapper):
        def receive(self, receive):
            self.inner.receive(receive if receive.slots else replace(receive, count=0))

    def factory(pools, block_len):
        return [SkipsDiscards(inner) for inner in on_gloo(pools, block_len)]

    checks = {name(check): check for check in conformance.checks(ordered=True)}
    with pytest.raises(conformance.ConformanceError, match="expected DONE"):
        conformance.run_check(checks["a_discarded_transfer_keeps_its_place"], factory)


def test_fence_checks_can_be_left_out():
    assert conformance.run(in_memory(NeverFences), fence=False, restart=False) == {}
