import json
from collections import Counter

import pytest

from kvpeer.console import BadInput
from kvpeer.replay import fleet, routing
from kvpeer.replay.trace import MAX_REQUEST_BLOCKS, read_trace
from tests.support.command import kvpeer

CLEAN = '{"timestamp": 0, "hash_ids": [0, 1]}\n{"timestamp": 5, "hash_ids": [0, 2, 3]}\n'


def conversations(count, turns):
    """Interleaved chats behind a one-block system prompt. Each turn adds four blocks."""
    return [
        [0, *range(1000 * chat, 1000 * chat + 4 * turn)]
        for turn in range(1, turns + 1)
        for chat in range(1, count + 1)
    ]


def write_trace(folder, requests):
    path = folder / "trace.jsonl"
    path.write_text("".join(json.dumps({"hash_ids": ids}) + "\n" for ids in requests))
    return path


def serve(requests, route, blocks_per_node):
    requests = [list(map(str, request)) for request in requests]
    return fleet.serve_trace(
        requests, route, blocks_per_node, with_peers=True, progress=lambda count: None
    )


def test_peers_recover_what_round_robin_loses(tmp_path):
    trace = write_trace(tmp_path, conversations(3, turns=3))
    plot = tmp_path / "hits.svg"
    done = kvpeer(
        "replay", trace, "--nodes", 2, "--blocks-per-node", 10**12, "--json", "--plot", plot
    )
    assert done.returncode == 0, done.stderr
    # Turns have 5, 9 and 13 blocks, and each lands on the other node than the one before.
    assert json.loads(done.stdout) == {
        "requests": 9,
        "blocks": 81,
        "nodes": 2,
        "blocks_per_node": 10**12,
        "route": "round-robin",
        "local_hit_ratio": (1 + 3 * 1 + 3 * 5) / 81,
        "hit_ratio": (2 + 3 * 5 + 3 * 9) / 81,
        "fetched_blocks": 1 + 3 * 4 + 3 * 4,
        "failed_loads": 0,
        "wrong_blocks": 0,
    }
    assert "With peers: 9 of 9 requests" in done.stderr
    assert "With peers: 54.3%" in plot.read_text()


def test_affinity_and_a_limit_in_the_table(tmp_path):
    trace = write_trace(tmp_path, conversations(3, turns=3))
    flags = ["--nodes", 2, "--blocks-per-node", 100, "--route", "affinity", "--limit", 6]
    done = kvpeer("replay", trace, *flags)
    assert done.returncode == 0, done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[0].startswith("6 requests and 42 blocks")
    assert {"Alone 38.1% 26", "With peers 40.5% 25"} <= set(lines)


def test_pools_evict_and_take_only_the_start_of_a_request_that_is_too_long():
    long = range(10, 20)
    tally = serve([[1, 2], [], long, [1, 2], long], [0, 0, 0, 1, 1], blocks_per_node=4)
    assert tally == fleet.Tally(hits=[0, 0, 0, 0, 4], fetched_blocks=4)


def test_a_wrong_block_is_counted(monkeypatch):
    put = fleet.Tier.put

    def put_reversed(tier, keys, blocks, start):
        return put(tier, keys, blocks[::-1], start=start)

    monkeypatch.setattr(fleet.Tier, "put", put_reversed)
    assert serve([[1, 2, 3], [1, 2, 3]], [0, 1], blocks_per_node=4).wrong_blocks == 2


def test_affinity_keeps_conversations_together_and_spreads_them():
    route = routing.affinity(conversations(6, turns=5), nodes=3)
    assert route == [0, 1, 2, 0, 1, 2] * 5


def test_affinity_does_not_send_one_hot_prompt_to_one_node():
    served = Counter(routing.affinity([["a", "b"]] * 1000, nodes=4))
    assert max(served.values()) <= 250 * routing.MAX_IMBALANCE + routing.SLACK_REQUESTS + 1


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-16"),
        CLEAN.replace("\n", ",\n\ufeff").encode(),
        CLEAN.replace("2, 3", '"2", 3.0').encode(),
        CLEAN.replace("5", '"caf\xe9"').encode("cp1252"),
        ("# Exported on Monday\n" + CLEAN.replace("5", "NaN")).encode(),
        json.dumps([json.loads(line) for line in CLEAN.splitlines()], indent=2).encode(),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "trace").write_bytes(saved)
    assert read_trace(tmp_path / "trace") == [["0", "1"], ["0", "2", "3"]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [0, 1', "not JSON"),
        ('{"timestamp": 9}', "missing required field `hash_ids`"),
        ('{"hash_ids": 7}', "Expected `array`"),
        ('{"hash_ids": [0, null]}', r"hash_ids\[1\]"),
        ('{"hash_ids": [0.5]}', r"hash_ids\[0\]"),
        ('{"hash_ids": [true]}', r"hash_ids\[0\]"),
        ('{"hash_ids": [4, 4]}', "appears twice"),
        ("[0, 1]", "Expected `object`"),
        pytest.param('{"x": ' + "[" * 100_000, "recursion", id="deep"),
        pytest.param(
            json.dumps({"hash_ids": [*range(MAX_REQUEST_BLOCKS + 1)]}), "the limit is", id="long"
        ),
    ],
)
def test_a_bad_line_is_named_by_number(tmp_path, line, cause):
    (tmp_path / "trace").write_text(f"{CLEAN}\n{line}\n")
    with pytest.raises(BadInput, match=f"line 4: .*{cause}"):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trace --nodes 0", "--nodes must be from 1"),
        ("trace --limit 0", "--limit must be at least 1"),
        ("trace --plot hits.txt", "must end in"),
        ("trace --plot absent/hits.png", "folder that exists"),
        ("absent", "No such file"),
        ("empty", "holds no request"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, arguments, message):
    (tmp_path / "trace").write_text(CLEAN)
    (tmp_path / "empty").write_text("\n")
    done = kvpeer("replay", "--nodes", 2, "--blocks-per-node", 8, *arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
