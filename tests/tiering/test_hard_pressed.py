"""A real server that is short of descriptors, or of the GIL."""

import ctypes
import io
import logging
import resource
from contextlib import ExitStack

import pytest

from kvpeer.child import Child
from tests.support.patience import PATIENT
from tests.support.waiting import wait_until
from tiering import Layout, Reason, Tier

LAYOUT = Layout(4096)
KEYS = [b"%d" % n for n in range(8)]
PEERS = 40


class Server:
    def __init__(self, descriptors=None):
        if descriptors:
            resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
        logging.basicConfig(stream=(log := io.StringIO()))
        self._log, self._tier = log, Tier(LAYOUT, "1MiB")
        self._tier.put(KEYS, [key.ljust(4096) for key in KEYS])

    def address(self):
        return self._tier.address

    def log(self):
        return self._log.getvalue()

    def offer(self, id):
        """Whoever claims it keeps a session busy."""
        self._offer = self._tier.offer(id)
        return self._offer.remote

    def seal(self):
        self._offer.seal()

    def rounds(self):
        return self._tier.status().tables["server_rounds"]

    def hold_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)


def fetch(client, address):
    client.clear()
    with client.load(KEYS, address) as load:
        return load.result()


@pytest.fixture
def new_client():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        # Each client keeps its session, or its claim, while up to forty others start.
        yield lambda: stack.enter_context(Tier(LAYOUT, "1MiB", num_threads=1, **PATIENT))


@pytest.mark.slow
def test_idle_sessions_make_way_for_forty_peers_in_256_descriptors(new_client):
    clients = [new_client() for _ in range(PEERS)]
    with Child(Server, 256) as server:
        address = server.call("address")
        for keys in (KEYS[:4], KEYS[4:]):  # Those that made way come back.
            results = [client.load(keys, address).result() for client in clients]
            assert {(result.reason, result.fetched) for result in results} == {(Reason.COMPLETE, 4)}
        assert server.call("log") == ""  # No peer was dropped and had to ask again.


@pytest.mark.slow
def test_when_no_session_is_idle_the_result_and_the_log_name_the_descriptors(new_client):
    with Child(Server, 256) as server:
        address, remote = server.call("address"), server.call("offer", "slow")
        claims = []
        while (result := fetch(client := new_client(), address)).reason is Reason.COMPLETE:
            claims.append(client.claim(remote, [b"never computed"]))
            wait_until(lambda: server.call("rounds") == len(claims))
            assert len(claims) < PEERS

        assert len(claims) >= 10
        assert result.reason is Reason.OVERLOADED and "descriptors" in result.detail
        assert "ulimit -n" in server.call("log")

        server.call("seal")
        assert {claim.result().reason for claim in claims} == {Reason.MISS}
        assert fetch(client, address).reason is Reason.COMPLETE


def test_a_server_whose_engine_held_the_gil_is_used_again_as_soon_as_it_speaks():
    def state():
        return client.status().peers[0].state

    with Child(Server) as server, Tier(LAYOUT, "1MiB") as client:
        address = server.call("address")
        wait_until(lambda: fetch(client, address).reason is Reason.COMPLETE)
        server.begin("hold_gil", 2)
        # Only the server's own thread can say when it has begun, and then it no longer can.
        wait_until(lambda: client.lookup(KEYS, address).result().reason is Reason.STALLED)
        assert state() == "silent"

        server.finish()
        wait_until(lambda: state() == "ready")  # It is not asked again: it answers the lookup.
        assert fetch(client, address).reason is Reason.COMPLETE
