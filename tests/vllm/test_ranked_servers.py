"""Real `vllm serve` with several ranks, each a process, and default settings."""

import pytest

from kvpeer.lab.bench.servers import attached_to
from p2p import inquire
from tests.support.command import serving
from tests.support.waiting import wait_until
from tests.vllm.prompts import pull_from
from tests.vllm.servers import START_LIMIT_S, ready, shares, story, with_tier
from tests.vllm.test_attached_servers import attach, is_cached

pytestmark = pytest.mark.timeout(2 * START_LIMIT_S + 180)

MODEL = "distilbert/distilgpt2"  # Two ranks can split its 12 heads. It has 6 layers.
# Its own activation, by a name that needs no compiled kernel.
FLAGS = ("--hf-overrides", '{"activation_function": "gelu_pytorch_tanh"}')
TWO_RANKS = (*FLAGS, "--tensor-parallel-size", 2)


def test_two_tensor_ranks_and_one_read_each_others_blocks(serve, tmp_path_factory):
    with serving("--socket", path := tmp_path_factory.mktemp("s") / "node") as node:
        transfer = attached_to(path)
        transfer["kv_connector_extra_config"]["canonical_layout"] = True
        single = serve(with_tier(canonical_layout=True), *FLAGS, model=MODEL)
        tier = serve(with_tier(canonical_layout=True), *TWO_RANKS, model=MODEL)
        ready(single, tier)
        (connector,) = ready(serve(transfer, *TWO_RANKS, model=MODEL))
        attach(connector)
        connector.address = node.address

        for double in (tier, connector):
            assert shares(single, double, pull_from(single.address))
            assert shares(double, single, pull_from(double.address))
        for server in (single, tier, connector):
            server.kill()


def test_two_pipeline_stages_of_unequal_depth_get_their_own_kv_back(serve, tmp_path_factory):
    with serving("--socket", path := tmp_path_factory.mktemp("s") / "node") as node:
        flags, depths = (*FLAGS, "--pipeline-parallel-size", 2), {"VLLM_PP_LAYER_PARTITION": "4,2"}
        (server,) = ready(serve(attached_to(path), *flags, variables=depths, model=MODEL))
        attach(server)
        texts = {prompt: server.complete(prompt)[0] for prompt in (story(), story(), story())}
        wait_until(lambda: inquire(node.address).status.pool.stored >= 12)
        server.forget_on_device()
        assert all(is_cached(server, prompt, text) for prompt, text in texts.items())
