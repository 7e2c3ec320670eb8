import json
import signal
import subprocess

import pytest

from tests.support.command import KVPEER, kvpeer
from tests.support.rogue import answer_as_stock, scripted_peer
from tiering import Model, Reason, Tier

MODEL = Model("tiny", 1024, 16, {"dtype": "float16"})
KEYS = MODEL.keys(range(48))


@pytest.fixture
def node():
    with Tier(MODEL, "8KiB", allow=["127.0.0.1"]) as node:
        yield node


def test_it_shows_identity_pool_peers_and_failures(node):
    with Tier(MODEL, "8KiB") as source:
        source.put(KEYS, [bytes(1024)] * 3)
        for count in (1, 2):  # The first fetch pays for connecting, so it gives no latency.
            assert node.load(KEYS[:count], source.address).result().reason is Reason.COMPLETE
        assert node.load(KEYS, "127.0.0.2:1").result().reason is Reason.DENIED

        text = kvpeer("status", node.address).stdout
        status = json.loads(kvpeer("status", node.address, "--json").stdout)

    for part in ("model=tiny", "8 slots of 1 KiB: 2 stored", "complete 2, denied 1", "allow-list"):
        assert part in text
    [row] = [line for line in text.splitlines() if line.startswith(source.address)]
    assert "ready" in row and " ms" in row
    assert (status["address"], status["is_stock"]) == (node.address, False)
    assert status["layout"]["fields"]["dtype"] == "float16"
    assert status["loads"] == {"complete": 2, "denied": 1}
    assert [failure["reason"] for failure in status["failures"]] == ["denied"]


def test_watching_follows_changes_and_outlasts_the_node(node):
    command = [*KVPEER, "status", node.address, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            readings = map(json.loads, watcher.stdout)
            assert next(readings)["pool"]["stored"] == 0
            node.put(KEYS, [bytes(1024)] * 3)
            assert any(reading["pool"]["stored"] == 3 for reading in readings)
            node.close()
            assert any(reading.get("reason") == "unreachable" for reading in readings)
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait() == 0
        finally:
            watcher.kill()


def test_a_node_that_is_gone_is_a_failure(node):
    node.close()

    done = kvpeer("status", node.address, "--json")

    assert done.returncode == 1
    assert json.loads(done.stdout)["reason"] == "unreachable"
    assert "connection refused" in done.stderr


def test_a_stock_peer_shows_its_layout_once():
    with scripted_peer(answer_as_stock) as address:
        done = kvpeer("status", address, "--watch")

    assert done.returncode == 0
    assert "stock vLLM" in done.stdout
    assert "fingerprint=0123456789abcdef" in done.stdout
