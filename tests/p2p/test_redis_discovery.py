"""Discovery through a real redis-server."""

import sys
import threading
from contextlib import ExitStack, closing
from queue import SimpleQueue
from urllib.parse import quote

import pytest

from p2p.discovery import open_discovery
from p2p.discovery.directory import directory, membership, redis_discovery
from p2p.discovery.directory.database import ENTRY_TTL_S, MAX_HOLDERS
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until

KEYS = [b"key-%d" % position for position in range(200)]
A, B, C = (f"127.0.0.1:{port}" for port in (7001, 7002, 7003))


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(directory, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(redis_discovery, "HEARTBEAT_S", 0.05)


@pytest.fixture
def large_fleet(monkeypatch):
    """With room for no known peers, every candidate has to come from the directory."""
    monkeypatch.setattr(membership, "MAX_KNOWN", 0)


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def join(server):
    def join(address, held=(), url=server.url):
        node = open_discovery(url, address=address, held_keys=lambda: held)
        return nodes.enter_context(closing(node))

    with ExitStack() as nodes:
        yield join


def ask(node, keys=KEYS):
    replies = SimpleQueue()
    node.candidates(keys, replies.put)
    return replies.get(timeout=30)


def answers_at_once(node):
    threads = []
    node.candidates(KEYS, lambda peers: threads.append(threading.current_thread()))
    return wait_until(lambda: threads) == [threading.current_thread()]


def test_holders_are_listed_and_unlisted(join, large_fleet):
    a, b, c = join(A), join(B), join(C)
    c.stored(KEYS[:3])
    b.stored(KEYS[3:150])
    wait_until(lambda: ask(a) == [C, B])
    c.evicted(KEYS[:3])
    wait_until(lambda: ask(a) == [B])
    b.close()
    wait_until(lambda: ask(a) == [])


def test_the_first_request_already_finds_the_members(server, join, monkeypatch):
    monkeypatch.setattr(redis_discovery, "STARTUP_PATIENCE_S", 30)
    monkeypatch.setattr(redis_discovery, "PATIENCE_S", 30)
    join(B)
    wait_until(lambda: server.client.keys("*:roster"))
    assert ask(join(A, url=server.url.replace("redis", "valkey") + "/0")) == [B]


def test_the_largest_load_costs_its_caller_only_a_copy(join):
    class Key(bytes):
        def __hash__(self):  # In Python, so that building a set or a dict shows as steps too.
            return bytes.__hash__(self)

    def count(*_):
        steps.append(None)
        return count

    a, keys, replies, steps = join(A), [Key(b"key")] * (1 << 20), SimpleQueue(), []
    tracer = sys.gettrace()
    sys.settrace(count)  # For this thread only.
    try:
        a.candidates(keys, replies.put)
        a.stored(keys)
        a.evicted(keys)
    finally:
        sys.settrace(tracer)
    assert 0 < len(steps) < 1000
    assert replies.get(timeout=30) == []


def test_a_node_whose_pool_cannot_be_listed_joins_before_it_stores(server, join):
    with closing(open_discovery(server.url, address=A, held_keys=None)):
        assert wait_until(join(B).members) == [A]


def test_everything_expires_and_a_key_keeps_only_its_latest_holders(server):
    from p2p.discovery.directory.redis_database import RedisDatabase

    with closing(RedisDatabase(server.url)) as store:
        holders = [f"node-{number}:1" for number in range(10, 30)]
        for holder in holders:
            store.renew(holder)
            store.publish(holder, KEYS[:1], [])
        assert sorted(*store.holders(KEYS[:1])) == holders[-MAX_HOLDERS:]
        (entry,) = server.entries()
        assert server.client.zcard(entry) == MAX_HOLDERS
        assert all(0 < server.client.ttl(name) <= ENTRY_TTL_S for name in server.client.keys("*"))

        server.client.zadd(entry, dict.fromkeys(holders[1:], 0))
        assert store.holders(KEYS[:1]) == [[]]


def test_rubbish_in_redis_is_ignored(server, join):
    a, _ = join(A), join(B, KEYS[:2])
    wait_until(lambda: len(server.entries()) == 2 and a.members())
    (roster,) = server.client.keys("*:roster")
    spoiled, entry = server.entries()
    server.client.set(spoiled, "not a sorted set")
    for name in [b"\xff\xfe:1", b"ipc:///tmp/x", b"a:1\n", b"0.0.0.0:1", b"x" * 5000 + b":1"]:
        server.client.set(roster.replace(b"roster", b"lease:") + name, "")
        server.client.sadd(roster, name)
        server.client.zadd(entry, {name: "inf"})
    assert ask(a) == [B]
    wait_until(lambda: not answers_at_once(a))
    assert a.members() == [B]


@pytest.mark.parametrize(("fault", "repair"), [("freeze", "thaw"), ("kill", "start")])
def test_during_an_outage_requests_get_the_known_peers_without_waiting(server, join, fault, repair):
    a, _ = join(A), join(B, KEYS)
    wait_until(a.members)
    getattr(server, fault)()
    wait_until(lambda: answers_at_once(a))
    assert all(answers_at_once(a) and ask(a) == [B] for _ in range(20))
    getattr(server, repair)()
    wait_until(lambda: not answers_at_once(a))
    wait_until(lambda: len(server.entries()) == len(KEYS))


def test_every_question_is_answered_once_though_redis_freezes_and_the_node_closes(server, join):
    a = join(A)
    replies = []
    for number in range(300):
        if number == 100:
            server.freeze()
        if number == 200:
            wait_until(lambda: len(replies) == 200)
            server.thaw()
        a.candidates(KEYS, lambda peers, number=number: replies.append(number))
    a.close()
    assert sorted(replies) == list(range(300))
    assert answers_at_once(a)


def test_a_node_may_start_before_redis(server, join, large_fleet):
    server.kill()
    a, _ = join(A), join(B, KEYS)
    assert ask(a) == []
    server.start()
    wait_until(lambda: ask(a) == [B])


def test_a_password_is_used_and_never_logged(tmp_path, join, caplog):
    with RedisServer(tmp_path, password="open/sesame") as server:
        url = f"redis://:{{}}@127.0.0.1:{server.port}".format
        a, _ = (join(node, url=url(quote("open/sesame", safe=""))) for node in (A, B))
        wait_until(lambda: ask(a) == [B])
        assert ask(join(C, url=url("shut-sesame"))) == []
        wait_until(lambda: "password" in caplog.text)
    assert "sesame" not in caplog.text
