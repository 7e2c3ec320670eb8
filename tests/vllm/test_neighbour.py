"""What PeerTier owes to the rest of vLLM: its other tiers, its filters, its drain and its log."""

import re

import pytest

from kvpeer.lab.vllm_host import PEER_TIER, free_port
from tests.support.waiting import wait_until
from tests.vllm.nodes import HASTY, TIERS, assert_idle, meet
from tests.vllm.prompts import fetch_hint, handoff_from, loadable, prompt, pull_from

DRAINS = {"shutdown_timeout": 600}


@pytest.fixture
def disk(tmp_path):
    return [{"type": "fs", "root_dir": str(tmp_path), "n_read_threads": 1, "n_write_threads": 1}]


@pytest.mark.parametrize("asks", ["fleet", "trusted_hint", "stock"])
def test_being_asked_promotes_and_evicts_nothing(engine, disk, asks):
    peer = engine(TIERS["kvpeer"], pool_blocks=100, beside=disk)
    fleet = {"peers": [peer.address()]} if asks == "fleet" else {}
    client = engine({**TIERS["stock" if asks == "stock" else "kvpeer"], **fleet})
    meet(peer, client)
    for tokens in (cold := prompt(100), own := prompt(100)):
        peer.run(tokens)
        assert_idle(peer)
    assert all(peer.holds(peer.keys(own)))

    assert client.run(cold, None if fleet else pull_from(peer.address())) == 0
    assert all(peer.holds(peer.keys(own)))
    assert_idle(peer, client)
    assert peer.reset(pool=False)
    assert peer.run(cold) == loadable(cold)  # It was on the disk all along.


@pytest.mark.patient
def test_a_prefix_comes_partly_from_a_shared_disk_and_partly_from_a_peer(engine, disk):
    writer, holder = engine(beside=disk), engine()
    client = engine({**HASTY, "peers": [holder.address()]}, beside=disk)
    holder.run(tokens := prompt(40))
    writer.run(tokens[: len(tokens) // 2])
    assert_idle(writer)
    holder.freeze()
    id = client.submit(tokens)
    wait_until(lambda: all(client.holds(client.keys(tokens)[:20])))
    holder.thaw()

    assert client.finish(id) == [loadable(tokens)]
    assert [job.keys for job in client.loads()] == [client.keys(tokens)[20:]]
    assert_idle(holder, client)


def test_a_handoff_includes_what_its_producer_read_from_a_disk(engine, disk):
    producer, consumer = engine(pool_blocks=40, beside=disk), engine()
    for tokens in (cold := prompt(40), prompt(40)):
        producer.run(tokens)
        assert_idle(producer)
    assert producer.reset(pool=False)
    prefill, decode = handoff_from(producer.address())
    waiting = consumer.submit(cold, decode)

    assert producer.run(cold, prefill) == loadable(cold)
    assert consumer.finish(waiting) == [loadable(cold)]
    assert_idle(producer, consumer)


@pytest.mark.parametrize("locality", ["REMOTE", "remote"])
def test_a_request_limited_to_local_tiers_takes_nothing_from_a_remote_one(engine, locality):
    server = engine({**HASTY, "hold_timeout_s": 600})
    client = engine({**HASTY, "locality": locality, "peers": [server.address()]})
    prefill, decode = handoff_from(server.address())
    for params, given in [({}, None), (pull_from(server.address()), None), (decode, prefill)]:
        server.run(tokens := prompt(8), given)
        assert client.run(tokens, {**params, "kv_load_tiers": [{"locality": "LOCAL"}]}) == 0
    assert client.loads() == []
    assert_idle(server, client)

    server.run(tokens := prompt(8))
    assert client.run(tokens, {"kv_load_tiers": [{"locality": "REMOTE"}]}) == loadable(tokens)


def test_an_unknown_locality_is_named(host):
    assert any("'locality'" in line for line in host({**HASTY, "locality": "rack"}).warnings())


def test_a_drain_waits_for_an_offer_to_be_claimed(engine):
    producer, consumer = engine(PEER_TIER, flags=DRAINS), engine(PEER_TIER)
    tokens, (prefill, decode) = prompt(20), handoff_from(producer.address())
    producer.run(tokens, prefill)
    wait_until(lambda: not producer.core("has_work"))  # An open offer does not keep it stepping.
    producer.terminate()
    assert not producer.has_drained()

    assert consumer.run(tokens, decode) == loadable(tokens)
    wait_until(producer.has_drained)


def test_a_drain_waits_for_a_prefill_and_then_for_its_hold(engine):
    producer = engine({**PEER_TIER, "hold_timeout_s": 1}, flags=DRAINS)
    producer.pause()
    producer.submit(prompt(20), handoff_from(producer.address())[0])
    producer.terminate()
    producer.pause(False)

    wait_until(producer.has_drained)
    assert producer.status().counts["offers_expired"] == 1


def test_without_a_shutdown_timeout_nothing_is_waited_for(engine):
    producer = engine(PEER_TIER)
    producer.run(prompt(20), handoff_from(producer.address())[0])
    wait_until(lambda: not producer.core("has_work"))
    producer.terminate()

    assert producer.has_drained()
    assert producer.slots_pinned() == 20


def test_kv_hints_name_the_peer_to_pull_from(engine):
    server, client = engine(), engine()
    server.run(tokens := prompt(20))
    assert client.run(tokens, hints=fetch_hint(f"tcp://{server.address()}")) == loadable(tokens)

    assert client.run(prompt(2), hints=fetch_hint("ipc:///a")) == 0
    wait_until(lambda: any("source_control_endpoint" in line for line in client.warnings()))
    assert_idle(server, client)


def test_lines_in_the_log_look_like_vllms_own(engine):
    node = engine(log_level="INFO")
    node.run(prompt(2), pull_from(f"127.0.0.1:{free_port()}"))

    ours = re.findall(r"(\w+) \d\d-\d\d [\d:]{8} \[kvpeer/\w+\.py:\d+\] (.*)", node.log())
    weights, start_up, *_ = [text for level, text in ours if level == "INFO"]
    assert "shares the blocks of weights" in weights
    assert f"{node.address()}, and shares a pool of 512 blocks" in start_up
    assert [level for level, text in ours if "ended with unreachable" in text] == ["WARNING"]
