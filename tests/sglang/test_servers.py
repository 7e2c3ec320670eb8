"""Real SGLang servers with a real model, and default settings but for addresses. Two at a time."""

import itertools
import random
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from p2p import inquire
from tests.sglang.ranks import hints
from tests.sglang.servers import MODEL, START_LIMIT_S, Server
from tests.support.adapters import write_adapter
from tests.support.command import run, serving
from tests.support.ports import reserved_ports
from tests.support.waiting import wait_until
from tiering import Layout, Tier

pytestmark = pytest.mark.timeout(2 * START_LIMIT_S)

LEAST_TOKENS = 256  # SGLang fetches no fewer.
TRIES = 5  # Default timeouts give up on a peer that a busy machine has left waiting.
WORDS = "the old river city keeps a small red boat near every stone bridge and green hill"
_seeds = itertools.count()


def story():
    """A new prompt of a little over `LEAST_TOKENS`."""
    return " ".join(random.Random(next(_seeds)).choices(WORDS.split(), k=LEAST_TOKENS + 20))


def stored_by(server, **fields):
    """A new prompt and its text. It is then in storage, and in none of SGLang's own caches."""
    text, loaded = server.complete(prompt := story(), **fields)
    assert loaded == 0
    server.flush()
    return prompt, text


def comes_from_storage(server, prompt, text):
    again, loaded = server.complete(prompt)
    assert again == text
    return loaded >= LEAST_TOKENS


def shares(holder, reader):
    return any(comes_from_storage(reader, *stored_by(holder)) for _ in range(TRIES))


@pytest.fixture(scope="module")
def checkpoint():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


@pytest.fixture(scope="class")
def start(launcher, checkpoint, tmp_path_factory):
    with ExitStack() as stack:

        def start(*entries, flags=()):
            new = partial(Server, launcher, checkpoint)
            servers = [new(tmp_path_factory.mktemp("log"), entry, flags) for entry in entries]
            for server in servers:
                stack.callback(server.kill)
            for server in servers:
                server.wait_until_ready()
            return servers

        yield start


class TestEmbedded:
    """These share two servers, and run in order."""

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, start):
        with reserved_ports(2) as port:
            both = [f"127.0.0.1:{port + n}" for n in range(2)]
            yield start(*({"listen": address, "peers": both} for address in both))

    def test_the_second_gives_the_same_text_from_storage(self, servers):
        first, second = servers
        assert shares(first, second)
        assert inquire(second.address).status.gain.blocks_found["peer"] > 0

    def test_one_tenant_is_evicted_and_another_still_hits(self, servers):
        first, second = servers
        gone, kept = (stored_by(first, cache_salt=salt) for salt in ("goes", "stays"))
        before = inquire(first.address).status.pool.stored
        status, report = run("evict", f"{first.address},{second.address}", "--salt", "goes")
        assert status == 0 and 0 < report["evicted"] < before
        assert first.complete(kept[0], cache_salt="stays")[1] >= LEAST_TOKENS
        assert first.complete(gone[0], cache_salt="goes") == (gone[1], 0)

    def test_the_peer_in_a_request_s_hint_is_asked(self, servers):
        with Tier(Layout(4096), "1MiB") as stranger:
            servers[1].complete(story(), kv_hints=hints(stranger.address))
            peers = inquire(servers[1].address).status.peers
            assert stranger.address in [peer.address for peer in peers]

    def test_the_text_is_the_same_with_the_first_frozen(self, servers):
        first, second = servers
        prompt, text = stored_by(first)
        with first.frozen():
            assert second.complete(prompt) == (text, 0)

    def test_a_weight_update_never_brings_old_kv_back(self, servers, checkpoint, tmp_path):
        first, second = servers
        tensors = load_file(checkpoint / "model.safetensors")
        for name in [name for name in tensors if "v_proj" in name]:
            tensors[name] = -tensors[name]
        save_file(tensors, tmp_path / "model.safetensors")
        shutil.copy(checkpoint / "config.json", tmp_path)

        prompt, old_text = stored_by(first)
        assert comes_from_storage(first, prompt, old_text)  # A flush alone loses nothing.
        first.flush()
        first.post("/update_weights_from_disk", model_path=str(tmp_path))
        text, loaded = first.complete(prompt)
        assert (loaded, text == old_text) == (0, False)

        first.flush()
        assert second.complete(prompt)[0] == old_text
        second.flush()
        second.post("/update_weights_from_disk", model_path=str(tmp_path), weight_version="other")
        assert comes_from_storage(second, prompt, text) or shares(first, second)

        # Without a flush SGLang keeps KV of the last weights, which must go nowhere.
        head = story()
        first.complete(head)
        first.post("/update_weights_from_disk", model_path=str(checkpoint), flush_cache=False)
        first.complete(longer := f"{head} {story()}")
        first.flush()
        second.flush()
        second.post("/update_weights_from_disk", model_path=str(checkpoint))
        assert second.complete(longer)[1] == 0
        second.flush()
        assert comes_from_storage(first, prompt, old_text) or shares(second, first)
        (tmp_path / "model.safetensors").unlink()

    def test_a_server_that_is_stopped_leaves_its_blocks_to_its_peer(self, servers):
        first, second = servers
        prompt, text = stored_by(second)
        second.stop()
        assert comes_from_storage(first, prompt, text), second.log()[-4000:]


def test_an_attached_server_keeps_its_cache_through_a_kill(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "node"
    with serving("--socket", path) as node:
        [first] = start({"attach": str(path)})
        prompt, text = stored_by(first)
        first.kill()
        wait_until(lambda: inquire(node.address).status.engines == 0)
        [second] = start({"attach": str(path)})
        assert comes_from_storage(second, prompt, text)


def test_an_adapter_is_known_by_its_contents(start, checkpoint, tmp_path, tmp_path_factory):
    kept, retrained = (write_adapter(tmp_path / name, checkpoint, 1) for name in ("kept", "a"))
    flags = ["--enable-lora", "--lora-backend", "torch_native", "--lora-paths", f"a={retrained}"]
    with serving("--socket", path := tmp_path_factory.mktemp("s") / "node"):
        [first] = start({"attach": str(path)}, flags=flags)
        score, _ = first.score(prompt := story(), lora_path="a")
        first.flush()
        first.kill()
        write_adapter(retrained, checkpoint, 2)
        [second] = start({"attach": str(path)}, flags=flags)
        again, loaded = second.score(prompt, lora_path="a")
        assert loaded == 0 and abs(again - score) > 0.01

        second.post("/load_lora_adapter", lora_name="renamed", lora_path=str(kept))
        again, loaded = second.score(prompt, lora_path="renamed")
        assert abs(again - score) < 0.001 and loaded >= LEAST_TOKENS
