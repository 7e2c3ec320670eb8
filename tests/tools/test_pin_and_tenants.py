"""`pin`, `unpin` and `evict --salt`, against real nodes with default settings."""

from pathlib import Path

import pytest

from tests.support.caches import BLOCK_BYTES, host, intact, load, put
from tests.support.command import kvpeer, run, write_keys
from tests.support.handoff import prompt
from tiering import Layout, Model, attach
from tiering.moving import admin

pytestmark = pytest.mark.slow  # Each test runs several commands.

A, B = prompt("a"), prompt("b")


def pins(tier):
    found = (pin for model in tier.status().models for pin in model.pins)
    return sorted((bytes.fromhex(pin.last_key), pin.blocks) for pin in found)


def test_a_pin_survives_pressure_a_restart_an_evacuation_and_a_dump(
    node, heir_and_leaver, tmp_path
):
    disk = {"disk": tmp_path / "disk", "disk_capacity": 32 * BLOCK_BYTES}
    keys, (heir, leaving), restored = (
        write_keys(tmp_path / "keys", A),
        heir_and_leaver(32),
        node(32),
    )
    with node(32, **disk) as tier:
        put(tier, A)
        assert run("pin", tier.address, "--keys", keys)[1]["pinned"] == 8
        assert [put(tier, prompt(number, 100)) for number in range(3)] == [24] * 3
        assert (intact(tier, A), tier.status().pool.pinned) == (8, 0)
    with node(32, **disk, **leaving) as tier:
        put(tier, prompt("more", 100))
        assert pins(tier) == [(A[-1], 8)]
    put(heir, prompt("yet more", 100))
    assert (pins(heir), intact(heir, A)) == ([(A[-1], 8)], 8)
    assert A[-1].hex() in kvpeer("status", heir.address).stdout

    assert run("copy", heir.address, tmp_path / "dump")[0] == 0
    assert run("copy", tmp_path / "dump", restored.address)[0] == 0
    assert pins(restored) == [(A[-1], 8)]

    with node(32, **disk) as tier:
        assert run("unpin", tier.address, "--all")[1]["unpinned"] == 8
    assert pins(node(32, **disk)) == []


def test_status_lists_the_pins_that_replaced_as_many_others(node, tmp_path):
    tier, source = node(48), node(48)
    for holder, keys in [(tier, A), (source, B)]:
        put(holder, keys)
        run("pin", holder.address, "--keys", write_keys(tmp_path / "keys", keys))
    assert pins(tier) == [(A[-1], 8)]
    tier.clear()
    run("copy", source.address, tier.address)
    assert pins(tier) == [(B[-1], 8)]


def test_pins_share_their_heads_and_keep_within_their_share(node, tmp_path):
    def ask(verb, keys):
        return run(verb, tier.address, "--keys", write_keys(tmp_path / "keys", keys))

    tier, fork = node(48), A[:4] + B[:2]
    for keys in (A, fork, prompt("c")):
        put(tier, keys)
    assert [ask("pin", keys)[0] for keys in (A, fork, A)] == [0, 0, 0]
    status, problem = ask("pin", prompt("c"))
    assert (status, "would have 18 pinned blocks, and may have 12" in problem) == (1, True)
    status, problem = ask("pin", prompt("absent"))
    assert (status, "8 of the blocks are on no member" in problem) == (1, True)
    assert pins(tier) == [(A[-1], 8), (B[1], 6)]

    assert ask("unpin", A[-1:])[1]["unpinned"] == 4
    assert (put(tier, prompt("flood", 48)), intact(tier, A), intact(tier, fork)) == (42, 4, 6)
    assert ask("evict", A[:1])[1]["evicted"] == 6
    assert (pins(tier), put(tier, prompt("all of it", 48))) == ([], 48)


def test_a_tenant_goes_from_every_model_member_and_file_and_no_other_does(node, tmp_path):
    old, new = (Model(name, BLOCK_BYTES, 1) for name in ("old", "new"))
    gone, stays = old.keys(range(8), "acme"), old.keys(range(8), "other")
    disk = {"disk": tmp_path / "disk", "disk_capacity": "1MiB"}
    with (
        host(tmp_path / "s", 64 * BLOCK_BYTES, **disk) as server,
        attach(old, tmp_path / "s") as engine,
        attach(new, tmp_path / "s") as newer,
    ):
        put(engine, gone), put(engine, stays), put(newer, new.keys(range(8), "acme")[:5])
        assert server.node.flush(60)
        reader = node(16, old.layout)  # It is told no salt, and keeps only a tail.
        assert load(reader, list(gone[6:]), engine.address).usable == 2

        status, report = run("evict", f"{reader.address},{engine.address}", "--salt", "acme")
        assert (status, report["nodes"]) == (0, {engine.address: 13, reader.address: 2})
        assert (load(engine, gone).usable, load(engine, stays).usable) == (0, 8)
    blocks = (tmp_path / "disk" / f"kvpeer-blocks-{BLOCK_BYTES}").read_bytes()
    rows = [blocks[at : at + BLOCK_BYTES] for at in range(0, len(blocks), BLOCK_BYTES)]
    assert sum(any(row) for row in rows) == 8
    assert not any(b"other" in path.read_bytes() for path in (tmp_path / "disk").iterdir())


def test_a_prompt_with_more_blocks_than_a_reply_lists_goes_whole(node, tmp_path, monkeypatch):
    monkeypatch.setattr(admin, "MAX_ENTRIES", 3)
    heads, tails = node(16), node(16)
    put(heads, A)
    tails.put(A + B, [bytes(BLOCK_BYTES)] * 8, start=8)
    keys = write_keys(tmp_path / "keys", A[:1])
    assert run("evict", f"{tails.address},{heads.address}", "--keys", keys)[1]["evicted"] == 16


def test_the_third_format_of_snapshot_restores_with_its_pins_and_tenants(node):
    sample = Path(__file__).parent / "data" / "format-3.safetensors"
    tier = node(16, Layout(64, "sample"))
    assert run("copy", sample, tier.address, "--model", tier.layout.short_id)[1]["copied"] == 3
    assert pins(tier) == [(b"two", 2)]
    assert all(0 < entry.computed_at <= entry.used_at for entry in tier.client.node.ranked())
    assert run("evict", tier.address, "--salt", "acme")[1]["evicted"] == 3


def test_a_tenants_blocks_that_an_offer_stored_are_evicted_by_its_salt(node):
    model = Model("m", block_bytes=BLOCK_BYTES, block_tokens=16)
    tier, keys = node(8, model.layout), model.keys(range(64), "acme")
    with tier.offer() as offer:
        assert offer.add(keys, [bytes(BLOCK_BYTES)] * 4) == 4
    kvpeer("evict", tier.address, "--salt", "acme")
    assert tier.match(keys) == 0
