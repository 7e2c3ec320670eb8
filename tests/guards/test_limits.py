"""Each limit at its real value: the sender is refused at once, and other peers carry on."""

import zmq

from p2p import Settings, inquire
from p2p.core.messages import (
    MAX_KEY_BYTES,
    MAX_KEYS,
    MAX_KEYS_PER_PEER,
    MAX_ROUNDS_PER_PEER,
    AbortAck,
    AbortFetch,
    FetchBlocks,
    Lookup,
    LookupResp,
    TransferDone,
)
from tests.support.waiting import wait_until
from tiering import Reason
from transports.control import MAX_FRAME_BYTES


def status(server):
    return inquire(server.address, Settings(peer_timeout_s=60)).status


def assert_refused(answer, id, reason, cause):
    assert isinstance(answer, TransferDone), answer
    assert (answer.kv_request_id, answer.success, answer.reason) == (id, False, reason)
    assert cause in answer.detail


def test_a_million_token_prompt_passes(serve, tier):
    num_blocks = (1 << 20) // 16

    assert serve(num_blocks=num_blocks).serves(tier(slots=num_blocks))


def test_an_oversized_message_closes_only_its_own_connection(serve, tier, stack):
    server, other = serve(), tier()
    assert server.serves(other)
    dealer = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
    dealer.linger = 0
    closings = stack.enter_context(dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED))
    stack.callback(dealer.disable_monitor)

    dealer.connect(f"tcp://{server.address}")
    dealer.send(bytes(MAX_FRAME_BYTES + 1024), copy=False)

    assert closings.poll(60_000)
    assert server.serves(other)


def test_keys_that_would_not_fit_one_message_are_sent_in_several(serve, tier):
    count = MAX_FRAME_BYTES // MAX_KEY_BYTES
    keys = [index.to_bytes(MAX_KEY_BYTES, "big") for index in range(count)]
    server, node = serve(), tier(slots=count)

    results = [ask(keys, server.address).result() for ask in (node.load, node.lookup)]

    assert [result.reason for result in results] == [Reason.MISS, Reason.COMPLETE]
    assert server.serves(node)


def test_a_tier_refuses_a_load_over_its_own_limit(serve, tier):
    server, node = serve(), tier(max_load_blocks=8)

    result = node.load([*server.keys, b"ninth"], server.address).result()

    assert result.reason is Reason.TOO_LARGE
    assert "max_load_blocks (8)" in result.detail
    assert server.serves(node)


def test_too_many_keys_or_too_long_a_key_is_refused(serve, rogue, tier):
    server = serve()
    (sender := rogue(server)).shake_hands()

    sender.send(Lookup("many", [b"x"] * (MAX_KEYS + 1), 0))
    sender.send(Lookup("long", [bytes(MAX_KEY_BYTES + 1)], 0))
    sender.send(Lookup("fine", server.keys, 0, pin=False))

    assert_refused(sender.receive(), "many", Reason.DENIED, f"<= {MAX_KEYS}")
    assert_refused(sender.receive(), "long", Reason.DENIED, f"<= {MAX_KEY_BYTES}")
    assert all(sender.receive().hits)
    assert server.serves(tier())


def test_a_peer_with_too_many_rounds_is_refused_until_it_ends_one(serve, rogue, tier):
    server = serve()
    (hoarder := rogue(server)).shake_hands()

    for id in range(MAX_ROUNDS_PER_PEER + 1):
        hoarder.send(Lookup(str(id), server.keys[:1], 0))

    assert all(isinstance(hoarder.receive(), LookupResp) for _ in range(MAX_ROUNDS_PER_PEER))
    limit = str(MAX_ROUNDS_PER_PEER)
    assert_refused(hoarder.receive(), limit, Reason.OVERLOADED, f"{limit} rounds")
    assert server.serves(tier())
    assert status(server).counts["requests_refused"] == 1
    hoarder.send(AbortFetch("0", 0))
    hoarder.send(Lookup("again", server.keys, 0))
    assert isinstance(hoarder.receive(), AbortAck)
    assert all(hoarder.receive().hits)


def test_a_peer_with_too_many_pins_is_refused_and_its_pins_go_with_it(serve, rogue, tier):
    server = serve()
    (hoarder := rogue(server)).shake_hands()
    for id in range(MAX_KEYS_PER_PEER // MAX_KEYS):
        hoarder.send(Lookup(str(id), [server.keys[0], *[b"x"] * (MAX_KEYS - 1)], 0))
        assert hoarder.receive().hits[0]

    hoarder.send(Lookup("more", server.keys[1:2], 0))

    assert_refused(hoarder.receive(), "more", Reason.OVERLOADED, f"{MAX_KEYS_PER_PEER} keys")
    assert status(server).pool.pinned == 1
    assert server.serves(tier())
    hoarder.close()
    wait_until(lambda: status(server).pool.pinned == 0)


def queue(peer, id, num_blocks):
    """Fetch from a hand-off that has not been offered, so the blocks stay queued."""
    keys = [b"%d" % index for index in range(num_blocks)]
    peer.send(FetchBlocks(id, keys, list(range(num_blocks)), 0, timeout_s=600, offer=id))


def test_one_peer_may_queue_half_of_the_bytes_and_all_peers_the_whole(serve, rogue, tier):
    server = serve("--max-queued-bytes", "64KiB")
    (first := rogue(server)).shake_hands()
    (second := rogue(server)).shake_hands()
    other = tier()

    queue(first, "half", 512)
    queue(first, "more", 1)
    assert_refused(first.receive(), "more", Reason.OVERLOADED, "half of max_queued_bytes")
    assert server.serves(other)

    queue(second, "rest", 512)
    wait_until(lambda: status(server).queued_bytes == 64 << 10)
    other.clear()
    result = other.load(server.keys, server.address).result()
    assert result.reason is Reason.OVERLOADED
    assert "max_queued_bytes" in result.detail

    second.close()
    wait_until(lambda: status(server).queued_bytes == 32 << 10)
    assert server.serves(other)


def test_one_huge_fetch_does_not_use_up_the_queue_of_other_peers(serve, rogue, tier):
    server = serve("--max-queued-bytes", "64KiB")
    (greedy := rogue(server)).shake_hands()

    queue(greedy, "huge", 4096)
    wait_until(lambda: status(server).tables["server_rounds"])

    assert server.serves(tier())


def test_a_node_whose_peers_are_all_busy_turns_the_next_away(serve, rogue, tier):
    server, node = serve("--max-peers", 1), tier()
    (busy := rogue(server)).shake_hands()
    busy.send(Lookup("held", server.keys, 0))
    assert all(busy.receive().hits)

    result = node.load(server.keys, server.address).result()

    assert result.reason is Reason.OVERLOADED
    assert "max_peers" in result.detail
    busy.send(AbortFetch("held", 0))
    assert isinstance(busy.receive(), AbortAck)
    assert server.serves(node)
