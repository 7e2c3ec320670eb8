import os
import socket
import sys
from types import SimpleNamespace

import pytest

from kvpeer.commands.chaos import _show_list, _show_reports
from kvpeer.console import how_to_install, plain, show_table
from kvpeer.lab.chaos.scenarios import SCENARIOS
from p2p.core.settings import Settings
from tests.support.command import kvpeer, make_snapshot


def test_help_has_every_setting_and_imports_nothing_heavy():
    done = kvpeer("serve", "--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"nixl", "torch", "transformers", "redis"}
    for name in Settings.__struct_fields__:
        assert f"--{name.replace('_', '-')} " in done.stdout


def test_text_stays_text(capsys):
    assert plain("é\x1b[2J\n\u202e") == r"é\x1b[2J\n\u202e"
    show_table(["[b]name"], [["[/red] :smile: \x07"]])
    printed = capsys.readouterr().out
    assert "[b]name" in printed
    assert r"[/red] :smile: \x07" in printed


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_no_word_is_broken_on_a_narrow_terminal(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    longest = max((scenario.name for scenario in SCENARIOS), key=len)
    figures = {"fallback_s": 1.2, "slots_back_s": 5, "blocks_kept": 100, "blocks_requested": 256}
    figures |= {"wrong_bytes": 0, "leaks": {"descriptors": 2}, "figures": {}}
    detail = "[2001:db8::17]:5710: config.rope_parameters is 'linear' here and 'default' there"

    _show_reports([SimpleNamespace(name=longest, passed=True, **figures)])
    show_table(["failed load", "reason", "detail"], [["3 s ago", "transfer_failed", detail]])
    _show_list(SCENARIOS[:1], as_json=False)

    printed = capsys.readouterr().out
    words = f"{longest} Verdict passed 1,200 descriptors transfer_failed {detail}"
    assert set(printed.split()) >= {*words.split(), *SCENARIOS[0].summary.split()}
    assert max(map(len, printed.splitlines())) <= columns


def test_a_missing_extra_is_installed_by_the_names_of_its_own_packages():
    assert how_to_install("plot").startswith("pip install 'matplotlib>=")
    packages = how_to_install("transformers").split()[2:]
    assert [package.split(">")[0].split("<")[0] for package in packages] == [
        "'torch",
        "'transformers",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fetch PEER --keys bad --out out", r"bad:2: '\x1b' in"),
        ("fetch PEER --keys absent --out out", "absent: No such file"),
        ("fetch PEER --keys good --out absent/out", "absent/out: cannot write there"),
        ("fetch PEER --keys good --out .", "must be a regular file"),
        ("fetch PEER --keys good --out good", "would replace the input"),
        ("fetch PEER --keys good --out out --timeout 0", "--timeout must be"),
        ("fetch PEER --keys good --out out --stall-timeout-s soon", "'stall_timeout_s'"),
        ("fetch PEER --model builtin --out out", "--model with --prompt-file"),
        ("fetch PEER,nowhere --keys good --out out", "the port is missing"),
        ("lookup PEER --keys .", "Is a directory"),
        ("serve --load good --capacity 4KiB", "need 8 KiB (8192 bytes), but --capacity is 4 KiB"),
        ("serve --load bad", "bad: not a complete safetensors file"),
        ("serve --capacity lots", "--capacity: 'lots' is not a size"),
        ("serve --capacity 900TiB", "--capacity is 900 TiB, but this host or container has"),
        ("serve --socket node --capacity 64", "64 bytes, too few for an engine"),
        ("serve --max-queued-bytes lots", "'max_queued_bytes': 'lots' is not a size"),
        ("serve --listen nowhere", "nowhere"),
        ("status 25711", "the host is missing; give HOST:PORT, as in 127.0.0.1:25711"),
        ("serve --allow ,", "--allow is empty"),
    ],
)
def test_bad_input_gets_one_line_before_any_peer_is_dialled(tmp_path, line, message):
    make_snapshot(tmp_path / "good")
    (tmp_path / "bad").write_text("00\n\x1b[31m\n")
    with socket.create_server(("127.0.0.1", 0)) as peer:
        address = f"127.0.0.1:{peer.getsockname()[1]}"
        done = kvpeer(*line.replace("PEER", address).split(), cwd=tmp_path)
        peer.setblocking(False)
        with pytest.raises(BlockingIOError):
            peer.accept()
    assert (done.returncode, done.stdout) == (2, "")
    [only_line] = done.stderr.splitlines()
    assert message in only_line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "good"]
