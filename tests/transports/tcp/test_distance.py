"""On loopback a connection is made within the call that asks for it. On a network it is not."""

import pytest

from kvpeer.lab.namespaces import Wire
from tests.support.handoff import prompt
from tests.support.machines import Site
from tiering import Reason

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces")]


@pytest.mark.parametrize("encrypt", [True, False])
def test_nodes_with_a_secret_share_over_a_link_with_delay(tmp_path, encrypt):
    (secret := tmp_path / "secret").write_text("only for this test")
    settings, keys = {"secret_file": str(secret), "encrypt": encrypt}, prompt("a")
    with Site() as site:
        server, client = site.machines(2, wire=Wire(delay_s=0.002))
        address = server.call("open", {"listen": f"{server.ip}:5710", **settings}, keys)
        client.call("open", {"listen": f"{client.ip}:5710", **settings})
        assert client.call("load", keys, address) is Reason.COMPLETE
