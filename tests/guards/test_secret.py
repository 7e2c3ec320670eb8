import logging
import os
from itertools import product

import pytest

from p2p import inquire
from tests.support.command import kvpeer
from tiering import Reason
from transports import Loss

SECRET = "correct horse battery staple"


@pytest.fixture
def secret_file(tmp_path):
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    return str(tmp_path / "secret")


@pytest.fixture
def server(serve, secret_file):
    return serve("--secret-file", secret_file)


def test_a_secret_is_the_same_however_it_is_given(server, tier, tmp_path, monkeypatch):
    monkeypatch.setenv("KVPEER_SECRET", SECRET)
    assert server.serves(tier())

    monkeypatch.setenv("KVPEER_SECRET", "a file wins over this")
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "copy").write_bytes(f"{SECRET} \r\n\r\n".encode(encoding))
        assert server.serves(tier(secret_file=str(tmp_path / "copy")))


def test_an_outsider_gets_no_answer(server, rogue, tier, tripwire, secret_file):
    causes = {None: "requires a secret", b"a guess": "secret differs"}
    for secret, inquiry in product(causes, (False, True)):
        outsider = rogue(server, secret=secret, advertise=tripwire.address)
        outsider.greet(inquiry)
        lost = outsider.receive()
        assert lost.loss is Loss.DENIED
        assert causes[secret] in lost.detail

    assert server.serves(tier(secret_file=secret_file))
    assert not tripwire.was_dialled()  # Metadata, status and blocks would all go that way.


def test_the_operator_of_a_node_without_it_is_told_why(server, tier, caplog):
    node = tier()

    result = node.load(server.keys, server.address).result()
    done = kvpeer("status", server.address)

    assert (result.reason, result.usable) == (Reason.DENIED, 0)
    assert (done.returncode, done.stdout) == (1, "")
    for told in (result.detail, caplog.text, node.status().failures[-1].detail, done.stderr):
        assert "it requires a secret and this node has none" in told


def test_a_node_with_a_secret_does_not_fall_back_to_plain_text(serve, tier, secret_file):
    server = serve()

    result = tier(secret_file=secret_file).load(server.keys, server.address).result()

    assert result.reason is Reason.DENIED
    assert inquire(server.address).status.counts.get("blocks_sent", 0) == 0


def test_the_secret_is_never_shown(serve, tier, monkeypatch, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("KVPEER_SECRET", SECRET)
    server, node = serve(), tier()
    assert server.serves(node)
    monkeypatch.setenv("KVPEER_SECRET", f"{SECRET}!")
    refused = tier().load(server.keys, server.address).result()
    assert refused.reason is Reason.DENIED

    env = {**os.environ, "KVPEER_SECRET": SECRET}
    shown = kvpeer("status", server.address, "--json", env=env)

    assert shown.returncode == 0
    everything = (shown, refused, node.settings, node.status(), caplog.text, capfd.readouterr())
    assert "horse" not in repr(everything)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot read"), (b" \r\n", "is empty"), (b"x" * 5000, "longer")]
)
def test_a_bad_secret_file_stops_the_node_rather_than_leaving_it_open(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "secret").write_bytes(content)

    done = kvpeer("serve", "--secret-file", tmp_path / "secret")

    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [("ab", "ba", Reason.COMPLETE), ("a", "ab", Reason.COMPLETE), ("a", "ba", Reason.DENIED)],
)
def test_two_nodes_share_if_each_accepts_the_others_first(
    tier, tmp_path, monkeypatch, ours, theirs, reason
):
    for name in "ab":
        (tmp_path / name).write_text(name)
    for variable, secret in zip(("KVPEER_SECRET", "KVPEER_SECOND_SECRET"), theirs, strict=True):
        monkeypatch.setenv(variable, secret)
    nodes = tier(secret_file=[tmp_path / name for name in ours]), tier()

    for asker, asked in (nodes, nodes[::-1]):
        assert asker.lookup([b"key"], asked.address).result().reason is reason
