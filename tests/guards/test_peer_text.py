"""Whatever a peer says is shown as text: it forges no log line and drives no terminal."""

import json

import msgspec
import pytest

from kvpeer.doctor.peer import PeerCheck
from p2p.core.messages import (
    VERSION,
    Connect,
    ConnectAck,
    Described,
    FetchBlocks,
    Hello,
    Lookup,
    TransferDone,
)
from p2p.core.status import Failure, PeerStatus, PoolStatus, Status
from tests.support.command import kvpeer
from tests.support.rogue import scripted_peer
from tests.support.waiting import wait_until
from tiering import Reason
from tiering.metrics import METRICS

NASTY = "[/red]%s\x1b[2J\x9b\r\nFORGED\u202e"
ESCAPED = r"[/red]%s\x1b[2J\x9b\r\nFORGED\u202e"

NASTY_STATUS = Status(
    address=NASTY,
    pool=PoolStatus(1, 64, 0, 0),
    peers=[PeerStatus(NASTY, NASTY)],
    tables={NASTY: 1},
    queued_bytes=0,
    counts={NASTY: 1},
    loads={NASTY: 1},
    load_seconds_buckets=[0] * 11,
    load_seconds_total=0,
    failures=[Failure(0, NASTY, NASTY)],
)


def assert_only_text(output):
    assert ESCAPED in output
    assert all(line.isprintable() for line in output.split("\n"))
    assert "\nFORGED" not in output


@pytest.fixture
def nasty_peer():
    """It describes itself, and refuses every request, in those words."""
    sent = iter(range(1, 1000))

    def answer(address, message):
        if isinstance(message, Connect):
            token = message.kvpeer.token
            hello = Hello(VERSION, 1, 1, 60, fields={NASTY: NASTY}, answers=token)
            yield Connect(NASTY, b"", 0, 1, 64, "", kvpeer=hello)
            if message.kvpeer.inquiry:
                yield Described(msgspec.json.encode(NASTY_STATUS))
            else:
                yield ConnectAck(address, stamp=(1, token, next(sent)))
        elif isinstance(message, Lookup | FetchBlocks):
            stamp = (1, message.stamp[0], next(sent))
            yield TransferDone(
                message.kv_request_id, False, 0, reason=NASTY, detail=NASTY, stamp=stamp
            )

    with scripted_peer(answer) as address:
        yield address


def test_in_a_result_and_the_log(tier, nasty_peer, caplog):
    node = tier()

    result = node.load([b"key"], nasty_peer).result()

    assert result.reason is Reason.TRANSFER_FAILED  # A made-up reason does not become a label.
    assert_only_text(result.detail)
    assert_only_text(caplog.text)
    assert list(node.status().loads) == ["transfer_failed"]


def test_in_the_log_of_a_server(tier, rogue, caplog):
    server = tier()

    rogue(server).link.send(server.address, msgspec.msgpack.encode({"type": NASTY}))

    wait_until(lambda: caplog.text)
    assert_only_text(caplog.text)


def test_in_labels():
    [healthy] = [metric for metric in METRICS if metric.name == "kvpeer_peer_healthy"]

    assert list(healthy.read(NASTY_STATUS)) == [(ESCAPED,)]


def test_in_status(nasty_peer):
    done = kvpeer("status", nasty_peer, "--peer-timeout-s", 60)

    assert done.returncode == 0
    assert_only_text(done.stdout)


def test_in_doctor(nasty_peer, capsys):
    for finding in PeerCheck(nasty_peer, {"peer_timeout_s": 60, "load_timeout_s": 120}).run():
        finding.show()

    assert_only_text(capsys.readouterr().out)


def test_in_json(nasty_peer):
    printed = kvpeer("status", nasty_peer, "--json", "--peer-timeout-s", 60).stdout

    assert printed.removesuffix("\n").isprintable()
    assert json.loads(printed)["failures"][0]["detail"] == NASTY
