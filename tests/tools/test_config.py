"""`--config`, the log and each command's help."""

import json
import subprocess
from datetime import datetime

import pytest

from tests.support.caches import LAYOUT, put
from tests.support.command import KVPEER, serving
from tests.support.handoff import prompt
from tests.support.ports import reserved_ports
from tests.tools.test_models import report, run
from tiering import Tier, attach


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_file_serves_the_node_and_the_commands_and_flags_win(tmp_path, encoding):
    (tmp_path / "secret").write_text("shared")
    with reserved_ports(2) as port:
        lines = [f'listen = "127.0.0.1:{port}"', f'peers = ["127.0.0.1:{port}"]', "max_peers = 9"]
        lines += ['capacity = "2MiB"', 'secret_file = "secret"', "verify = false"]
        lines += ["[commands]", f'listen = ":{port + 1}"']
        (config := tmp_path / "kvpeer.toml").write_text("\r\n".join(lines), encoding)
        with serving("--config", config, "--capacity", "1MiB") as node:
            assert node.address == f"127.0.0.1:{port}"
            assert report("status", "--config", config)["pool"]["bytes"] == 1 << 20
            assert report("evict", "--all", "--config", config)["nodes"] == {node.address: 0}
            assert "denied" in str(run("status", node.address).exception)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('capcity = "1GiB"', "unknown setting 'capcity'; did you mean 'capacity'"),
        ('"socket-mode" = "660"', "did you mean 'socket_mode'"),
        ("socket_mode = 660", "'socket_mode': expected text in quotes"),
        ("capacity = 64GiB", "line 1"),
        ('secret_file = "~nobody-at-all/x"', "no home folder"),
        ("max_peers = 0", "bad setting 'max_peers'"),
        ('[commands]\ncapacity = "1GiB"', "unknown setting 'capacity'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_by_any_command(tmp_path, text, complaint):
    (config := tmp_path / "kvpeer.toml").write_text(text)
    for command in ("serve", "status"):
        said = str(run(command, "--config", config).exception)
        assert complaint in said and str(config) in said


def test_help_shows_what_matters_to_each_command():
    assert "--failure-policy" not in run("status", "--help").stdout
    assert "--secret-file" in run("status", "--help").stdout
    for_operators, lab = run("--help").stdout.split("Trying and testing")
    assert "  evict " in for_operators and "  chaos " in lab and "  chaos " not in for_operators


@pytest.mark.parametrize("kind", ["text", "json"])
def test_the_log_tells_the_nodes_story(tmp_path_factory, kind):
    path = tmp_path_factory.mktemp("s") / "node"
    with reserved_ports(1) as port, Tier(LAYOUT, "1MiB", peers=[f"127.0.0.1:{port}"]) as peer:
        flags = (
            f"--socket={path} --listen=127.0.0.1:{port} --peers={peer.address} --log-format={kind}"
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*KVPEER, "serve", *flags.split()], **pipes) as node:
            assert node.stdout.readline().startswith("listening on")
            with attach(LAYOUT, path) as engine:
                put(engine, prompt("a"))
                engine.name_weights("new")
                engine.status()
            node.terminate()
            lines = node.stderr.read().splitlines()
    rows = [json.loads(line).values() if kind == "json" else line.split(None, 2) for line in lines]
    assert all(
        datetime.fromisoformat(at).tzinfo and level.lower() == "info" for at, level, _ in rows
    )
    story = "\n".join(message for _, _, message in rows)
    for event in [
        f"an engine has attached, with the model {LAYOUT.short_id} a",
        f"now has the model {LAYOUT.with_weights('new').short_id}",
        f"connected to the peer {peer.address}",
        "gave away 8 of 8 blocks",
    ]:
        assert event in story
