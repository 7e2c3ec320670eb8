import gzip
import json
import tracemalloc
from collections import Counter
from functools import partial

import pytest

from kvpeer.commands.replay import replay
from kvpeer.console import BadInput
from kvpeer.files import textfile
from kvpeer.replay import fleet, routing, yardsticks
from kvpeer.replay.trace import MAX_REQUEST_BLOCKS, read_trace
from tests.support.command import kvpeer

gzipped = partial(gzip.compress, mtime=0)  # Its bytes name a test, which each worker must agree on.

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


def serve(requests, route, blocks_per_node, with_peers=True, **options):
    requests = [[b"%d" % block for block in request] for request in requests]
    return fleet.serve_trace(
        requests, route, blocks_per_node, with_peers=with_peers, progress=int, **options
    )


def shape(path):
    """A trace's requests, with each key numbered in the order of its first use."""
    numbers = {}
    requests = read_trace(path).requests
    return [[numbers.setdefault(key, len(numbers)) for key in request] for request in requests]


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
        **{f"{rule}_local_hit_ratio": (1 + 3 * 1 + 3 * 5) / 81 for rule in ("last_use", "best")},
        **{f"{rule}_hit_ratio": (2 + 3 * 5 + 3 * 9) / 81 for rule in ("last_use", "best")},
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
    assert {"Alone 38.1% 38.1% 38.1% 26", "With peers 40.5% 40.5% 40.5% 25"} <= set(lines)


def test_pools_evict_and_take_only_the_start_of_a_request_that_is_too_long():
    long = range(10, 20)
    tally = serve([[1, 2], [], long, [1, 2], long], [0, 0, 0, 1, 1], blocks_per_node=4)
    assert tally == fleet.Tally(hits=[0, 0, 0, 0, 4], fetched_blocks=4)


@pytest.mark.slow
def test_a_disk_brings_back_what_the_pool_evicted_for_its_own_node_and_for_peers(tmp_path, capsys):
    first, second, third = [1, 2], [3, 4], [5, 6]
    # Node 0 has lost `first` from its pool when node 1 wants it, and then wants `second` again.
    trace = write_trace(tmp_path, [first, [7], second, [8], third, first, second])

    replay(trace, nodes=2, blocks_per_node=2, disk_blocks_per_node=6, as_json=True)

    report = json.loads(capsys.readouterr().out)
    assert (report["local_hit_ratio"], report["hit_ratio"]) == (0, 0)
    assert (report["local_disk_hit_ratio"], report["disk_hit_ratio"]) == (2 / 12, 4 / 12)
    assert (report["disk_blocks"], report["wrong_blocks"], report["failed_loads"]) == (2, 0, 0)


@pytest.mark.parametrize(("disk", "hits"), [(3, 0), (5, 2)])
def test_a_disk_also_holds_what_the_pool_holds_and_evicts_tails_first(disk, hits):
    requests = [[1, 2, 3], [4, 5, 6], [1, 2, 3]]
    tally = serve(requests, [0] * 3, 3, with_peers=False, disk_blocks_per_node=disk)
    assert tally == fleet.Tally(hits=[0, 0, hits], disk_blocks=hits)


def test_a_loop_that_does_not_fit_defeats_last_use_but_not_foresight():
    loop = [[b"a", b"aa"], [b"b", b"bb"]] * 3, [0] * 6
    assert yardsticks.last_use_hits(*loop, slots=2, with_peers=False) == 0
    assert yardsticks.last_use_hits(*loop, slots=3, with_peers=False) == 4
    assert yardsticks.best_hits(*loop, slots=2, with_peers=False) == 4
    assert yardsticks.best_hits(*loop, slots=3, with_peers=False) == 6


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
        gzipped(CLEAN[:9].encode()) + gzipped(CLEAN[9:].encode()),
        gzipped(CLEAN.encode("utf-16")),
        CLEAN.replace("\n", '\n{"timestamp": 9}\n{"hash_ids": null, "event": "x"}\n').encode(),
    ],
)
@pytest.mark.parametrize("piece_chars", [7, 1 << 20])
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, saved, piece_chars):
    monkeypatch.setattr(textfile, "_PIECE_CHARS", piece_chars)
    (tmp_path / "trace").write_bytes(saved)
    assert shape(tmp_path / "trace") == [[0, 1], [0, 2, 3]]


def test_an_array_may_stand_between_comments(tmp_path):
    items = ",\n".join(CLEAN.splitlines())
    (tmp_path / "trace").write_text(f"// Exported\n\n```json\n[{items}]\n```\n# The end\n")
    assert shape(tmp_path / "trace") == [[0, 1], [0, 2, 3]]


def test_an_id_that_names_only_a_blocks_text_is_reused_only_after_the_same_prefix(tmp_path):
    trace = write_trace(tmp_path, [[0, 1, 2], [3, 4, 5], [0, 4, 5], [0, 1, 1, 2]])
    assert shape(trace) == [[0, 1, 2], [3, 4, 5], [0, 6, 7], [0, 1, 8, 9]]


def test_dynamos_records_are_read_and_its_other_events_are_counted(tmp_path):
    def ended(*hashes):
        replay = {"trace_block_size": 64, "input_sequence_hashes": hashes}
        return {"event_type": "request_end", "request": {"request_id": "r", "replay": replay}}

    records = [
        {"timestamp": 1, "event": ended(2**64 - 1, 5)},
        {"timestamp": 2, "event": {"event_type": "tool_start", "tool": {}}},
        {"timestamp": 3, "event": {"event_type": "request_end", "request": {"request_id": "r"}}},
        ended(2**64 - 1, 6),
    ]
    path = tmp_path / "trace.jsonl.gz"
    path.write_bytes(gzipped("\n".join(map(json.dumps, records)).encode()))
    assert (shape(path), read_trace(path).skipped) == ([[0, 1], [0, 2]], 2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzipped(CLEAN.encode())[:-9], "not a complete gzip file"),
        (b'[{"hash_ids": [0]}, {"hash_ids": [1', "request 2: not JSON"),
        (b'[{"hash_ids": [0]}]\n[{"hash_ids": [1]}]', "more follows the end of its array"),
        (b'{"hash_id": [0]}', "holds no request with any hash_ids"),
    ],
    ids=range(4),
)
def test_a_trace_that_cannot_be_read_whole_is_refused(tmp_path, data, cause):
    (tmp_path / "trace").write_bytes(data)
    with pytest.raises(BadInput, match=cause):
        read_trace(tmp_path / "trace")


def test_an_endless_line_is_refused_before_it_is_all_in_memory(tmp_path):
    path = tmp_path / "trace.gz"
    path.write_bytes(gzipped(b'{"hash_ids": [') + 200 * gzipped(b"0," * (1 << 19)))
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="line 1: longer than the limit of 16 MiB"):
            read_trace(path)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [0, 1', "not JSON"),
        ('{"hash_ids": 7}', "Expected `array"),
        ('{"hash_ids": [0, null]}', r"hash_ids\[1\]"),
        ('{"hash_ids": [0.5]}', r"hash_ids\[0\]"),
        ('{"hash_ids": [true]}', r"hash_ids\[0\]"),
        ('{"request": {"replay": {"input_sequence_hashes": 7}}}', "Expected `array"),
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
