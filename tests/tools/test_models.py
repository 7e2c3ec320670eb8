"""The commands cover all of a node's models, or the one that is named."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvpeer.cli import app
from kvpeer.files.snapshot import Snapshot
from tests.support.command import serving
from tests.tiering.test_models import CAPACITY, KEYS, host, intact, keep, load, path, put, stored
from tiering import Layout, Tier, attach

OLD = Layout(4096, "a", fields={"model": "org/small"}).with_weights("old")
NEW, WIDE = OLD.with_weights("new"), Layout(10_000, "b", fields={"model": "wide"})
__all__ = ["keep", "path"]  # Fixtures.


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


def report(*arguments):
    done = run(*arguments, "--json")
    assert done.exit_code == 0, done.exception
    return json.loads(done.stdout)


def counts(*layouts):
    return {layout.short_id: len(KEYS) for layout in layouts}


@pytest.fixture
def full(keep, path):
    node = keep(host(path, CAPACITY)).node
    for layout in (OLD, NEW, WIDE):
        with attach(layout, path) as engine:
            put(engine, KEYS)
    return node


@pytest.fixture
def empty(keep, path):
    return keep(host(f"{path}2", CAPACITY)).node


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ([], [OLD, NEW, WIDE]),
        (["--model", "small"], [OLD, NEW]),
        (["--model", OLD.short_id], [OLD]),
        (["--namespace", WIDE.namespace], [WIDE]),
    ],
)
def test_copy_and_evict(full, empty, keep, path, flags, chosen):
    copied = report("copy", full.address, empty.address, *flags)
    assert copied["bytes"] == len(KEYS) * sum(layout.block_bytes for layout in chosen)
    assert stored(empty) == counts(*chosen)
    assert all(intact(keep(attach(each, f"{path}2")), KEYS) == len(KEYS) for each in chosen)
    assert report("evict", full.address, "--all", *flags)["evicted"] == copied["copied"]
    left = {id: count for id, count in stored(full).items() if count}
    assert left == counts(*(each for each in (OLD, NEW, WIDE) if each not in chosen))


def test_a_dump_restores_every_model_or_one(full, empty, keep, tmp_path):
    dump = tmp_path / "dump"
    assert report("copy", full.address, dump)["copied"] == 3 * len(KEYS)
    report("copy", dump, empty.address, "--model", "wide")
    assert stored(empty) == counts(WIDE)
    assert report("copy", dump, empty.address)["skipped"] == len(KEYS)
    assert empty.ranked() == full.ranked()
    address = keep(serving("--load", dump, "--capacity", "1MiB")).address
    for layout in (OLD, WIDE):
        assert load(keep(Tier(layout, CAPACITY)), KEYS, address).usable == len(KEYS)


def test_the_third_format_of_a_snapshot_opens(empty, keep, path):
    report("copy", Path(__file__).parent / "data" / "format-3.safetensors", empty.address)
    for layout in (Layout(64, "sample"), Layout(96, "other", "0", {"model": "other"})):
        assert intact(keep(attach(layout, f"{path}2")), [b"one", b"two", b"three"]) == 3


def test_keys_are_found_in_whichever_model_has_them_and_evicted_from_all(full, path, tmp_path):
    with attach(OLD, path) as engine:
        put(engine, [b"only"])
    attach(WIDE, path).close()
    (keys := tmp_path / "keys").write_text(b"only".hex())
    assert report("lookup", full.address, "--keys", keys)["held"] == 1
    report("fetch", full.address, "--keys", keys, "--out", tmp_path / "out")
    assert Snapshot(tmp_path / "out").layouts == [OLD]
    assert run("lookup", full.address, "--keys", keys, "--model", "wide").exit_code == 3
    keys.write_text(KEYS[0].hex())
    assert report("evict", full.address, "--keys", keys)["evicted"] == 3 * len(KEYS)


def test_a_mistyped_model_is_a_failure_that_lists_the_others(full):
    done = run("evict", full.address, "--all", "--model", "smal")
    assert f"'org/small' ({OLD.short_id})" in str(done.exception)
    assert stored(full) == counts(OLD, NEW, WIDE)


def test_status_has_a_row_for_each_model(full):
    rows = [" ".join(line.split()) for line in run("status", full.address).stdout.splitlines()]
    assert f"{NEW.short_id} org/small 0 4 KiB 32 KiB - -" in rows
    assert [m["name"] for m in report("status", full.address, "--model", "wide")["models"]] == [
        "wide"
    ]
