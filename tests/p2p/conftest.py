import pytest

from kvpeer.lab.simulation.world import World

pytest.register_assert_rewrite("tests.support.staged")


@pytest.fixture
def world():
    """The simulator's checks run throughout, and every node must end up empty."""
    with World() as world:
        yield world
        world.settle()
