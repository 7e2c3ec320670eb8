from functools import partial

import pytest

from tests.support.patience import PATIENT
from tests.vllm.cpu import variables_to_load_plugin
from tests.vllm.nodes import HASTY, Node
from tests.vllm.servers import Server

PROCESSES = 3


def pytest_configure(config):
    config.addinivalue_line("markers", "patient: it stops a peer, and no timeout may notice")


@pytest.fixture(scope="session")
def vllm_variables(tmp_path_factory):
    """What a process needs to run vLLM on this machine's CPU."""
    plugin = variables_to_load_plugin(tmp_path_factory.mktemp("plugin"))
    return plugin | {
        "OMP_NUM_THREADS": "1",
        "TORCH_COMPILE_DISABLE": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


@pytest.fixture(scope="module")
def serve(vllm_variables, tmp_path_factory):
    """Starts `vllm serve` with a `--kv-transfer-config`. It lives until its module ends."""
    folder, started = tmp_path_factory.mktemp("servers"), []

    def serve(transfer, *flags, variables=(), **options):
        # Forking saves each of its processes from importing vLLM again.
        quick = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_SERVER_DEV_MODE": "1"}
        variables, log = vllm_variables | quick | dict(variables), folder / f"{len(started)}.log"
        started.append(Server(transfer, variables, log, flags, **options))
        return started[-1]

    yield serve
    for server in started:
        server.kill()


@pytest.fixture(scope="session")
def _spare_nodes(vllm_variables):
    nodes = [Node(vllm_variables) for _ in range(PROCESSES)]
    yield nodes
    for node in nodes:
        node.kill()


@pytest.fixture
def _build(_spare_nodes, vllm_variables, request):
    taken, patience = [], PATIENT if request.node.get_closest_marker("patient") else {}

    def build(name, tier=HASTY, *arguments, **options):
        tier = patience | tier if isinstance(tier, dict) and tier["type"] == "PeerTier" else tier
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
