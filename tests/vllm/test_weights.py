"""Weights and adapters are known by their contents. The stand-in fails on any other weights' KV."""

import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvpeer.client.vllm_keys import VllmFlags, vllm_keys
from kvpeer.lab.vllm_host import STOCK, free_port
from p2p import inquire
from tests.support.command import run, serving, write_keys
from tests.support.waiting import wait_until
from tests.vllm.nodes import HASTY, TRUSTING, assert_idle, meet
from tests.vllm.prompts import handoff_from, loadable, prompt, pull_from
from tests.vllm.test_identity import TINY_MODEL

LORA = {"flags": {"enable_lora": True}}


@pytest.fixture(params=["PeerTier", "PeerConnector"])
def pair(request, engine, attached, tmp_path_factory):
    """Makes two engines that can reach each other's blocks."""

    def tiers(first={}, second={}):  # noqa: B006
        ports = free_port(), free_port()
        tier = {**HASTY, "peers": [f"127.0.0.1:{port}" for port in ports]}
        return [
            engine({**tier, "port": p}, **o) for p, o in zip(ports, (first, second), strict=True)
        ]

    if request.param == "PeerTier":
        yield tiers
        return
    with serving("--socket", path := tmp_path_factory.mktemp("s") / "n", "--capacity", "32MiB"):
        yield lambda first={}, second={}: [attached(path, **first), attached(path, **second)]


def passes(holder, client, held_by=None, asked_by=None):
    holder.run(tokens := prompt(4), adapter=held_by)
    return client.run(tokens, adapter=asked_by) == loadable(tokens)


def adapter(folder, value, id=1, name="a"):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_value").write_text(str(value))
    return name, id, str(folder)


ROUTES = {
    "alone": lambda node: node.update_weights(1),
    "with a reset": lambda node: (node.update_weights(1), node.reset()),
    "in a pause": lambda node: (
        node.core("pause_scheduler"),
        node.update_weights(1),
        node.core("resume_scheduler"),
    ),
    "in a sleep": lambda node: (
        node.core("sleep", 2),
        node.update_weights(1, behind_its_back=True),
        node.core("wake_up"),
    ),
    "directly, with a device reset": lambda node: (
        node.update_weights(1, behind_its_back=True),
        node.reset(pool=False),
    ),
    "directly, with a version": lambda node: (
        node.update_weights(1, behind_its_back=True),
        node.core("set_weight_version", "v2"),
    ),
}


def test_an_update_by_any_route_parts_two_engines_until_both_have_it(pair):
    a, b = pair()
    for name, update in ROUTES.items():
        a.run(old := prompt(8))
        assert b.run(old) == loadable(old), name
        update(a)
        assert a.run(old) == 0, name
        assert not passes(a, b) and not passes(b, a), name
        b.update_weights(1)
        assert passes(a, b) and passes(b, a), name
        for node in (a, b):
            node.update_weights(0)


def test_resets_sleeps_and_versions_change_nothing_by_themselves(pair):
    a, b = pair()
    a.core("set_weight_version", "mine")
    a.reset(), a.core("sleep", 1), a.core("wake_up")
    assert passes(a, b) and passes(b, a)


def test_equal_versions_and_counts_of_resets_do_not_make_weights_equal(pair):
    a, b = pair({}, {"weights": 1})
    for node in (a, b):
        node.core("set_weight_version", "v1")
        node.reset()
    assert not passes(a, b)
    a.update_weights(1)  # One that started with these weights, and one that was given them.
    assert passes(a, b) and passes(b, a)


def test_a_request_that_runs_through_an_update_leaves_nothing_behind(pair):
    options = {"flags": {"max_num_batched_tokens": 64}}
    a, b = pair(options, options)
    a.pause()
    id = a.submit(tokens := prompt(20))
    wait_until(lambda: a.step() or a.admissions(id))
    a.update_weights(1)
    a.pause(False)
    a.finish(id)
    wait_until(lambda: a.status().pool.stored == 4)  # Those of its first step.

    assert a.run(tokens) == 0
    assert b.run(tokens) <= 4 * 16  # It has the old weights, whose model the other has left.


def test_nothing_is_stored_or_summed_between_an_updates_start_and_its_finish(pair):
    a, b = pair()
    a.core("collective_rpc", "start_weight_update")
    for value in (1, 2, 3):
        a.update_weights(value)
        a.run(prompt(4))
    assert (a.status().pool.stored, a.passes_over_weights()) == (0, 1)
    a.core("collective_rpc", "finish_weight_update")
    b.update_weights(3)
    assert passes(a, b)
    a.core("collective_rpc", "has_incomplete_weight_update")  # As a health check does.
    assert passes(a, b)
    assert a.passes_over_weights() == 2


def test_answers_hash_as_prompts_do_so_that_a_chat_goes_on_hitting(engine):
    node = engine()
    node.run(tokens := prompt(4), max_tokens=40)
    assert node.run([*tokens, *[1] * 39, 5]) == 6 * 16


def test_a_revision_names_only_weights_that_cannot_be_read(engine):
    def start(revision, **options):
        return engine({**HASTY, "revision": revision}, **options)

    def pulls(holder, client):
        holder.run(tokens := prompt(4))
        return client.run(tokens, pull_from(holder.address())) == loadable(tokens)

    a, b = start("one"), start("two")
    assert pulls(a, b)
    a.scrap(), b.scrap()
    for revision, weights, are_equal in [("one", 0, True), ("two", 0, False), ("one", 1, False)]:
        a.build("tests.vllm.engine:Engine", {**HASTY, "revision": "one"}, is_readable=False)
        tier = {**HASTY, "revision": revision}
        b.build("tests.vllm.engine:Engine", tier, is_readable=False, weights=weights)
        assert pulls(a, b) == are_equal
        a.update_weights(weights)  # It could have changed those that cannot be read.
        assert not pulls(a, b)
        assert any("may have changed and kvpeer cannot read" in line for line in a.warnings())
        a.scrap(), b.scrap()


def test_weights_with_no_name_are_not_shared_and_the_log_says_why(pair):
    a, b = pair(*[{"is_readable": False}] * 2)
    assert not passes(a, b)
    assert any("packed.weight: name them with 'revision'" in line for line in a.warnings())


def test_files_that_changed_after_the_start_or_are_absent_give_way_to_live_weights(pair, tmp_path):
    folder = shutil.copytree(TINY_MODEL, tmp_path / "model")
    save_file({"weight": np.zeros(9)}, folder / "model.safetensors")  # These processes are older.
    options = {"canonical_layout": True}
    a, b = pair(options | {"flags": {"model": f"{folder}/"}}, options | {"weights": 1})
    assert not passes(a, b)
    b.update_weights(0)
    assert passes(a, b)


def test_an_adapter_that_a_server_applies_to_other_modules_is_another(pair, tmp_path):
    a, b = pair(LORA, {"flags": {"enable_lora": True, "lora_target_modules": ["o_proj"]}})
    own = adapter(tmp_path / "a", 1)
    assert passes(a, b) and not passes(a, b, own, own)


def test_an_adapter_is_known_by_its_contents(pair, tmp_path):
    a, b = pair(LORA, LORA)
    first, copy = adapter(tmp_path / "1", 1), adapter(tmp_path / "2", 1, id=2, name="copy")
    assert passes(a, b, first, copy)
    assert not passes(a, b, first, None)

    a.run(tokens := prompt(4), adapter=first)
    adapter(tmp_path / "1", 2.5)  # Workers now have the old one, or the new one.
    assert a.run(tokens, adapter=first) == 0
    a.evict_adapters()
    assert a.run(tokens, adapter=first) == 0
    assert any("adapter 'a' have changed" in line for line in a.warnings())

    a.load_adapter(first, in_place=True)
    assert not passes(a, b, first, copy)
    assert passes(a, b, first, first)
    shutil.rmtree(tmp_path / "1")  # As a trainer does once it has been loaded.
    assert passes(a, b, first, first)


@pytest.mark.parametrize("by", ["prompt", "salt"])
def test_evict_covers_every_adapter_and_window_on_every_member(pair, tmp_path, by):
    def evicted(*flags):
        status, report = run("evict", ",".join(fleet), *flags)
        assert status == 0, report
        return report["evicted"]

    a, b = pair({**LORA, "window": 32}, {**LORA, "window": 32})
    fleet, tokens = {a.address(), b.address()}, prompt(8)
    a.run(other := prompt(4), salt="stays")
    for each in (None, adapter(tmp_path / "1", 1)):
        a.run(tokens, adapter=each, salt="goes")
        assert b.run(tokens, adapter=each, salt="goes") == loadable(tokens)
    assert_idle(a, b)
    keys = vllm_keys(tokens, "goes", "", inquire(a.address()).layout, VllmFlags(with_root=True))
    flags = (
        ["--keys", write_keys(tmp_path / "keys", keys)] if by == "prompt" else ["--salt", "goes"]
    )
    assert evicted(*flags) >= 2 * 8
    assert b.run(other, salt="stays") == loadable(other)
    assert_idle(a, b)
    assert evicted("--salt", "stays") >= 4
    assert evicted("--all") == 0


@pytest.mark.parametrize("is_handoff", [False, True])
def test_a_stock_peer_is_loaded_from_only_if_trusted(engine, is_handoff):
    stock, wary, trusting = engine(STOCK), engine(), engine(TRUSTING)
    meet(trusting, stock)
    for client in (wary, trusting):
        pull = None, pull_from(stock.address())
        prefill, decode = handoff_from(stock.address()) if is_handoff else pull
        stock.run(tokens := prompt(4), prefill)
        assert client.run(tokens, decode) == (client is trusting) * loadable(tokens)
    assert "set stock_peers=true" in wary.status().failures[-1].detail
    assert_idle(wary, trusting)


@pytest.mark.parametrize("seed", range(3))
def test_no_history_gives_other_weights_kv_and_equal_weights_come_to_share(
    attached, engine, tmp_path_factory, seed
):
    """Three engines on two nodes. One of the engines is a node itself in a third of the seeds."""
    draw, folder = random.Random(seed), tmp_path_factory.mktemp("s")
    ports = free_port(), free_port()
    peers = [f"127.0.0.1:{port}" for port in ports]
    flags = ("--capacity", "32MiB", "--prefill-tokens-per-s", 1, "--peers", ",".join(peers))
    homes = [("attached_engine:AttachedEngine", folder / name) for name in "aab"]
    if seed % 3 == 2:
        homes[2] = "engine:Engine", {**HASTY, "port": ports[1], "peers": peers}
    second = ("--listen", peers[1]) if seed % 3 != 2 else ()
    prompts, adapters = (
        [prompt(4) for _ in range(3)],
        [adapter(folder / n, 1, 1 + ord(n), n) for n in "xy"],
    )

    def restart(node):
        kind, home = homes[nodes.index(node)]
        node.scrap()
        node.build(f"tests.vllm.{kind}", home, weights=draw.randrange(3), **LORA)

    def reload_adapter(node):
        node.core("remove_lora", (wanted := draw.choice(adapters))[1])
        node.load_adapter(wanted)

    changes = [
        lambda node: node.update_weights(draw.randrange(3)),
        lambda node: (
            node.update_weights(draw.randrange(3), behind_its_back=True),
            node.reset(False),
        ),
        lambda node: node.reset(pool=draw.random() < 0.5),
        lambda node: node.core("set_weight_version", draw.choice(["v1", "v2"])),
        lambda node: adapter(folder / draw.choice("xy"), draw.choice([1, 2.5, 3.25])),
        lambda node: node.load_adapter(draw.choice(adapters), in_place=True),
        lambda node: node.evict_adapters(),
        reload_adapter,
        restart,
    ]
    with (
        serving("--socket", folder / "a", "--listen", peers[0], *flags),
        serving("--socket", folder / "b", *second, *flags),
    ):
        nodes = [(engine if isinstance(h, dict) else attached)(h, **LORA) for _, h in homes]
        hits = 0
        for _ in range(40):
            draw.choice(changes)(draw.choice(nodes))
            for node in nodes:  # The stand-in checks all the KV that it is given.
                hits += node.run(draw.choice(prompts), adapter=draw.choice([None, *adapters])) > 0
        assert hits > 20

        for node in nodes:
            node.update_weights(1)
            node.load_adapter(adapters[0], in_place=True)
        for holder, client in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
            for used in (None, adapters[0]):
                wait_until(lambda h=holder, c=client, u=used: passes(h, c, u, u))
        assert len({inquire(address).layout.weights for address in peers}) == 1
