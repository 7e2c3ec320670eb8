"""No block outlives `max_age_s`. The tests move the wall clock."""

import time

import pytest

from tests.support.caches import BLOCK_BYTES, intact, load, put
from tests.support.handoff import prompt
from tests.support.waiting import wait_until
from tiering import Reason
from tiering.node import models

A, B = prompt("a"), prompt("b")
DAY = {"max_age_s": 86_400}


@pytest.fixture
def wait_hours(monkeypatch):
    real_ns, ahead_ns = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + ahead_ns[0])
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)

    def wait_hours(hours):
        ahead_ns[0] += hours * 3600 * 10**9

    return wait_hours


def test_neither_use_nor_a_peer_nor_a_disk_nor_a_move_makes_a_block_younger(
    node, heir_and_leaver, tmp_path, wait_hours
):
    disk = {"disk": tmp_path, "disk_capacity": 64 * BLOCK_BYTES}
    first, (heir, leaving) = node(8, **DAY), heir_and_leaver(16, **DAY)
    put(first, A)
    wait_hours(8)
    with node(8, **DAY, **disk) as second:
        assert load(second, A, first.address).usable == 8
    wait_hours(8)
    with node(16, **DAY, **disk, **leaving) as third:
        assert load(third, A).from_disk == 8
        put(third, B)
    wait_hours(7)
    assert (intact(first, A), intact(heir, A)) == (8, 8)

    wait_hours(1)
    assert (intact(first, A), intact(heir, A), intact(heir, B)) == (0, 0, 8)
    assert load(node(8), A, heir.address).usable == 0
    assert load(node(8, **DAY, **disk), A).usable == 0


def test_an_idle_node_takes_old_blocks_out_of_its_files(node, tmp_path, wait_hours, monkeypatch):
    def has_bytes():
        return any(path.read_bytes().strip(b"\0") for path in tmp_path.glob("kvpeer-[br]*"))

    monkeypatch.setattr(models, "UPKEEP_S", 0.01)
    tier = node(8, **DAY, disk=tmp_path, disk_capacity="1MiB")
    put(tier, A)
    wait_until(lambda: tier.status().disk.stored == 8 and has_bytes())
    wait_hours(24)
    wait_until(lambda: not has_bytes())
    assert (tier.status().pool.stored, put(tier, A), intact(tier, A)) == (0, 8, 8)


def test_an_old_block_from_a_peer_with_no_limit_is_a_miss(node, wait_hours):
    careless, strict = node(16), node(16, **DAY)
    put(careless, A + B[:1])
    wait_hours(24)
    result = load(strict, A, careless.address)
    assert (result.usable, result.reason, strict.status().pool.stored) == (0, Reason.MISS, 0)
    assert "max_age_s" in result.detail
