"""Eviction on traffic of several kinds, beside eviction by last use."""

import random

import pytest

from kvpeer.lab.simulation.work_meter import WorkMeter
from kvpeer.replay.yardsticks import last_use_hits
from p2p.interface import Evict
from tests.support.caches import BLOCK_BYTES, bare_pool, intact, listed, load, put
from tests.support.handoff import prompt
from tiering import Layout
from tiering.metrics import METRICS

SLOTS = 1000


def favourites(period, count=3000, documents=300, skew=0.9):
    """Questions about documents. After each period, others are the popular ones."""
    weights = [1 / rank**skew for rank in range(1, documents + 1)]
    drawn = enumerate(random.Random(1).choices(range(documents), weights, k=count))
    return [prompt((n // period, document), 12) + prompt(n, 2) for n, document in drawn]


def agents(live=30, count=1500):
    """Each goes over its whole history some twenty times, and then is never heard of again."""
    chance, histories, requests = random.Random(2), [[] for _ in range(live)], []
    for number in range(count):
        history = histories[at := chance.randrange(live)] or prompt("tools", 4)
        requests.append(history + prompt(f"step {number}", 2))
        histories[at] = requests[-1] if chance.random() > 1 / 20 else []
    return requests


def scans():
    usual = enumerate(favourites(period=10**9, documents=100))
    return [prompt(f"scan {n}", 20) if n % 500 > 350 else request for n, request in usual]


def hits_in(pool, requests):
    hits = 0
    for keys in requests:
        found = len(pool.pin_leading(lease := pool.lease(), keys))
        taken = pool.take(lease, len(keys) - found)
        pool.commit(lease, keys[found:], [None, *keys][found:-1], taken)
        pool.release(lease)
        hits += found
    return hits


@pytest.mark.parametrize(
    ("traffic", "least_gain"),
    [
        (lambda: favourites(period=10**9), 0.06),
        (scans, 0.02),
        (lambda: favourites(period=200), -0.02),
        (lambda: favourites(period=1000, documents=50, skew=0), -0.02),
        (agents, -0.02),
        (lambda: favourites(period=10**9, count=2000) + agents(), -0.02),
    ],
    ids=["steady", "scans", "fickle", "all change at once", "agents", "steady, then agents"],
)
def test_it_gains_where_reuse_tells_and_loses_little_where_it_misleads(traffic, least_gain):
    requests = traffic()
    gained = hits_in(bare_pool(SLOTS, 1), requests)
    gained -= last_use_hits(requests, [0] * len(requests), SLOTS, with_peers=False)
    assert gained / sum(map(len, requests)) >= least_gain


@pytest.mark.parametrize("traffic", [lambda: favourites(10**9, documents=1000), agents])
def test_it_foretells_the_hits_of_twice_the_room(traffic):
    requests, pool = traffic(), bare_pool(SLOTS // 2, 1)
    gained = hits_in(bare_pool(SLOTS, 1), requests) - hits_in(pool, requests)
    assert pool.worth.near_misses == pytest.approx(gained, rel=0.25)


def test_the_metrics_count_evictions_and_their_ages(node, tmp_path):
    tier = node(8, disk=tmp_path, disk_capacity=16 * BLOCK_BYTES)
    flood(tier, "a", 5)
    values = {metric.name: metric.read(tier.status()) for metric in METRICS}
    assert values["kvpeer_evictions_total"] == {("pool",): 32, ("disk",): 24}
    ages = values["kvpeer_eviction_age_seconds"]["pool",]
    assert (sum(ages.counts), ages.counts[-1], ages.total > 0) == (32, 0, True)


def flood(tier, name, prompts):
    for number in range(prompts):
        put(tier, prompt(f"{name} {number}"))
        assert tier.client.node.flush(60, is_durable=False)


def use(tier, keys, times):
    put(tier, keys)
    for _ in range(times):
        assert intact(tier, keys) == len(keys)


def test_a_much_used_prompt_outlasts_one_off_traffic_and_a_restart(node, tmp_path):
    system, disk = prompt("system"), {"disk": tmp_path, "disk_capacity": 64 * BLOCK_BYTES}
    with node(64, **disk) as tier:
        use(tier, system, 50)
        flood(tier, "other tenant", 20)
        assert intact(tier, system) == 8
    tier = node(8, **disk)
    flood(tier, "after the restart", 12)
    assert load(tier, system).from_disk == 8


def test_its_worth_goes_with_it_to_another_node(node, heir_and_leaver):
    system, (heir, leaving) = prompt("system"), heir_and_leaver(32)
    with node(32, **leaving) as tier:
        use(tier, system, 50)
        flood(tier, "later", 3)
        assert [key for key, _ in listed(tier)[:8]] == system
    flood(heir, "other tenant", 8)
    assert intact(heir, system) == 8


def lines_run(work, *arguments):
    with (meter := WorkMeter()).counting():
        work(*arguments)
    return meter.lines


def test_storing_and_evicting_a_prompt_cost_no_more_in_a_larger_pool(node):
    def store(tier, names):
        for name in names:
            with tier.reserve(prompt(name, 100)):
                pass

    def costs(slots):
        tier = node(slots, Layout(1))
        store(tier, range(slots // 100))
        storing = lines_run(store, tier, [f"new {number}" for number in range(20)])
        request = Evict("", [tier.layout.id + prompt("new 19")[0]])
        evicting = lines_run(tier.client.node.evict, request)
        assert tier.status().pool.stored == slots - 100
        return storing, evicting

    (storing, evicting), (storing_in_more, evicting_in_more) = costs(5_000), costs(50_000)
    assert storing_in_more < 1.1 * storing
    assert evicting_in_more < 1.1 * evicting
