"""`PeerConnector` on real `kvpeer serve --socket` nodes. The stand-in model checks its KV."""

import os
import signal
from contextlib import ExitStack

import pytest

from p2p import inquire
from tests.support.command import kvpeer, serving, write_keys
from tests.support.waiting import wait_until
from tests.vllm.ledger import freeze
from tests.vllm.nodes import HASTY, TIERS, NodeError, assert_idle
from tests.vllm.prompts import (
    BLOCK_TOKENS,
    blocks,
    fetch_hint,
    handoff_from,
    hint,
    loadable,
    prompt,
    pull_from,
)
from tiering import attach

BLOCK_BYTES = 16384
PULLING = ("--prefill-tokens-per-s", 1)  # The stand-in model computes faster than any pull.
SHAPES = {
    "plain": {},
    "window": {"window": 64},
    "all": {
        "is_recurrent": True,
        "blocks_per_chunk": 4,
        "is_async": True,
        "flags": {"tensor_parallel_size": 2},
    },
}


@pytest.fixture
def node(tmp_path_factory):
    with ExitStack() as stack:

        def start(*flags, path=None, slots=8192):
            path = path or tmp_path_factory.mktemp("s") / "node"
            flags = ("--socket", path, "--capacity", slots * BLOCK_BYTES, *flags)
            process = stack.enter_context(serving(*flags))
            process.path = path
            return process

        yield start


def moved(node):
    counts = inquire(node.address).status.counts
    return counts.get("blocks_received", 0) + counts.get("blocks_sent", 0)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_neighbours_share_without_a_copy_and_another_node_pulls(node, attached, shape):
    here, there = node(*PULLING), node(*PULLING)
    first, second, far = (attached(n.path, **shape) for n in (here, here, there))
    first.run(tokens := prompt(100))
    assert second.run(tokens) == loadable(tokens)
    assert (second.last_sources(), moved(here)) == ({"host": loadable(tokens)}, 0)

    assert far.run(tokens, pull_from(here.address), max_tokens=20) == loadable(tokens)
    assert far.last_sources() == {"p2p": loadable(tokens)}
    first.run([*(start := blocks(20)), 3])
    assert far.run(start + prompt(20), hints=fetch_hint(here.address)) == len(start)

    for consumer in (far, second):
        tokens, (prefill, decode) = prompt(100), handoff_from(here.address)
        first.run(tokens, prefill)
        assert consumer.run(tokens, decode, max_tokens=20) == loadable(tokens)

        tokens, (prefill, decode) = prompt(100), handoff_from(here.address)
        waiting = consumer.submit(tokens, decode)
        wait_until(lambda consumer=consumer: consumer.status().tables["loads"])
        first.run(tokens, prefill)
        assert consumer.finish(waiting) == [loadable(tokens)]
    assert_idle(first, far)


@pytest.mark.parametrize("kind", TIERS)
def test_it_shares_both_ways_with_other_kinds_of_node(node, attached, engine, kind):
    theirs = engine(TIERS[kind])
    ours = attached(node(*PULLING, "--stock-peers", "--peers", theirs.address()).path)

    def shares(server, client, params):
        server.run(tokens := prompt(30))
        return client.run(tokens, params()) == loadable(tokens)

    wait_until(lambda: shares(theirs, ours, lambda: None))
    wait_until(lambda: shares(ours, theirs, lambda: pull_from(ours.address())))
    for producer, consumer in ((ours, theirs), (theirs, ours)):
        tokens, (prefill, decode) = prompt(30), handoff_from(producer.address())
        producer.run(tokens, prefill)
        assert consumer.run(tokens, decode) == loadable(tokens)


@pytest.mark.parametrize("is_nested", [False, True], ids=["alone", "in MultiConnector"])
def test_an_engine_outlives_its_node_and_may_start_before_it(
    node, attached, tmp_path_factory, is_nested
):
    path = tmp_path_factory.mktemp("s") / "node"
    engine = attached(path, is_nested=is_nested)
    assert engine.run(prompt(20)) == 0

    def is_cached_again():
        engine.run(tokens := prompt(20))
        assert engine.reset(pool=False)
        return tokens if engine.run(tokens) == loadable(tokens) else None

    for fault in (signal.SIGKILL, signal.SIGSTOP):
        process = node(path=path)
        tokens = wait_until(is_cached_again)
        assert engine.reset(pool=False)
        if fault is signal.SIGKILL:
            engine.kill_node_before_next_copy(process.pid)
        else:
            freeze(process.pid)
        assert engine.run(tokens) == 0
        assert not engine.is_attached()
    os.kill(process.pid, signal.SIGCONT)
    wait_until(is_cached_again)
    assert_idle(engine)


def test_a_router_hears_of_blocks_that_come_and_go(node, attached):
    process = node(*PULLING, slots=64)
    engine, neighbour = attached(process.path), attached(process.path)
    engine.run(tokens := prompt(3))
    assert engine.routable() == 3
    neighbour.run(tokens)
    assert neighbour.routable() == 3

    def is_evicted():
        neighbour.run(prompt(20))
        return engine.routable() == 0

    wait_until(is_evicted)
    assert neighbour.routable()
    process.kill()
    wait_until(lambda: neighbour.routable() == 0)


def test_a_block_of_the_node_is_announced_as_the_devices_own_copy_is(node, attached):
    """Dynamo drops an event with no tokens, and both it and llm-d need each parent first."""
    path = node(*PULLING).path
    writer, reader, tokens = attached(path), attached(path), prompt(4)
    for engine in (writer, reader):
        engine.run(tokens, salt="tenant")
        assert engine.announced("CPU") == writer.announced("GPU")
    [(_, parent, own, extra), *_] = writer.announced("CPU")
    assert (parent, own, extra) == (None, tokens[:BLOCK_TOKENS], ("tenant",))


def test_a_prompt_that_left_the_pool_comes_from_the_disk_even_after_a_restart(
    node, attached, tmp_path
):
    flags = (*PULLING, "--disk", tmp_path / "disk", "--disk-capacity", 512 * BLOCK_BYTES)
    process = node(*flags, slots=64)
    engine = attached(process.path)

    def run_and_write(tokens):
        engine.run(tokens)
        wait_until(lambda: not engine.status().disk.unwritten)

    run_and_write(tokens := prompt(20))
    for _ in range(4):
        run_and_write(prompt(20))
    assert engine.reset(pool=False)
    assert engine.run(tokens) == loadable(tokens)
    assert engine.last_sources() == {"disk": loadable(tokens)}
    wait_until(lambda: engine.status().gain.blocks_found == {"pool": 0, "disk": 20, "peer": 0})

    process.kill()
    wait_until(lambda: not engine.is_attached())
    node(*flags, path=process.path, slots=64)
    wait_until(engine.is_attached)
    for source in ("disk", "host"):
        assert engine.reset(pool=False)
        assert engine.run(tokens) == loadable(tokens)
        assert engine.last_sources() == {source: loadable(tokens)}


@pytest.mark.parametrize("shape", ["plain", "window"])
@pytest.mark.parametrize("kind", ["PeerConnector", "PeerTier"])
def test_each_request_counts_once_in_the_gain(node, attached, engine, kind, shape):
    server = engine(**SHAPES[shape])
    is_attached = kind == "PeerConnector"
    client = (
        attached(node(*PULLING).path, **SHAPES[shape]) if is_attached else engine(**SHAPES[shape])
    )
    server.run([*(start := blocks(20)), 3])

    def assert_gain(asked, pool, peer):
        gain = wait_until(lambda: (g := client.status().gain).blocks_asked >= asked and g)
        found = {"pool": pool, "disk": 0, "peer": peer}
        assert (gain.blocks_asked, gain.blocks_found) == (asked, found)
        assert gain.tokens_asked == asked * BLOCK_TOKENS
        assert gain.tokens_found == {name: count * BLOCK_TOKENS for name, count in found.items()}
        at_a_token_a_second = (pool + peer) * BLOCK_TOKENS
        assert gain.seconds_saved == pytest.approx(at_a_token_a_second, rel=0.1)

    client.run(tokens := start + prompt(10), pull_from(server.address()))
    assert_gain(30, pool=0, peer=20)
    client.run(tokens)  # The device has it, so it asks for nothing.
    assert client.reset(pool=False)
    client.run(tokens)
    assert_gain(60, pool=30, peer=20)
    client.run(tokens[:-1] + prompt(5))
    assert_gain(65, pool=30, peer=20)
    client.run(prompt(5))
    assert_gain(70, pool=30, peer=20)
    assert client.status().gain.prompts == {"hit": 4, "miss": 1}  # A chat's new tail is no miss.


def test_a_pulled_tail_goes_with_its_head_and_a_queued_prefill_keeps_its_offer(
    node, attached, tmp_path
):
    there, here = node(*PULLING), node(*PULLING, "--hold-timeout-s", 2)
    far, near = attached(there.path), attached(here.path)
    far.run(whole := (head := blocks(20)) + prompt(20))
    near.run([*head, 3])
    assert near.reset(pool=False)
    assert near.run(whole, pull_from(there.address)) == loadable(whole)
    evicted = kvpeer("evict", here.address, "--keys", write_keys(tmp_path / "k", near.keys(head)))
    assert "evicted 40 blocks" in evicted.stdout

    near.pause()
    queued = near.submit(prompt(20), handoff_from(here.address)[0])
    with attach(inquire(here.address).layout, here.path) as neighbour, neighbour.offer():
        wait_until(lambda: near.status().counts.get("offers_expired"))  # The later one has.
    near.pause(False)
    near.finish(queued)
    wait_until(lambda: near.status().pool.pinned == 20)


def test_a_worker_whose_blocks_have_another_size_never_touches_the_pool(node, attached):
    path = node(*PULLING).path
    sound, odd = attached(path), attached(path, worker_layers=2)
    sound.run(tokens := prompt(20))
    wait_until(lambda: any("32768 bytes, and its engine's 16384" in s for s in odd.warnings()))
    assert odd.run(tokens) == 0
    assert not odd.is_attached()


def test_the_pool_is_pinned_for_the_device_in_small_pieces(node, attached):
    pieces = attached(node(slots=2048).path).pinned_pieces()
    assert sum(pieces) == 2048 * BLOCK_BYTES
    assert max(pieces) <= 8 << 20


@pytest.mark.parametrize("kind", ["PeerConnector", "PeerTier"])
def test_blocks_that_a_hint_invalidates_are_gone_for_peers_too(node, attached, engine, kind):
    holder = attached(node(*PULLING).path) if kind == "PeerConnector" else engine()
    client = engine(HASTY)

    def pulled(tokens):
        assert client.reset()
        return client.run(tokens, pull_from(holder.address())) // BLOCK_TOKENS

    system = blocks(5)
    holder.run(kept := system + prompt(5), hints=hint("cpu.retain", lease_id="kept"))
    assert holder.reset(pool=False)
    holder.run(ended := system + prompt(5), hints=hint("cpu.retain", lease_id="ended"))
    holder.run(fleeting := prompt(10), hints=hint("cpu.invalidate", scope="request"))
    holder.run(prompt(0), hints=hint("cpu.invalidate", lease_id="ended"))
    wait_until(lambda: holder.status().pool.stored == 10)
    assert [pulled(tokens) for tokens in (kept, ended, fleeting)] == [10, 5, 0]


@pytest.mark.parametrize("kind", ["PeerConnector", "PeerTier"])
def test_a_producer_whose_pool_is_full_ends_its_offer_with_its_request(
    node, attached, engine, kind
):
    is_attached = kind == "PeerConnector"
    producer = attached(node(*PULLING, slots=16).path) if is_attached else engine(pool_blocks=16)
    tokens, (prefill, decode) = prompt(40), handoff_from(producer.address())
    producer.run(tokens, prefill)
    assert engine().run(tokens, decode) == 16 * BLOCK_TOKENS


@pytest.mark.parametrize("kind", ["PeerConnector", "PeerTier"])
def test_four_prefills_under_one_id_are_all_handed_off(node, attached, engine, kind):
    flags = {"max_num_batched_tokens": 256}
    is_attached = kind == "PeerConnector"
    producer = attached(node(*PULLING).path, flags=flags) if is_attached else engine(flags=flags)
    consumer, prompts = engine(), [prompt(20) for _ in range(4)]
    prefill, decode = handoff_from(producer.address())
    producer.pause()
    prefills = [producer.submit(tokens, prefill) for tokens in prompts]
    decodes = [consumer.submit(tokens, decode) for tokens in prompts]
    wait_until(lambda: consumer.status().tables["loads"] == 4)
    producer.pause(False)

    assert [consumer.finish(id) for id in decodes] == [[20 * BLOCK_TOKENS]] * 4
    assert all(map(producer.finish, prefills))
    assert_idle(producer, consumer)


def test_messages_do_not_grow_with_the_prompt(node, attached):
    path = node(*PULLING).path
    first, second = attached(path), attached(path)
    for engine in (first, second):
        engine.messages_sent()
    first.run(tokens := prompt(60))
    assert second.run(tokens) == loadable(tokens)
    assert max(first.messages_sent(), second.messages_sent()) < 20


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"peers": ["127.0.0.1:1"]}, "'peers' belongs to the node"),
        ({"cpu_bytes_to_use": 1}, "--capacity"),
        ({"revison": "a"}, "revision"),
        ({"hashing": "xxhash"}, "set PYTHONHASHSEED"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(node, attached, options, complaint):
    attached(path := node().path)
    with pytest.raises(NodeError, match=complaint):
        attached(path, **options)


def test_an_answer_that_comes_in_the_middle_of_a_scan_loses_no_handoff(node, attached):
    here, there = node(*PULLING), node(*PULLING)
    producer, consumer = attached(here.path), attached(there.path)
    tokens, (prefill, decode) = prompt(30), handoff_from(here.address)
    producer.run(tokens, prefill)
    consumer.delay_node_until_lookup(5)
    assert consumer.run(tokens, decode) == loadable(tokens)
