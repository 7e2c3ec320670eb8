"""Each NIXL call fails in turn, under a real agent that writes to another process."""

import itertools
import threading
from unittest.mock import Mock

import pytest

from tests.support.waiting import wait_until
from tests.transports.nixl.nodes import process_usage
from transports import Outcome, Write
from transports.nixl import NixlTransport, agent
from transports.nixl.agent import Agent, NixlError
from transports.nixl.bindings import load_bindings

pytestmark = pytest.mark.usefixtures("no_settling")

DONE, REFUSED, BROKEN, UNKNOWN, _ = Outcome


class FaultyBindings:
    """NIXL's bindings, with agents that call `faults[method]` in place of that method."""

    def __init__(self):
        self.faults = {}
        self.live_handles = 0

    def __getattr__(self, name):
        return getattr(load_bindings(), name)

    def nixlAgent(self, *arguments):
        return FaultyAgent(self, load_bindings().nixlAgent(*arguments))

    def fail(self, method, error="nixlBackendError", really_call=False):
        def fault(call):
            if really_call:
                call()
            if error == "ERR":
                return self.NIXL_ERR_BACKEND
            raise getattr(self, error)("injected")

        self.faults[method] = fault

    def never_finish_in_post(self):
        def fault(call):
            call()
            return self.NIXL_IN_PROG

        self.faults["postXferReq"] = fault


class FaultyAgent:
    def __init__(self, bindings, real):
        self._bindings, self._real = bindings, real

    def __getattr__(self, method):
        def faulty(*arguments):
            def call():
                result = getattr(self._real, method)(*arguments)
                self._bindings.live_handles += {"makeXferReq": 1, "releaseXferReq": -1}.get(
                    method, 0
                )
                return result

            return self._bindings.faults.get(method, lambda call: call())(call)

        return faulty


@pytest.fixture
def nixl(monkeypatch):
    bindings = FaultyBindings()
    monkeypatch.setattr(agent, "load_bindings", lambda: bindings)
    return bindings


@pytest.fixture
def writer(nixl, node, peer, cma):
    """After each test, no handle is left, and the next write works."""
    writer = node(allow_cma=cma, num_threads=1)
    yield writer
    assert writer.transport.open_handles == nixl.live_handles == 0
    nixl.faults.clear()
    writer.fill(9)
    assert writer.write(peer.endpoint, [15]) is DONE
    assert (peer.read([15]) == 9).all()


def outcomes_of_a_write(writer, peer):
    write_id = writer.submit(peer.endpoint, [0, 1])
    writer.ending(write_id)
    return writer.outcomes(write_id)


def test_a_failure_before_posting_is_a_refusal(nixl, writer, peer):
    writer.fill(1)
    for method in ["makeXferReq", "prepXferDlist", "loadRemoteMD"]:
        nixl.fail(method)
        assert outcomes_of_a_write(writer, peer) == [REFUSED], method
        nixl.faults.clear()
    assert peer.is_blank()


@pytest.mark.parametrize("method", ["createBackend", "registerMem", "prepXferDlist"])
def test_an_agent_that_cannot_be_replaced_is_tried_again_for_each_write(nixl, writer, peer, method):
    assert outcomes_of_a_write(writer, peer) == [DONE]
    nixl.fail(method)
    nixl.fail("postXferReq")
    assert outcomes_of_a_write(writer, peer) == [BROKEN]

    for _ in range(2):
        assert outcomes_of_a_write(writer, peer) == [REFUSED]


def test_agents_register_the_pool_before_a_write_needs_them(nixl, node, peer):
    registered = []
    nixl.faults["registerMem"] = lambda call: registered.append(call())
    writer = node(num_threads=3)
    assert len(registered) == 5  # The receiver's too, and its page for probes.
    assert {writer.write(peer.endpoint) for _ in range(12)} == {DONE}
    assert len(registered) == 5

    nixl.fail("postXferReq")
    assert writer.write(peer.endpoint) is BROKEN
    wait_until(lambda: len(registered) == 5)


def test_a_sending_agent_that_cannot_open_fails_the_start_and_leaks_nothing(nixl, node):
    node().transport.close()  # UCX keeps a little from its first use.
    before, calls = process_usage()["descriptors"], itertools.count()
    nixl.faults["registerMem"] = lambda call: call() if next(calls) < 2 else 1 / 0

    with pytest.raises(NixlError, match="registerMem"):
        node()

    assert process_usage()["descriptors"] <= before


@pytest.mark.parametrize(
    ("backends", "sleeps"),
    [(["UCX"], True), (["LIBFABRIC"], False), (["UCX", "LIBFABRIC"], False)],
)
def test_only_ucx_gets_the_long_progress_delay(nixl, node, backends, sleeps):
    nixl.nixlAgent = Mock(side_effect=NixlError("far enough"))

    with pytest.raises(NixlError, match="far enough"):
        node(backends=backends)

    assert bool(nixl.nixlAgent.call_args.args[1].pthrDelay) is sleeps


def test_a_failed_post_ends_at_once(nixl, writer, peer):
    for error, really_call in [
        ("nixlBackendError", False),
        ("nixlBackendError", True),
        ("ERR", True),
        ("nixlRemoteDisconnectError", False),
    ]:
        nixl.fail("postXferReq", error, really_call)
        assert outcomes_of_a_write(writer, peer) == [BROKEN], error
        assert nixl.live_handles == 0


def test_a_failed_post_is_announced_before_it_waits_for_other_writes(nixl, writer, peer):
    nixl.never_finish_in_post()
    polled = threading.Event()
    nixl.faults["getXferStatus"] = lambda call: polled.set() or nixl.NIXL_IN_PROG
    sibling = writer.submit(peer.endpoint, [0])
    assert polled.wait(30)
    nixl.fail("postXferReq")

    failed = writer.submit(peer.endpoint, [1])
    assert wait_until(lambda: writer.outcomes(failed))[0] is UNKNOWN
    nixl.faults.clear()

    assert (writer.ending(sibling), writer.ending(failed)) == (DONE, BROKEN)


def test_a_disconnect_while_polling_ends_the_write(nixl, writer, peer):
    nixl.faults["postXferReq"] = lambda call: nixl.NIXL_IN_PROG
    nixl.fail("getXferStatus", "nixlRemoteDisconnectError")

    assert outcomes_of_a_write(writer, peer) == [BROKEN]


@pytest.mark.parametrize(("error", "ending"), [("nixlNotFoundError", DONE), ("ERR", BROKEN)])
def test_other_polling_errors_hold_the_write_open(nixl, writer, peer, error, ending):
    nixl.never_finish_in_post()
    nixl.fail("getXferStatus", error)
    fault, polls = nixl.faults["getXferStatus"], []
    nixl.faults["getXferStatus"] = lambda call: polls.append(1) or fault(call)

    write_id = writer.submit(peer.endpoint, [0])
    wait_until(lambda: len(polls) > 3)
    assert (writer.outcomes(write_id), nixl.live_handles) == ([UNKNOWN], 1)
    if ending is DONE:
        nixl.faults.clear()
    else:
        writer.transport.fence_writes([write_id])

    writer.ending(write_id)
    assert writer.outcomes(write_id) == [UNKNOWN, ending]


def test_a_failed_release_hides_no_ending(nixl, writer, peer):
    nixl.fail("releaseXferReq")
    assert outcomes_of_a_write(writer, peer) == [DONE]
    for error in ["nixlRemoteDisconnectError", "nixlBackendError"]:
        nixl.fail("postXferReq", error)
        assert outcomes_of_a_write(writer, peer) == [BROKEN]

    wait_until(lambda: writer.transport.open_handles == 0)
    nixl.live_handles = 0  # NIXL would not take them back, so they went with their agents.


def test_a_failed_detach_costs_only_the_agent(nixl, writer, peer):
    assert outcomes_of_a_write(writer, peer) == [DONE]
    nixl.fail("invalidateRemoteMD")

    writer.transport.detach(peer.endpoint)

    assert wait_until(lambda: writer.transport.attached_targets == 0)


def test_a_writer_survives_a_bug_and_logs_it(writer, peer, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(Agent, "post", lambda agent, handle: 1 / 0)
        assert outcomes_of_a_write(writer, peer) == [BROKEN]

    assert "ZeroDivisionError" in caplog.text


def test_a_writer_survives_a_wake_that_raises(peer, caplog):
    transport = NixlTransport(
        memoryview(bytearray(peer.endpoint.block_len)), peer.endpoint.block_len
    )
    transport.start(lambda: 1 / 0)
    try:
        for write_id in range(3):
            transport.submit(Write(write_id, peer.endpoint, [0], [0]))
            assert [completion.outcome for completion in wait_until(transport.poll)] == [DONE]
    finally:
        transport.close()
    assert "ZeroDivisionError" in caplog.text
