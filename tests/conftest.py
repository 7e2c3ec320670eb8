import os
from contextlib import ExitStack

import pytest

# Every process that a test starts inherits these, so no test leaves loopback.
os.environ.update(
    UCX_NET_DEVICES="lo",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
)


@pytest.fixture(scope="session")
def namespaces():
    """For tests that make hosts."""
    from kvpeer.lab.namespaces import obstacle

    if why := obstacle():
        pytest.skip(why)


@pytest.fixture
def node():
    """Opens a tier of so many slots, with default settings but for those given."""
    from tests.support.caches import LAYOUT
    from tiering import Tier

    with ExitStack() as stack:

        def node(slots, layout=LAYOUT, **settings):
            return stack.enter_context(Tier(layout, slots * layout.block_bytes, **settings))

        yield node


@pytest.fixture
def heir_and_leaver(node):
    """Opens a tier. It also gives the settings of another, which may evacuate to it."""
    from tests.support.ports import reserved_ports

    def heir_and_leaver(slots, **settings):
        heir = node(slots, peers=[f"127.0.0.1:{port}"], **settings)
        return heir, {"listen": f"127.0.0.1:{port}", "peers": [heir.address]}

    with reserved_ports(1) as port:
        yield heir_and_leaver


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a test that skips for a missing part fails. Only GPU tests may skip."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
