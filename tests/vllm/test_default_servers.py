"""Real `vllm serve` processes whose tiers have only an address and `peers`. Two run at a time."""

import json
import random
import re
from contextlib import contextmanager

import pytest

from kvpeer.lab.vllm_host import PEER_TIER, free_port
from p2p import inquire
from tests.support.waiting import wait_until
from tests.vllm.servers import START_LIMIT_S, Server

pytestmark = [pytest.mark.long, pytest.mark.timeout(2 * START_LIMIT_S + 180)]

RESET = "/reset_prefix_cache?reset_external=true"
LINEAR_ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100000}}

_random = random.Random(1)


@pytest.fixture(scope="module")
def start(vllm_variables, tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("servers"), (free_port(), free_port())
    variables = {**vllm_variables, "VLLM_SERVER_DEV_MODE": "1"}  # For the reset and sleep routes.

    @contextmanager
    def start(index, *flags):
        tier = {**PEER_TIER, "host": "127.0.0.1", "port": ports[index]}
        tier["peers"] = [f"127.0.0.1:{port}" for port in ports]
        server = Server(tier, variables, folder / f"{index}-{len(flags)}.log", flags)
        try:
            yield server
        finally:
            server.kill()

    return start


@pytest.fixture(scope="module")
def first(start):
    with start(0) as server:
        yield server


def story():
    days = (f"On day {day} we walked {_random.randrange(2, 30)} miles." for day in range(1, 16))
    return f"Trip {_random.randrange(10**6)}. {' '.join(days)} Looking back, I think that"


def stated(server):
    return inquire(server.address).layout.fields["weight_version"]


def shares(server, client):
    text, _ = server.complete(prompt := story())
    again, cached = client.complete(prompt)
    assert again == text
    return cached > 0


def test_equal_servers_share_until_the_weights_of_one_may_have_changed(start, first):
    with start(1) as second:
        for server in (first, second):
            server.wait_until_ready()
        wait_until(lambda: shares(first, second), timeout_s=90)  # CI's machine may pause.
        checkpoint = inquire(first.address).layout.fields["checkpoint"]
        assert re.fullmatch("commit [0-9a-f]{40}", checkpoint)
        assert "cannot reach vLLM" not in first.log()

        wait_until(lambda: first.metric("vllm:kv_cache_usage_perc") == 0)
        first.post(RESET)
        assert not shares(second, first)
        assert stated(first) == "default+resets:1"
        second.post("/sleep")
        wait_until(lambda: stated(second) == "default+sleeps:1")
        second.post("/wake_up")
        assert "weight_version is 'default+sleeps:1'" in second.log()

        for server in (first, second):
            server.post("/pause")
            server.post("/update_weight_version", new_version="v1")
            wait_until(lambda server=server: stated(server) == "v1")  # With no step taken.
            server.post("/resume")
        wait_until(lambda: shares(second, first), timeout_s=90)


def test_a_server_with_another_rope_is_refused_and_gives_its_own_text(start, first):
    with start(1, "--hf-overrides", json.dumps(LINEAR_ROPE)) as other:
        for server in (first, other):
            server.wait_until_ready()
            server.post("/update_weight_version", new_version="v2")
            server.post("/pause")
            server.post("/resume")
        prompt = story()
        own_text, _ = other.complete(prompt, cache_salt="alone")
        text, _ = first.complete(prompt)

        assert other.complete(prompt) == (own_text, 0)
        assert own_text != text
        ours, theirs = (inquire(server.address).layout for server in (first, other))
        assert list(ours.differences(theirs)) == ["config.rope_parameters"]
        wait_until(lambda: re.search("config.rope_parameters is .*linear.* here", other.log()))
