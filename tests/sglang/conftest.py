from contextlib import ExitStack

import pytest

from tests.sglang.ranks import Rank, tiny_model
from tests.sglang.servers import Launcher


@pytest.fixture(scope="session", autouse=True)
def launcher():
    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model")


@pytest.fixture
def rank(model):
    """Makes a `Rank` in this process, of the tiny model unless it is given another."""
    with ExitStack() as stack:

        def make(entry=None, model=model, **options):
            made = Rank(model, entry or {}, **options)
            stack.callback(made.tier.close)
            return made

        yield make
