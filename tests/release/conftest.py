from contextlib import ExitStack

import pytest

from tests.release.trees import RELEASES, TODAY, Tree


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return Tree.of_commit(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def programs(release):
    """One program, running on the release and on today's code."""
    with ExitStack() as stack:
        yield [stack.enter_context(tree.process("program:Program")) for tree in (release, TODAY)]
