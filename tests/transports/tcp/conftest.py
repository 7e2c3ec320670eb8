from contextlib import ExitStack, closing

import pytest

from tests.transports.tcp.planes import Side


@pytest.fixture
def side():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            closing(Side(*arguments, **options))
        )
