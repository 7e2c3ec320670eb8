"""Copying from, evicting from and evacuating `PeerTier`. The stand-in model checks its KV."""

import time

import pytest

from kvpeer.lab.vllm_host import free_port
from p2p import inquire
from tests.support.command import kvpeer, serving, write_keys
from tests.vllm.nodes import HASTY, assert_idle
from tests.vllm.prompts import blocks, loadable, prompt, pull_from
from tiering import Tier
from tiering.store.ranking import rekeyed


@pytest.fixture
def beside():
    """Makes a `Tier` that has an engine's layout."""
    tiers = []

    def make(engine, slots):
        layout = inquire(engine.address()).layout
        tiers.append(Tier(layout, slots * layout.block_bytes, stall_timeout_s=20))
        return tiers[-1]

    yield make
    for tier in tiers:
        tier.close()


def test_a_copy_takes_the_latest_prompts_first_and_is_no_use_of_them(engine, beside):
    source, began_at = engine(), time.time()
    prompts = prompt(8), prompt(8), prompt(8)
    for tokens in (*prompts, prompts[0]):  # The last is a hit on the device alone.
        source.run(tokens)
    assert_idle(source)
    keys, receiver = [source.keys(tokens) for tokens in prompts], beside(source, 64)

    most = 11 * receiver.layout.block_bytes
    copied = kvpeer("copy", source.address(), receiver.address, "--most", most)
    assert copied.returncode == 0, copied.stderr
    listed = [rekeyed(entry, lambda key: key[8:]) for entry in receiver.client.node.ranked()]
    assert [entry.key for entry in listed] == keys[0] + keys[2][:3]
    assert [entry.parent for entry in listed[1:8]] == keys[0][:7]
    assert all(began_at < entry.used_at / 1e6 < time.time() for entry in listed)
    assert not any(source.demanded(keys[0]))
    assert source.status().pool.stored == 24

    refused = kvpeer("copy", receiver.address, engine().address())
    assert refused.returncode == 1
    assert "kvpeer serve" in refused.stderr
    assert_idle(source)


def test_evict_finds_a_prompt_that_finished_while_the_tier_was_behind(engine):
    (busy := engine()).run_with_no_room_for_chores(prompt(8))
    assert_idle(busy)
    assert "evicted 8 blocks" in kvpeer("evict", busy.address(), "--all").stdout


def test_evict_takes_a_prompt_with_all_that_extends_it_and_its_slots_are_used_again(
    engine, tmp_path
):
    node, start = engine(pool_blocks=16), blocks(4)
    prompts = start + prompt(3), start + prompt(3), prompt(6)
    for tokens in prompts:
        node.run(tokens)
    assert_idle(node)

    def evict(*flags):
        done = kvpeer("evict", node.address(), *flags)
        assert done.returncode == 0, done.stderr
        return [sum(node.holds(node.keys(tokens))) for tokens in prompts]

    assert evict("--keys", write_keys(tmp_path / "keys", node.keys(start)[2:3])) == [2, 2, 6]
    assert evict("--older-than", "1h") == [2, 2, 6]
    assert evict("--all") == [0, 0, 0]
    node.run(whole_pool := prompt(16))
    assert node.reset(pool=False)
    assert node.run(whole_pool) == loadable(whole_pool)
    assert_idle(node)


@pytest.fixture
def blank():
    """A `kvpeer serve` with no model, and the entry of a `PeerTier` that it has as its peer."""
    port = free_port()
    with serving("--peers", f"127.0.0.1:{port}", "--stall-timeout-s", 20) as process:
        yield process.address, {**HASTY, "port": port, "peers": [process.address]}


@pytest.mark.parametrize("options", [{}, {"tier_poll_interval_s": 0, "window": 64}])
def test_it_evacuates_to_a_blank_node_past_members_that_take_nothing(engine, blank, options):
    address, entry = blank
    bystander = engine({**HASTY, "peers": [f"127.0.0.1:{entry['port']}"]}, **options)
    down = f"127.0.0.1:{free_port()}"
    leaver = engine({**entry, "peers": [bystander.address(), down, address]}, **options)
    leaver.run(tokens := prompt(40))
    leaver.scrap()
    assert bystander.run(tokens, pull_from(address)) == loadable(tokens)


@pytest.mark.long
def test_a_timeout_of_zero_gives_nothing_away(engine, blank):
    address, entry = blank
    leaver = engine({**entry, "evacuate_timeout_s": 0})
    leaver.run(prompt(4))
    leaver.scrap()
    assert inquire(address).status.pool.stored == 0
