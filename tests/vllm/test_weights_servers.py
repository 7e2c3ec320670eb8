"""Real `vllm serve` processes whose weights and adapters change, on a node with the defaults."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from kvpeer.lab.bench.servers import attached_to
from p2p import inquire
from tests.support.adapters import write_adapter
from tests.support.command import serving
from tests.support.waiting import wait_until
from tests.vllm.servers import BLOCK_TOKENS, MODEL, START_LIMIT_S, ready, story
from tests.vllm.test_attached_servers import attach

pytestmark = pytest.mark.timeout(3 * START_LIMIT_S + 180)

LORA = ("--enable-lora", "--lora-dtype", "auto", "--max-lora-rank", 8)
AT_RUN_TIME = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def change_rows(folder, tokens):
    tensors = load_file(folder / "model.safetensors")
    rows = tensors["model.embed_tokens.weight"]
    rows[tokens] = torch.randn(len(tokens), rows.shape[1], generator=torch.manual_seed(0)).to(rows)
    save_file(tensors, folder / "new")
    (folder / "new").rename(folder / "model.safetensors")


def test_only_equal_weights_share_and_each_outlasts_restarts(serve, tmp_path, tmp_path_factory):
    hub = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    folder, path = shutil.copytree(hub, tmp_path / "copy"), tmp_path_factory.mktemp("s") / "node"
    kept, retrained = (write_adapter(tmp_path / name, hub, seed=1) for name in ("kept", "a"))

    def start(model, adapter):
        own = (*LORA, "--lora-modules", f"a={adapter}")
        return serve(attached_to(path), *own, variables=AT_RUN_TIME, model=model)

    def stored_by(server, **fields):
        before = inquire(node.address).status.pool.stored
        text, cached = server.complete(prompt := story(), **fields)
        assert cached == 0
        wait_until(lambda: inquire(node.address).status.pool.stored >= before + 4)
        return prompt, text

    def hits(server, prompt, text, **fields):
        again, cached = server.complete(prompt, **fields)
        assert (again == text) == (cached >= 4 * BLOCK_TOKENS), (again, text, cached)
        return cached > 0

    flags = "--socket", path, "--disk", tmp_path / "disk", "--disk-capacity", "1GiB"
    with serving(*flags) as node:
        by_name, by_path = ready(start(MODEL, kept), start(f"{folder}/", retrained))
        attach(by_name), attach(by_path)
        assert hits(by_name, *stored_by(by_path))
        assert hits(by_name, *stored_by(by_path, model="a"), model="a")

        wait_until(lambda: by_path.metric("vllm:kv_cache_usage_perc") == 0)
        by_path.post("/reset_prefix_cache?reset_external=true")
        assert hits(by_path, *stored_by(by_name))
        assert hits(by_name, *stored_by(by_path))

        # The same path, with eight other rows and then with another adapter.
        plain, adapted = stored_by(by_path), stored_by(by_path, model="a")
        by_path.kill()
        tokens = by_name.post("/tokenize", model=MODEL, prompt="On day we walked miles. I think")
        change_rows(folder, tokens["tokens"][:8])
        write_adapter(retrained, hub, seed=2)
        (changed,) = ready(start(f"{folder}/", retrained))
        attach(changed)
        assert not hits(changed, *plain)
        assert hits(by_name, *plain)

        # One prompt, with the old weights' answer and the new ones'.
        new = plain[0], changed.complete(plain[0])[0]
        wait_until(lambda: sum(m.on_disk >= 4 for m in inquire(node.address).status.models) == 2)
        by_name.kill(), changed.kill()
        by_name, changed = ready(start(MODEL, kept), start(f"{folder}/", retrained))
        attach(by_name), attach(changed)
        assert hits(by_name, *plain) and hits(changed, *new)

    with serving(*flags) as node:
        wait_until(lambda: inquire(node.address).status.engines == 2)
        for server, (prompt, text) in [(by_name, plain), (changed, new)]:
            attach(server), server.forget_on_device()
            assert hits(server, prompt, text)
        assert (
            sum(
                m.gain.blocks_found.get("disk", 0) >= 4 for m in inquire(node.address).status.models
            )
            == 2
        )

        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(hub)}}
        changed.post("/collective_rpc", **reload)  # With no reset, and no new version.
        assert hits(changed, *plain)
        assert not hits(changed, *adapted, model="a")
        changed.send("/v1/load_lora_adapter", lora_name="again", lora_path=str(kept)).close()
        assert hits(changed, *adapted, model="again")
