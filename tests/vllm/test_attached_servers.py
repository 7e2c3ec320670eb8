"""Real `vllm serve` processes with PeerConnector, on real nodes with default settings."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.request import Request

import numpy as np
import pytest

from kvpeer.lab.bench.servers import attached_to, http
from kvpeer.ports import free_port
from kvpeer.serving.holders import token_for
from p2p import inquire
from tests.support.command import run, serving
from tests.support.manual import RECIPES, blocks_in, flags_in
from tests.support.waiting import wait_until
from tests.vllm.prompts import handoff_from
from tests.vllm.servers import (
    BLOCK_TOKENS,
    MODEL,
    START_LIMIT_S,
    in_multi_connector,
    ready,
    shares,
    story,
)

ROUTER = Path(__file__).parents[2] / "deploy" / "router.py"
JSON = {"Content-Type": "application/json"}

pytestmark = pytest.mark.timeout(2 * START_LIMIT_S + 180)


def is_cached(server, prompt, text):
    again, cached = server.complete(prompt)
    assert again == text
    return cached >= 4 * BLOCK_TOKENS


def attach(server):
    def is_attached():
        server.complete("Hello", max_tokens=1)  # vLLM collects metrics in its steps.
        return server.metric("kvpeer_attached") == 1

    wait_until(is_attached, timeout_s=90)


@pytest.fixture(scope="module")
def fleet(serve, tmp_path_factory):
    """Three hosts that follow the first recipe. Only paths, addresses and sizes change."""
    folder, addresses = tmp_path_factory.mktemp("s"), [f"127.0.0.1:{free_port()}" for _ in "abc"]
    (secret := folder / "secret").write_text("only for this test")
    (config := folder / "kvpeer.toml").write_text(blocks_in(RECIPES, "toml"))
    [engine_flags] = flags_in(RECIPES, "vllm serve", "Start with vLLM")
    transfer = engine_flags["--kv-transfer-config"]
    assert flags_in("README.md", "vllm serve")[0]["--kv-transfer-config"] == transfer
    hosts = []
    with ExitStack() as stack:
        for number, address in enumerate(addresses):
            path, metrics = folder / str(number), f"127.0.0.1:{free_port()}"
            own = {"--config": config, "--socket": path, "--capacity": "1GiB", "--listen": address}
            own |= {"--peers": ",".join(addresses), "--metrics": metrics}
            own |= {"--disk": f"{path}.disk", "--disk-capacity": "1GiB"}
            node = stack.enter_context(serving(*(f"{flag}={v}" for flag, v in own.items())))
            from_home = f"~/{os.path.relpath(path, Path.home())}"
            server = serve(json.loads(transfer.replace("~/kvpeer.sock", from_home)))
            hosts.append(SimpleNamespace(path=path, node=node, metrics=metrics, server=server))
        for server in ready(*(host.server for host in hosts)):
            attach(server)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KVPEER_SECRET", secret.read_text())
            yield hosts


def test_the_example_router_computes_fewer_tokens_than_round_robin_with_no_sharing(
    fleet, monkeypatch
):
    def computed(url, salt, prompt):
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 1, "cache_salt": salt}
        request = Request(f"{url}/v1/completions", json.dumps(body).encode(), JSON)
        with http.open(request, timeout=150) as reply:
            usage = json.load(reply)["usage"]
        return usage["prompt_tokens"] - (usage.get("prompt_tokens_details") or {}).get(
            "cached_tokens", 0
        )

    stories = [story(), story()]
    turns = [f"{text} {'And then? ' * turn}" for turn in range(3) for text in stories]
    # A salt for each server leaves it its own cache, and nobody else's.
    alone = sum(computed(fleet[at % 3].server.url, f"{at % 3}", t) for at, t in enumerate(turns))

    monkeypatch.setenv("KVPEER_TOKEN", token_for(b"only for this test"))
    engines = [f"{host.server.url}={host.node.address}" for host in fleet]
    command = [sys.executable, ROUTER, "--port=0", f"--route=http://{fleet[0].metrics}/holders"]
    with subprocess.Popen([*command, *engines], stdout=subprocess.PIPE, text=True) as router:
        try:
            url, routed = f"http://{router.stdout.readline().split()[-1]}", 0
            for count, turn in enumerate(turns, 1):
                before = stored(fleet)
                routed += computed(url, "routed", turn)
                wait_until(lambda: count > 2 or stored(fleet) >= before + 4)  # noqa: B023
            print(f"computed {routed} prompt tokens behind the router, and {alone} without it")
            assert routed < alone / 2 and received(fleet) == 0  # Each went to its holder.

            with ThreadPoolExecutor(12) as burst:  # More than the holder should take.
                longer = (f"{stories[0]} {number} {story()[:200]}" for number in range(12))
                list(burst.map(lambda prompt: computed(url, "routed", prompt), longer))
            assert received(fleet) >= 4
        finally:
            router.kill()


def stored(fleet):
    return sum(inquire(host.node.address).status.pool.stored for host in fleet)


def received(fleet):
    return sum(inquire(h.node.address).status.counts.get("blocks_received", 0) for h in fleet)


def blocks_in_files(host):
    (path,) = host.path.with_suffix(".disk").glob("kvpeer-blocks-*")
    rows = np.fromfile(path, np.uint8).reshape(-1, int(path.name.rpartition("-")[2]))
    return int(rows.any(axis=1).sum())


def test_one_tenant_leaves_the_pools_and_the_disks_and_another_still_hits(fleet):
    def held():
        statuses = (inquire(host.node.address).status for host in fleet[:2])
        return [(status.pool.stored, status.disk.stored) for status in statuses]

    def ask(salt):
        return [h.server.complete(prompt, cache_salt=salt, max_tokens=1) for h in fleet[:2]]

    members, prompt = ",".join(host.node.address for host in fleet), story()
    count = fleet[0].server.post("/tokenize", prompt=prompt)["count"] // BLOCK_TOKENS
    assert run("evict", members, "--all")[0] == 0
    (text, _), _ = ask("stays")
    ask("goes")
    wait_until(lambda: held() == [(2 * count, 2 * count)] * 2)

    status, report = run("evict", members, "--salt", "goes")
    assert (status, report["evicted"], held()) == (0, 2 * count, [(count, count)] * 2)
    assert [blocks_in_files(host) for host in fleet[:2]] == [count] * 2
    for host in fleet[:2]:
        host.server.forget_on_device()
    assert all(again == text and cached >= 4 * BLOCK_TOKENS for again, cached in ask("stays"))
    assert ask("goes")[0] == (text, 0)


def test_the_cache_outlives_a_server_and_a_server_outlives_its_node(fleet, serve):
    """It comes last, since it ends the fleet."""
    (here, first), (there, far) = ((host.node, host.server) for host in fleet[:2])
    fleet[2].server.kill()
    with here:
        assert shares(first, far)
        wait_until(lambda: far.metric("kvpeer_blocks_total", direction="received") >= 4)
        found = far.metric("kvpeer_tokens_found_total", source="peer")
        assert inquire(there.address).status.gain.tokens_found["peer"] == found >= 4 * BLOCK_TOKENS

        prefill, decode = handoff_from(there.address)
        text, _ = far.complete(prompt := story(), prefill)
        again, cached = first.complete(prompt, decode)
        assert again == text and cached >= 4 * BLOCK_TOKENS

        before = inquire(here.address).status.pool.stored
        text, _ = first.complete(prompt := story())
        wait_until(lambda: inquire(here.address).status.pool.stored >= before + 4)
        first.kill(), far.kill()
        (successor,) = ready(serve(in_multi_connector(attached_to(fleet[0].path))))
        attach(successor)
        assert is_cached(successor, prompt, text)

        here.kill()
        successor.forget_on_device()
        assert successor.complete(prompt) == (text, 0)

    with serving("--socket", fleet[0].path) as here:
        attach(successor)
        text, _ = successor.complete(prompt := story())
        wait_until(lambda: inquire(here.address).status.pool.stored >= 4)
        successor.forget_on_device()
        assert is_cached(successor, prompt, text)
