import os
import resource
import signal
import socket
import threading
from contextlib import closing

import pytest

from kvpeer.doctor.findings import Verdict
from kvpeer.doctor.layouts import compare_layouts
from kvpeer.doctor.machine import check_locked_memory, check_machine
from kvpeer.doctor.peer import PeerCheck
from p2p import Layout, Settings, open_transport
from p2p.interface import NO_MODEL
from tests.support.command import kvpeer, serving
from tests.support.rogue import Tripwire, answer_as_stock, scripted_peer
from tiering import Model, Parts, Tier
from transports import Completion, Outcome
from transports.nixl import NixlTransport

OK, WARNING, FAILED = Verdict.OK, Verdict.WARNING, Verdict.FAILED


def by_check(findings):
    found = {finding.check: finding for finding in findings}
    assert all(finding.fix for finding in found.values() if finding.verdict is FAILED)
    return found


def failure(peer, **settings):
    """The step that failed, which must be the last one taken."""
    *passed, last = by_check(PeerCheck(peer, settings).run()).values()
    assert FAILED not in [finding.verdict for finding in passed]
    assert last.verdict is FAILED, last
    return f"{last.check}: {last.text}"


def model(dtype):
    return Model("tiny", 1024, 16, {"dtype": dtype})


@pytest.mark.slow
def test_a_healthy_peer_passes_and_two_that_differ_fail():
    with Tier(model("float16"), "4KiB") as half, Tier(model("float32"), "4KiB") as full:
        alone = kvpeer("doctor", half.address)
        both = kvpeer("doctor", half.address, full.address)

    assert (alone.returncode, alone.stderr) == (0, "")
    assert "FAIL" not in alone.stdout
    for step in ("NIXL", "path", "fence", "locked memory", "reach", "dial-back", "handshake"):
        assert f" {step} " in alone.stdout
    assert "UCX picked cma" in alone.stdout
    assert both.returncode == 1
    assert both.stdout.count("it wrote a test block into this process by cma") == 2
    assert "'float16' on the first, and 'float32' on the second" in both.stdout
    assert "fix: start both with the same dtype" in both.stdout


def test_it_names_tcp_when_cma_is_refused():
    assert "use TCP" in by_check(check_machine(Settings(allow_cma=False)))["path"].text
    found = by_check(check_machine(Settings(allow_cma=False, stock_peers=True)))

    assert "tcp/lo" in found["path"].text
    assert found["fence"].verdict is OK


def test_it_notices_a_fence_that_does_nothing(monkeypatch):
    monkeypatch.setattr(NixlTransport, "fence_window", lambda _: None)

    fence = by_check(check_machine(Settings()))["fence"]

    assert fence.verdict is FAILED
    assert "landed late" in fence.text


def test_a_machine_that_cannot_listen_or_start_nixl():
    with closing(Tripwire()) as taken:
        found = by_check(check_machine(Settings(listen=taken.address, backends=("Pigeon",))))

    assert (found["listen"].verdict, found["NIXL"].verdict) == (FAILED, FAILED)
    assert "no back end 'Pigeon'" in found["NIXL"].text


@pytest.mark.parametrize(
    ("limit", "has_rdma", "verdict"),
    [(8 << 20, True, WARNING), (8 << 20, False, OK), (resource.RLIM_INFINITY, True, OK)],
)
def test_a_locked_memory_limit_matters_only_with_rdma(limit, has_rdma, verdict):
    assert check_locked_memory(limit, has_rdma).verdict is verdict


def test_a_closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        assert failure(f"127.0.0.1:{bound.getsockname()[1]}") == "reach: the connection was refused"


def test_a_forbidden_address():
    with closing(Tripwire()) as tripwire:
        assert "not on the allow-list" in failure(tripwire.address, allow=("127.0.0.1",))
        assert not tripwire.was_dialled()


def test_another_kind_of_service():
    def greet():
        with listener.accept()[0] as connection:
            connection.sendall(b"SSH-2.0-example\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        assert "not a KV peer" in failure(f"127.0.0.1:{listener.getsockname()[1]}")


def test_a_frozen_peer():
    with serving("--capacity", "1MiB") as server:
        server.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.pid, os.WSTOPPED)
        assert "says nothing" in failure(server.address, peer_timeout_s=0.2)


def test_each_way_for_secrets_to_differ(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ours.write_text("one")
    theirs.write_text("another")
    with Tier(Layout(64), 64, secret_file=str(theirs)) as locked, Tier(Layout(64), 64) as open:
        assert "requires a secret" in failure(locked.address)
        assert "secret differs" in failure(locked.address, secret_file=str(ours))
        assert "it has none" in failure(open.address, secret_file=str(ours))
        findings = PeerCheck(locked.address, {"secret_file": str(theirs)}).run()
        assert [finding.verdict for finding in findings] == [OK] * 4


def test_a_peer_that_does_not_admit_us():
    with Tier(Layout(64), 64, allow=["127.0.0.2"]) as tier:
        assert failure(tier.address).startswith("admission: it does not admit user")


def test_a_peer_that_cannot_dial_back():
    with Tier(Layout(64), 64) as tier:
        cause = failure(tier.address, advertise="127.0.0.1:1", peer_timeout_s=0.5)
    assert cause.startswith("dial-back: ")


def test_a_peer_that_gives_itself_an_address_that_nobody_can_dial():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        port = bound.getsockname()[1]
        with Tier(Layout(64), 64, listen=f"127.0.0.2:{port}", advertise="127.0.0.1"):
            found = by_check(PeerCheck(f"127.0.0.2:{port}", {}).run())

    assert found["own address"].verdict is WARNING
    assert "advertise" in found["own address"].fix


@pytest.mark.parametrize(
    ("outcome", "cause"), [(Outcome.REFUSED, "transfer_failed"), (Outcome.DONE, "wrong bytes")]
)
def test_a_peer_whose_writes_go_nowhere(outcome, cause):
    def open_broken(*arguments):
        transport = open_transport(*arguments)
        transport.submit = lambda write: transport._report(Completion(write.id, outcome))
        return transport

    with Tier(Layout(64), 64, parts=Parts(transport=open_broken)) as tier:
        said = failure(tier.address)

    assert said.startswith("data path: ")
    assert cause in said


def test_the_data_path_of_a_stock_peer_is_not_checked():
    with scripted_peer(answer_as_stock) as address:
        found = by_check(PeerCheck(address, {}).run())

    assert [finding.verdict for finding in found.values()] == [OK, OK, OK, WARNING]
    assert "cannot be checked" in found["data path"].text


def test_layouts_are_compared_field_by_field():
    first = Layout(64, "abc", "0", {"model": "tiny", "dtype": "float16"})
    second = Layout(128, "", "1", {"model": "tiny"})

    found = by_check(compare_layouts(first, second))

    assert {name: finding.verdict for name, finding in found.items()} == {
        "model": OK,
        "dtype": WARNING,
        "block_bytes": FAILED,
        "hash_seed": FAILED,
        "fingerprint": WARNING,
    }
    assert "PYTHONHASHSEED" in found["hash_seed"].fix


def test_equal_fingerprints_cover_the_fields_that_a_stock_peer_leaves_out():
    findings = compare_layouts(Layout(64, "abc", "0", {"model": "tiny"}), Layout(64, "abc", "0"))

    assert [finding.verdict for finding in findings] == [OK] * 3


def test_no_setting_is_advised_between_vllm_and_a_node_of_another_kind():
    [finding] = compare_layouts(Model("tiny", 64, 16).layout, Layout(128, "abc", "0"))

    assert (finding.verdict, finding.check) == (FAILED, "kind")
    assert "only the second has vLLM's keys" in finding.text


def test_a_node_that_waits_for_its_first_engine_is_not_of_another_kind():
    [finding] = compare_layouts(NO_MODEL, Layout(128, "abc", "0"))

    assert finding.text == "the first has no model yet"
