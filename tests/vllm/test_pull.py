"""Pulls between PeerTiers, under vLLM's real scheduler."""

import pytest

from kvpeer.lab.vllm_host import PEER_TIER, free_port
from tests.support.waiting import wait_until
from tests.vllm.nodes import HASTY, NodeError, assert_idle, meet
from tests.vllm.prompts import BLOCK_TOKENS, blocks, loadable, prompt, pull_from


def reasons(node):
    return {reason: count for reason, count in node.status().loads.items() if count}


def wait_for_searches(node, count):
    def have_ended():
        tables = node.status().tables
        return tables["loads"] == count and not tables["probes"]

    wait_until(have_ended)


def test_the_first_pull_from_a_new_peer_hits(engine):
    server, client = engine(), engine()
    server.run(tokens := prompt(100))
    keys = server.keys(tokens)
    assert not any(server.demanded(keys))

    assert client.run(tokens, pull_from(server.address())) == loadable(tokens)
    assert reasons(client) == {"complete": 1}
    assert all(server.demanded(keys))
    assert_idle(server, client)


def test_a_wrong_block_would_be_noticed(engine):
    server, client = engine(), engine()
    server.run(tokens := prompt(4))
    server.spoil_pool()
    with pytest.raises(NodeError, match="wrong KV"):
        client.run(tokens, pull_from(server.address()))
    client.forgive_crash()


def test_a_partial_hit_loads_the_prefix_and_a_miss_loads_nothing(engine):
    server, client = engine(), engine()
    server.run(start := blocks(20))

    assert client.run(start + prompt(20), pull_from(server.address())) == len(start)
    assert client.run(prompt(20), pull_from(server.address())) == 0
    assert [(len(job.keys), job.success) for job in client.loads()] == [(20, True)]
    assert_idle(server, client)


def test_a_peer_is_not_asked_first_for_as_long_as_its_hints_hold(engine):
    server, client = engine(), engine()
    for held in (20, 10, 10):
        server.run(start := blocks(held))
        assert client.run(start + prompt(20 - held), pull_from(server.address())) == len(start)

    jobs = [(len(job.keys), job.arrived) for job in client.loads()]
    assert jobs == [(20, 20), (20, 10), (10, 10)]
    assert_idle(server, client)


def test_only_the_blocks_that_the_client_lacks_are_pulled(engine):
    server, client = engine(), engine()
    server.run(tokens := prompt(30))
    client.run(tokens[: 10 * BLOCK_TOKENS])

    assert client.run(tokens, pull_from(server.address())) == loadable(tokens)
    assert [job.keys for job in client.loads()] == [client.keys(tokens)[10:]]


def test_a_prompt_larger_than_the_pool_loads_what_fits(engine):
    server, client = engine(), engine(pool_blocks=16)
    server.run(tokens := prompt(40))

    assert client.run(tokens, pull_from(server.address())) == 16 * BLOCK_TOKENS
    assert_idle(server, client)


@pytest.mark.parametrize("held", [40, 25], ids=["whole", "part"])
def test_a_sliding_window_group_loads_only_its_window(engine, held):
    server, client = engine(window=64), engine(window=64)
    tokens = prompt(40)
    server.run([*tokens[: held * BLOCK_TOKENS], 3])

    assert client.run(tokens, pull_from(server.address())) == held * BLOCK_TOKENS
    groups = [key[-1] for job in client.loads() for key in job.keys]
    assert (groups.count(0), groups.count(1)) == (held, 4)
    assert_idle(server, client)


def test_a_peer_that_is_not_there_costs_a_recompute(engine):
    client = engine()
    assert client.run(prompt(8), pull_from(f"127.0.0.1:{free_port()}")) == 0
    assert reasons(client) == {"unreachable": 1}
    assert_idle(client)


def test_a_peer_with_other_blocks_is_a_miss_by_name(engine):
    server, client = engine(window=64), engine()
    server.run(tokens := prompt(8))

    assert client.run(tokens, pull_from(server.address())) == 0
    assert reasons(client) == {"miss": 1}
    assert "kv_cache_groups" in client.status().peers[0].detail


def test_a_request_does_not_go_back_to_a_peer_that_failed_it(engine):
    server, client = engine(), engine(HASTY)
    meet(server, client)
    server.run(tokens := prompt(20))
    client.freeze_before_next_load(server.pid)

    assert client.run(tokens, pull_from(server.address())) == 0
    [failed] = [job for job in client.loads() if len(job.keys) == 20]
    assert (failed.arrived, failed.is_deferred) == (0, True)
    assert client.status().failures[-1].reason == "stalled"

    server.thaw()
    meet(server, client)
    assert_idle(server, client)


@pytest.mark.patient
def test_a_second_holder_finishes_the_load_into_fresh_slots(engine):
    first, second = engine(), engine()
    fleet = {"peers": [first.address(), second.address()], "drain_timeout_s": 600}
    client = engine({**HASTY, **fleet, "stall_timeout_s": 3})
    first.run(tokens := prompt(20))
    second.run(tokens)
    client.freeze_before_next_load(first.pid)
    second.freeze()  # So that it cannot be the first to answer.
    id = client.submit(tokens, pull_from(first.address()))
    wait_until(client.loads)
    second.thaw()

    assert client.finish(id) == [loadable(tokens)]
    failed, retried = client.loads()
    assert (failed.success, failed.is_deferred, retried.success) == (False, True, True)
    assert len(retried.keys) == 20 - failed.arrived
    assert not set(failed.slots) & set(retried.slots)
    assert client.slots_in_use() == client.status().pool.quarantined == len(retried.keys)

    first.thaw()
    assert_idle(first, second, client)


def test_peers_share_a_prefix_without_any_parameters(engine):
    stranger, holder = engine(), engine()
    client = engine({**HASTY, "peers": [stranger.address(), holder.address()]})
    holder.run(start := blocks(20))

    assert client.run(start + prompt(5)) == len(start)
    assert client.run(prompt(5)) == 0
    assert_idle(stranger, holder, client)


@pytest.mark.patient
def test_an_abort_during_the_lookup_loads_nothing(engine):
    server, client = engine(), engine()
    server.run(tokens := prompt(20))
    server.freeze()
    id = client.submit(tokens, pull_from(server.address()))
    wait_until(lambda: client.status().tables["loads"])

    client.abort(id)
    assert client.finish(id) == []
    server.thaw()
    assert_idle(server, client)
    assert client.loads() == []


@pytest.mark.patient
def test_an_abort_during_the_load_holds_its_slots_until_the_server_answers(engine):
    server, client = engine(), engine({**HASTY, "drain_timeout_s": 600})
    server.run(tokens := prompt(20))
    client.freeze_before_next_load(server.pid)
    id = client.submit(tokens, pull_from(server.address()))
    wait_until(client.loads)

    client.abort(id)
    assert client.finish(id) == []
    wait_until(lambda: client.loads()[0].arrived is not None)
    assert client.slots_in_use() == 20

    server.thaw()
    assert_idle(server, client)
    assert client.status().counts.get("fences", 0) == 0
    assert client.run(tokens, pull_from(server.address())) == loadable(tokens)


def test_a_preempted_request_resumes_with_the_right_kv(engine):
    # The device holds both prompts, but not both answers. The pool holds one prompt.
    server, client = engine(), engine(device_blocks=48, pool_blocks=24)
    prompts = [prompt(20), prompt(20)]
    for tokens in prompts:
        server.run(tokens)
    ids = [client.submit(tokens, pull_from(server.address()), max_tokens=200) for tokens in prompts]

    admissions = [client.finish(id) for id in ids]
    assert any(len(cached) > 1 and cached[-1] > 0 for cached in admissions), admissions
    assert admissions[0][0] == loadable(prompts[0])
    assert_idle(server, client)


@pytest.mark.patient
def test_a_cache_reset_during_a_load_fences_it_and_the_request_goes_on(engine):
    server, client = engine(), engine(HASTY)
    server.run(tokens := prompt(20))
    client.freeze_before_next_load(server.pid)
    id = client.submit(tokens, pull_from(server.address()))
    wait_until(client.loads)

    assert client.reset()
    assert client.loads()[0].arrived == 0
    assert client.status().counts["fences"] == 1
    server.thaw()
    assert client.finish(id) == [loadable(tokens)]
    assert_idle(server, client)


@pytest.mark.patient
def test_a_load_whose_server_has_lost_blocks_since_the_lookup_keeps_the_rest(engine):
    server, client = engine(HASTY), engine()
    server.run(tokens := prompt(20))
    client.pause()
    id = client.submit(tokens, pull_from(server.address()))
    client.step()
    wait_for_searches(client, 1)

    assert server.reset()
    server.run(prompt(20))  # Into the same slots.
    server.run(tokens[: 8 * BLOCK_TOKENS])
    client.pause(False)
    assert client.finish(id) == [8 * BLOCK_TOKENS]
    assert [(len(job.keys), job.arrived, job.success) for job in client.loads()] == [(20, 8, False)]
    assert_idle(server, client)


@pytest.mark.parametrize("is_trusted", [False, True], ids=["searching", "fetching"])
def test_a_server_that_is_busy_for_2_s_is_waited_for_when_recomputing_takes_10_s(
    engine, is_trusted
):
    server, client = engine(PEER_TIER), engine({**PEER_TIER, "prefill_tokens_per_s": 640})
    meet(server, client)
    if not is_trusted:
        client.run(prompt(20), pull_from(server.address()))
    server.run(tokens := prompt(400))
    before = reasons(client)
    server.hold_lock(2)

    assert client.run(tokens, pull_from(server.address())) == 6400
    assert reasons(client) == {**before, "complete": before["complete"] + 1}


def test_a_busy_server_is_not_waited_for_when_recomputing_is_quicker(engine):
    server, client = engine(PEER_TIER), engine({**PEER_TIER, "prefill_tokens_per_s": 640})
    meet(server, client)
    server.run(tokens := prompt(20))
    server.hold_lock(4)

    assert client.run(tokens, pull_from(server.address())) == 0
    assert client.status().failures[-1].reason == "too_slow"


@pytest.mark.patient
def test_an_answer_that_comes_in_the_middle_of_a_step_is_used(engine):
    server, client = engine(), engine()
    server.run(tokens := prompt(20))
    server.freeze()
    id = client.submit(tokens, pull_from(server.address()))
    wait_until(lambda: client.status().tables["loads"])
    client.thaw_before_next_store(server.pid)
    client.run(prompt(2))

    assert client.finish(id) == [loadable(tokens)]
    assert_idle(server, client)


def test_32_loads_at_once_all_complete(engine):
    server, client = (engine(HASTY, device_blocks=2048, pool_blocks=2048) for _ in range(2))
    meet(server, client)
    before = reasons(client)
    prompts = [prompt(48) for _ in range(32)]
    for tokens in prompts:
        server.run(tokens)
    client.pause()
    ids = [client.submit(tokens, pull_from(server.address())) for tokens in prompts]
    client.pause(False)

    assert [client.finish(id) for id in ids] == [[48 * BLOCK_TOKENS]] * 32
    assert reasons(client) == {**before, "complete": before["complete"] + 32}
    assert_idle(server, client)


@pytest.mark.parametrize("is_known", [False, True], ids=["searched", "trusted"])
@pytest.mark.patient
def test_loads_that_do_not_fit_the_pool_together_take_turns(engine, is_known):
    server, client = engine(pool_blocks=1024), engine(device_blocks=1024, pool_blocks=64)
    if is_known:
        meet(server, client)
    prompts = [prompt(20) for _ in range(24)]
    for tokens in prompts:
        server.run(tokens)
    client.pause()
    ids = [client.submit(tokens, pull_from(server.address())) for tokens in prompts]
    client.pause(False)

    assert [client.finish(id) for id in ids] == [[20 * BLOCK_TOKENS]] * 24
    assert list(reasons(client)) == ["complete"]
    assert_idle(server, client)


@pytest.mark.patient
def test_two_requests_for_one_prefix_load_it_once(engine):
    server, client = engine(), engine()
    server.run(start := blocks(20))
    client.pause()
    ids = [client.submit(start + prompt(1), pull_from(server.address())) for _ in range(2)]
    client.pause(False)

    assert [client.finish(id) for id in ids] == [[len(start)]] * 2
    assert sum(len(job.keys) for job in client.loads()) == 20
    assert_idle(server, client)


@pytest.mark.patient
def test_a_request_takes_over_the_load_of_one_that_is_aborted(engine):
    server, client = engine(), engine()
    server.run(start := blocks(20))
    client.pause()
    first, second = (client.submit(start + prompt(1), pull_from(server.address())) for _ in "12")
    client.step()
    wait_for_searches(client, 2)
    client.freeze_before_next_load(server.pid)
    client.pause(False)
    wait_until(client.loads)
    client.abort(first)
    wait_until(lambda: client.loads()[0].arrived is not None)
    server.thaw()

    assert client.finish(second) == [len(start)]
    assert_idle(server, client)
