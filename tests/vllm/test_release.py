"""A released PeerTier beside today's, each under vLLM's real scheduler."""

from pathlib import Path

import pytest

from tests.release.surface import Surface, breaks
from tests.release.trees import RELEASES, Tree
from tests.vllm.nodes import PATIENT, assert_idle, meet
from tests.vllm.prompts import handoff_from, loadable, prompt, pull_from

MODEL = str(Path(__file__).with_name("tiny-model"))


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Tree.of_commit(request.param, tmp_path_factory.mktemp("release"))


def test_pulls_and_handoffs_work_both_ways(release, engine, vllm_variables):
    with release.process("released_engine:start", MODEL, PATIENT, variables=vllm_variables) as old:
        new = engine()
        for server, client in [(old, new), (new, old)]:
            meet(server, client)
            server.run(tokens := prompt(80))
            assert client.run(tokens, pull_from(server.address())) == loadable(tokens)

            tokens, (prefill, decode) = prompt(80), handoff_from(server.address())
            server.run(tokens, prefill)
            assert client.run(tokens, decode) == loadable(tokens)
        assert_idle(old, new)
        old.close()


def test_the_exports_are_kept(release, vllm_variables):
    with release.process("surface:Surface", variables=vllm_variables) as old:
        paths = old.paths(True)
        assert "tiering.vllm.peer_tier:PeerTier" in paths
        assert breaks(old.names(paths), Surface().names(paths)) == []
