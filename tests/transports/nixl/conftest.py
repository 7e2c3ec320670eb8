import contextlib

import pytest

from tests.transports.nixl.nodes import Node, NodeProcess
from transports.nixl import receiver


@pytest.fixture(params=[True, False], ids=["cma", "tcp"])
def cma(request):
    return request.param


@pytest.fixture
def no_settling(monkeypatch):
    """Only a fence against a running CMA writer needs the settling time."""
    monkeypatch.setattr(receiver, "CMA_SETTLE_S", 0)


@pytest.fixture(scope="module")
def _shared_child():
    with NodeProcess() as shared:
        yield shared


@pytest.fixture
def peer(_shared_child):
    """A blank node in another process. Tests share the process, which is slow to start."""
    _shared_child.endpoint = _shared_child.fence_window()
    _shared_child.fill(0)
    yield _shared_child
    _shared_child.thaw()


@pytest.fixture
def node():
    """Makes nodes in this process."""
    with contextlib.ExitStack() as stack:

        def make(*arguments, **options):
            made = Node(*arguments, **options)
            stack.callback(made.transport.close)
            return made

        yield make


@pytest.fixture
def child():
    """Makes nodes in other processes."""
    with contextlib.ExitStack() as stack:

        def make(**options):
            return stack.enter_context(NodeProcess(**options))

        yield make
