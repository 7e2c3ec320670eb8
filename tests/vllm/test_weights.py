"""Weights that change in place. The stand-in model fails any request that reads their old KV."""

import pytest

from kvpeer.lab.vllm_host import free_port
from p2p import inquire
from tests.support.waiting import wait_until
from tests.vllm.nodes import FIXED, HASTY, assert_idle
from tests.vllm.prompts import loadable, prompt


@pytest.fixture
def pair(engine):
    """Two engines that list each other, and the prompt that both hold."""

    def make(tier=HASTY):
        ports = free_port(), free_port()
        peers = [f"127.0.0.1:{port}" for port in ports]
        a, b = (engine({**tier, "port": port, "peers": peers}) for port in ports)
        a.run(tokens := prompt(20))
        assert b.run(tokens) == loadable(tokens)
        return a, b, tokens

    return make


def stated(node):
    return inquire(node.address()).layout.fields["weight_version"]


def passes(server, client):
    server.run(tokens := prompt(4))
    return client.run(tokens) == loadable(tokens)


def assert_apart(a, b):
    assert not passes(a, b)
    assert not passes(b, a)


def assert_sharing(a, b):
    wait_until(lambda: passes(a, b), timeout_s=5)  # Sooner than a refusal would be forgotten.
    assert passes(b, a)


def update(node, *steps):
    node.update_weights()
    for step in steps:
        assert node.reset() if step == "reset" else not node.core("set_weight_version", step)


@pytest.mark.parametrize(
    ("steps", "shown"),
    [(["reset"], "default+resets:1"), (["v1", "reset"], "v1"), (["reset", "v1"], "v1")],
    ids=["no_version", "version_first", "reset_first"],
)
def test_nothing_passes_until_both_are_updated_and_then_they_share(pair, steps, shown):
    a, b, tokens = pair()
    update(a, *steps)
    assert a.run(tokens) == 0
    assert_apart(a, b)
    assert stated(a) == shown
    assert any(f"weight_version is '{shown}'" in line for line in a.warnings())
    assert f"weight_version is 'default' here and '{shown}' there" in b.status().peers[0].detail

    update(b, *steps)
    assert b.run(tokens) == loadable(tokens)
    assert_sharing(a, b)
    assert_idle(a, b)


@pytest.mark.patient
def test_an_idle_engine_never_serves_its_old_kv_under_a_new_version(pair):
    a, b, tokens = pair()
    a.pause()
    update(a, "v1")
    update(b, "v1", "reset")

    assert b.run(tokens) == 0
    assert stated(a).startswith("v1 over older KV")
    assert any("shares nothing until its cache is reset" in line for line in a.warnings())
    a.pause(False)
    assert a.reset()
    assert a.run(tokens) == loadable(tokens)


def test_requests_between_the_reset_and_the_version_call_for_another_reset(pair):
    a, b, tokens = pair()
    for node in (a, b):
        assert node.reset()
        node.run(tokens)
        update(node, "v1")
    assert_apart(a, b)

    assert a.reset() and b.reset()
    assert_sharing(a, b)


def test_a_reset_that_running_requests_outlive_is_not_counted(pair):
    a, b, _ = pair()
    id = a.submit(prompt(4), max_tokens=7000)
    wait_until(lambda: a.admissions(id))
    assert not a.reset(preempt=False)
    assert b.reset()
    a.abort(id)
    assert_apart(a, b)

    assert a.reset()
    assert_sharing(a, b)


def sleep(node, **options):
    node.core("sleep", **options)
    if not options:
        wait_until(lambda: "sleeps" in stated(node))
    node.core("wake_up")


def test_a_node_that_slept_is_not_taken_for_one_that_was_updated(pair):
    a, b, _ = pair()
    sleep(a)
    b.core("pause_scheduler")
    b.update_weights()
    b.core("resume_scheduler")

    assert (stated(a), stated(b)) == ("default+sleeps:1", "default+resets:1")
    assert_apart(a, b)


def test_a_stranded_node_is_brought_back_and_goes_on_counting(pair):
    a, b, _ = pair()
    assert b.reset() and b.reset()
    for _ in range(2):  # The second time, vLLM's version already has that value.
        sleep(a)
        assert_apart(a, b)
        a.core("set_weight_version", stated(b))
        assert a.reset()
        assert_sharing(a, b)

    update(a, "reset")
    assert_apart(a, b)
    update(b, "reset")
    assert_sharing(a, b)


def test_with_a_version_a_reset_is_no_change(pair):
    a, b, _ = pair()
    for node in (a, b):
        update(node, "v1", "reset")
    assert a.reset()
    sleep(b, level=2)

    assert_sharing(a, b)


def test_fixed_weights_outlast_resets_and_sleep_but_not_a_version(pair):
    a, b, tokens = pair(FIXED)
    assert a.reset()
    sleep(a, level=1)
    assert a.run(tokens) == loadable(tokens)

    update(a, "v1", "reset")
    assert_apart(a, b)
