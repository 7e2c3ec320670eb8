"""A program written against a release keeps working, and so does a node that still runs it."""

import json
import shutil

import pytest
import transformers

from tests.release.surface import breaks
from tests.release.trees import RemoteError, Tree
from tests.support.command import serving
from tests.support.waiting import wait_until

PROMPT = list(range(200))  # 50 of the program's blocks.


@pytest.fixture(params=["release_serves", "today_serves"])
def pair(request, programs):
    yield programs if request.param == "release_serves" else programs[::-1]
    for program in programs:
        program.stop()


def unstalled(attempt):
    """With the default timeouts, a pause of the test machine rightly ends a load."""

    def ending():
        result = attempt()
        return result["reason"] not in ("stalled", "peer_down") and result

    return wait_until(ending)


@pytest.mark.slow
def test_names_and_signatures_and_settings_are_kept(programs):
    old, new = programs
    paths = old.paths()
    assert {"tiering:Tier", "tiering.tier:Tier", "p2p.core.settings:Settings"} < set(paths)
    facts = old.names(paths)
    assert facts["p2p:Settings()"]["defaults"]["verify"] == "True"
    assert breaks(facts, new.names(paths)) == []


@pytest.mark.parametrize("kind", ["flags", "status_fields", "metrics"])
def test_what_operators_use_is_kept(programs, kind):
    assert breaks(*(getattr(program, kind)() for program in programs)) == []


def test_a_pull(pair):
    server, client = pair
    address = server.start()
    client.start()
    server.put(PROMPT[:160])

    found = unstalled(lambda: client.lookup(PROMPT, address))
    assert found["hits"] == [True] * 40 + [False] * 10
    part = unstalled(lambda: client.pull(PROMPT, address))
    assert part == {"reason": "miss", "usable": 40, "right": 40}
    server.put(PROMPT)
    whole = unstalled(lambda: client.pull(PROMPT, address))
    assert whole == {"reason": "complete", "usable": 50, "right": 50}


def test_a_handoff(pair):
    producer, consumer = pair
    producer.start()
    consumer.start()

    claimed = unstalled(lambda: consumer.claim(PROMPT, producer.offer(PROMPT)))
    assert claimed == {"reason": "complete", "usable": 50, "right": 50}
    wait_until(lambda: producer.status()["pool"]["pinned"] == 0)
    assert consumer.status()["counts"]["blocks_received"] >= 50


def test_status_and_inquire(pair):
    server, client = pair
    address = server.start()
    server.put(PROMPT)

    info = client.inquire(address)
    assert info["same_model"]
    assert (info["status"]["address"], info["status"]["pool"]["stored"]) == (address, 50)
    code, text = client.command("status", address)
    assert code == 0
    assert address in text


def test_the_commands_json_and_a_released_snapshot(programs, tmp_path):
    old, new = programs
    address, keys, snapshot = old.start(), str(tmp_path / "keys"), str(tmp_path / "old")
    (tmp_path / "keys").write_text("\n".join(old.put(PROMPT)))

    def fields(program, *arguments):
        code, text = program.command(*arguments, "--json", "--stall-timeout-s", "60")
        assert code == 0, text
        return dict(_fields(arguments[0], json.loads(text)))

    fetch = ["fetch", address, "--keys", keys, "--out"]
    assert breaks(fields(old, *fetch, snapshot), fields(new, *fetch, f"{tmp_path}/new")) == []
    for arguments in [("status", address), ("lookup", address, "--keys", snapshot)]:
        assert breaks(fields(old, *arguments), fields(new, *arguments)) == []

    with serving("--load", snapshot) as served:
        old.start()
        whole = unstalled(lambda: old.pull(PROMPT, served.address))
    assert whole == {"reason": "complete", "usable": 50, "right": 50}
    old.stop()


def _fields(path, value):
    yield path, True
    # A node's tables are as private as the code that keeps them.
    if isinstance(value, dict) and not path.endswith(".tables"):
        for name, inner in value.items():
            yield from _fields(f"{path}.{name}", inner)


@pytest.mark.long
def test_a_prompt_cache_shares_its_kv(pair, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=2, head_dim=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    server, client = pair
    address = server.start_prompt_cache(str(tmp_path))
    client.start_prompt_cache(str(tmp_path))
    kv = server.save(PROMPT)

    restored = unstalled(lambda: client.restore(PROMPT, address))
    assert restored == {"reason": "complete", "tokens": 192, "kv": kv}


def test_a_process_that_imports_other_code_than_its_tree_fails(tmp_path):
    refusal = pytest.raises(RemoteError, match=f"and not from {tmp_path}")
    with Tree(tmp_path).process("surface:Surface") as process, refusal:
        process.metrics()


@pytest.mark.long
def test_each_kind_of_break_is_noticed(release, programs, tmp_path):
    edits = [
        ("tiering/tier.py", "def match(", "def matches(", "tiering:Tier.match"),
        ("tiering/tier.py", "peer: str)", "address: str)", "tiering:Tier.lookup"),
        ("tiering/tier.py", "def clear(self", "def clear(self, how", "tiering:Tier.clear"),
        ("tiering/tier.py", "self.num_slots", "self._slots", "tiering:Tier.num_slots"),
        ("tiering/results.py", "fetched:", "moved:", "tiering.results:LoadResult.fetched"),
        ("tiering/staging.py", "HEAD_MAJOR", "BY_HEAD", "tiering.staging:HEAD_MAJOR"),
        ("p2p/core/reasons.py", '"corrupt"', '"damaged"', "p2p:Reason.CORRUPT"),
        ("p2p/core/settings.py", "= 0.75", "= 0.5", "p2p:Settings()"),
        ("p2p/core/status.py", "is_stock:", "stock:", "status.peers[].is_stock"),
        ("tiering/metrics.py", "kvpeer_pool_slots", "kvpeer_slots", "kvpeer_pool_slots"),
        ("tools/kvpeer/cli.py", "app.command()(doctor)", "", "kvpeer doctor --listen"),
    ]
    shutil.copytree(release.root, tmp_path, dirs_exist_ok=True)
    for file, before, after, _ in edits:
        (tmp_path / file).write_text((tmp_path / file).read_text().replace(before, after))
    paths = [path for path in programs[0].paths() if "transformers" not in path]  # It is slow.

    def facts(process):
        return process.names(paths) | process.flags() | process.status_fields() | process.metrics()

    with Tree(tmp_path).process("surface:Surface") as edited:
        noticed = {line.partition(": was")[0] for line in breaks(facts(programs[0]), facts(edited))}
    assert {edit[-1] for edit in edits} <= noticed
