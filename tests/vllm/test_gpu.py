"""Real `vllm serve` on a GPU, with its own kernels, CUDA graphs and pinning.

Run these with `pytest tests/vllm -m gpu`, where vLLM is installed with all that it depends on.
"""

import pytest
import torch

from kvpeer.lab.bench.servers import attached_to
from tests.support.command import serving
from tests.vllm.prompts import handoff_from, pull_from
from tests.vllm.servers import BLOCK_TOKENS, START_LIMIT_S, Server, ready, story, with_tier
from tests.vllm.test_attached_servers import attach

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.timeout(2 * START_LIMIT_S + 180),
]

FLAGS = ("--no-enforce-eager", "--dtype", "float16", "--gpu-memory-utilization", 0.2)


@pytest.fixture
def serve_on_gpu(tmp_path):
    started = []

    def serve(transfer, *flags, **options):
        log, variables = tmp_path / f"{len(started)}.log", {"VLLM_SERVER_DEV_MODE": "1"}
        started.append(Server(transfer, variables, log, (*FLAGS, *flags), **options))
        return ready(started[-1])[0]

    yield serve
    for server in started:
        server.kill()


def assert_shared(holder, client, address):
    """Kernels round differently for other batches, so a hit is compared with another hit."""
    for prefill, decode in ((None, pull_from(address)), handoff_from(address)):
        holder.complete(prompt := story(), prefill)
        text, cached = holder.complete(prompt)
        assert cached >= 4 * BLOCK_TOKENS
        assert client.complete(prompt, decode) == (text, cached)


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_adapters_share_with_each_other(serve_on_gpu, tmp_path_factory, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    flags, model = ("--tensor-parallel-size", ranks), "distilbert/distilgpt2"
    path = tmp_path_factory.mktemp("s") / "node"
    with serving("--socket", path, "--capacity", "8GiB", "--prefill-tokens-per-s", 1) as node:
        connector = serve_on_gpu(attached_to(path), *flags, model=model)
        attach(connector)  # Its workers pin the pool while it captures graphs and serves.
        tier = serve_on_gpu(with_tier(prefill_tokens_per_s=1), *flags, model=model)
        assert_shared(tier, connector, tier.address)
        assert_shared(connector, tier, node.address)
        assert "stays pageable" not in connector.log()
