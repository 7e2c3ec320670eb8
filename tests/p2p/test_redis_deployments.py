"""The directory on Redis and on Valkey: alone, as a cluster, under ACLs and through a fail-over."""

import re
from contextlib import ExitStack, closing
from pathlib import Path
from queue import SimpleQueue

import pytest

from kvpeer.ports import free_port
from p2p.discovery import open_discovery
from p2p.discovery.directory import directory, membership, redis_discovery
from p2p.discovery.directory.database import DatabaseError
from p2p.discovery.directory.redis_database import RedisDatabase
from tests.support.redis import PROGRAMS, RedisServer, redis_cluster
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("program", PROGRAMS)

KEYS = [b"key-%d" % position for position in range(200)]
A, B, C = (f"127.0.0.1:{port}" for port in (7001, 7002, 7003))
MANUAL = (Path(__file__).parents[2] / "docs/fleet.md").read_text()
ALONE_ACL, CLUSTER_ACL = (
    rules.split() for rules in re.findall(r"ACL SETUSER kvpeer (.*)", MANUAL.replace("\\\n", ""))
)


@pytest.fixture
def join(monkeypatch):
    """With room for no known peers, every candidate has to come from the directory."""
    monkeypatch.setattr(membership, "MAX_KNOWN", 0)
    monkeypatch.setattr(directory, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(redis_discovery, "HEARTBEAT_S", 0.05)

    def join(url, address, held=()):
        node = open_discovery(url, address=address, held_keys=lambda: held)
        return nodes.enter_context(closing(node))

    with ExitStack() as nodes:
        yield join


def ask(node):
    replies = SimpleQueue()
    node.candidates(KEYS, replies.put)
    return replies.get(timeout=30)


def as_user(rules, *servers):
    for server in servers:
        server.client.execute_command("ACL", "SETUSER", "kvpeer", "reset", *rules)
    return servers[0].url.replace("//", "//kvpeer:PASSWORD@")


def use_every_command(url):
    with closing(RedisDatabase(url)) as store:
        store.renew(A)
        store.publish(A, KEYS, KEYS[:1])
        assert store.holders(KEYS) == [[A]] * len(KEYS)
        assert store.leased(store.sample(8)) == [A]
        store.strike([A])
        store.leave(A)
        assert store.leased([A]) == []


def test_a_server_alone_needs_the_documented_acl_and_no_less(tmp_path, program):
    with RedisServer(tmp_path, program=program) as server:
        use_every_command(server.url)
        use_every_command(as_user(ALONE_ACL, server))
        use_every_command(as_user([*ALONE_ACL, "+select"], server) + "/1")
        for command in (rule[1:] for rule in ALONE_ACL if rule.startswith("+")):
            with pytest.raises(DatabaseError, match=f"no permissions to run the '{command}'"):
                use_every_command(as_user([*ALONE_ACL, f"-{command}"], server))


@pytest.mark.slow
def test_a_cluster_spreads_the_directory_under_the_documented_acl(tmp_path, program, join):
    with redis_cluster(tmp_path, program=program) as shards:
        url = as_user(ALONE_ACL + CLUSTER_ACL, *shards)
        a, b, c = join(url, A), join(url, B, KEYS[:120]), join(shards[2].url, C, KEYS[120:])
        wait_until(lambda: sum(len(shard.entries()) for shard in shards) == len(KEYS))
        assert all(len(shard.entries()) > len(KEYS) / 5 for shard in shards)
        wait_until(lambda: ask(a) == [B, C])

        for shard in shards:
            shard.client.flushall()
        wait_until(lambda: sum(len(shard.entries()) for shard in shards) == len(KEYS))
        b.evicted(KEYS[:120])
        wait_until(lambda: ask(a) == [C])
        for node in (a, b, c):
            node.close()

        for shard in shards:
            shard.client.flushall()
        use_every_command(url)
        use_every_command(as_user([*ALONE_ACL, "+@all", "-cluster|keyslot"], *shards))
        with pytest.raises(DatabaseError, match=r"no permissions to run the 'cluster\|slots'"):
            use_every_command(as_user(ALONE_ACL, *shards))


def test_a_demoted_primary_that_stays_up_is_left_for_the_new_one(tmp_path, program, join):
    with (
        RedisServer(tmp_path, program=program) as old,
        RedisServer(tmp_path, program=program) as new,
    ):
        a, b = join(old.url, A), join(old.url, B, KEYS[:100])
        wait_until(lambda: ask(a) == [B])

        # As when a name or a service moves: open connections stay where they were.
        old.client.config_set("port", free_port())
        new.client.config_set("port", old.port)
        old.client.replicaof("127.0.0.1", old.port)

        b.stored(KEYS[100:])
        wait_until(lambda: len(new.entries()) == len(KEYS))
        wait_until(lambda: ask(a) == [B])
        wait_until(lambda: len(new.client.keys("*:lease:*")) == 2)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["demote", "kill", "freeze"])
def test_a_cluster_fails_over_from_the_node_that_the_url_names(tmp_path, program, join, fault):
    quick = ("--cluster-node-timeout", "1500", "--repl-ping-replica-period", "1")
    with redis_cluster(tmp_path, *quick, standby=True, program=program) as servers:
        old, *shards, new = servers
        url = as_user(ALONE_ACL + CLUSTER_ACL, *servers)
        a, b = join(url, A), join(url, B, KEYS[:100])
        wait_until(lambda: ask(a) == [B])
        wait_until(lambda: sum(len(server.entries()) for server in (*shards, new)) == 100)

        if fault == "demote":
            new.client.execute_command("CLUSTER", "FAILOVER")
        else:
            getattr(old, fault)()
        wait_until(lambda: new.role() == "master")

        b.stored(KEYS[100:])
        wait_until(lambda: sum(len(server.entries()) for server in (*shards, new)) == len(KEYS))
        wait_until(lambda: ask(a) == [B])
        b.evicted(KEYS)
        wait_until(lambda: not any(server.entries() for server in (*shards, new)))
        a.close()
        b.close()


@pytest.mark.slow
def test_what_replaces_a_whole_cluster_is_found_at_its_url(tmp_path, program, join):
    with RedisServer(tmp_path, program=program) as new:
        with redis_cluster(tmp_path, program=program) as (old, *_):
            a, _ = join(old.url, A), join(old.url, B, KEYS)
            wait_until(lambda: ask(a) == [B])
        new.client.config_set("port", old.port)
        wait_until(lambda: len(new.entries()) == len(KEYS))
        wait_until(lambda: ask(a) == [B])
