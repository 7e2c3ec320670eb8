from functools import partial

import pytest

from tests.vllm.cpu import variables_to_load_plugin
from tests.vllm.nodes import PATIENT, Node

PROCESSES = 3


@pytest.fixture(scope="session")
def vllm_variables(tmp_path_factory):
    """What a process needs to run vLLM on this machine's CPU."""
    plugin = variables_to_load_plugin(tmp_path_factory.mktemp("plugin"))
    return {**plugin, "OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1", "DO_NOT_TRACK": "1"}


@pytest.fixture(scope="session")
def _spare_nodes(vllm_variables):
    nodes = [Node(vllm_variables) for _ in range(PROCESSES)]
    yield nodes
    for node in nodes:
        node.kill()


@pytest.fixture
def _build(_spare_nodes, vllm_variables):
    taken = []

    def build(name, tier=PATIENT, *arguments, **options):
        node = _spare_nodes.pop(0) if _spare_nodes else Node(vllm_variables)
        taken.append(node)
        node.build(name, tier, *arguments, **options)
        return node

    yield build
    for node in taken:
        node.thaw()
    try:
        while taken:
            taken[-1].scrap()
            _spare_nodes.append(taken.pop())
    finally:
        for node in taken:  # After a failure, their state is unknown.
            node.kill()


@pytest.fixture
def engine(_build):
    """Makes an `Engine` in another process."""
    return partial(_build, "tests.vllm.engine:Engine")


@pytest.fixture
def host(_build):
    """Makes a `Host` in another process."""
    return partial(_build, "tests.vllm.host:Host")


@pytest.fixture
def attached(_build):
    """Makes an `AttachedEngine` in another process."""
    return partial(_build, "tests.vllm.attached_engine:AttachedEngine")
