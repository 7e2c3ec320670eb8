import json
import os
import re

import pytest

from kvpeer import showcase
from kvpeer.commands.demo import demo
from kvpeer.console import BadInput, Failure
from kvpeer.showcase import Run
from tests.support.command import kvpeer

PROMPT = "The lighthouse keeper counted the ships that passed, and wrote each name in a book. " * 3


def run_demo(tmp_path, *flags):
    """Each row's cells after the time, by the row's name."""
    (tmp_path / "prompt").write_text(PROMPT)
    done = kvpeer("demo", "--prompt-file", tmp_path / "prompt", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^(\S.*?) +[\d.]+ s +(\d+) +(\S+) +(\S+)", done.stdout, re.MULTILINE)
    return {name: (int(loaded), reason, same) for name, loaded, reason, same in rows}


@pytest.mark.slow
def test_the_real_model_gives_the_same_tokens_three_ways(tmp_path):
    rows = run_demo(tmp_path)
    assert rows == {
        "recompute": (0, "-", "yes"),
        "load from peer": (48, "complete", "yes"),
        "peer frozen": (0, "stalled", "yes"),
    }


@pytest.mark.slow
def test_a_handoff_gives_the_same_tokens_as_one_process(tmp_path):
    rows = run_demo(tmp_path, "--handoff", "--model", "builtin")
    assert rows == {"recompute": (0, "-", "yes"), "hand-off": (240, "complete", "yes")}


@pytest.mark.slow
def test_a_killed_engines_successor_finds_its_blocks(tmp_path):
    rows = run_demo(tmp_path, "--restart", "--model", "builtin")
    assert rows == {"recompute": (0, "-", "yes"), "after a restart": (240, "complete", "yes")}


@pytest.mark.slow
def test_a_model_that_cannot_be_downloaded_points_to_the_built_in_one(tmp_path):
    done = kvpeer("demo", env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)})
    assert done.returncode == 1
    assert re.search("cannot download.*--model builtin", done.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("token_ids", "message"),
    [([1] * 16 + [256], "token id 256, .* end at 255"), ([255] * 8177, "needs 8193 tokens")],
    ids=["vocabulary", "length"],
)
def test_a_prompt_that_the_model_cannot_run_is_refused(tmp_path, token_ids, message):
    (tmp_path / "prompt").write_text(json.dumps({"prompt": token_ids}))
    with pytest.raises(BadInput, match=message):
        demo.__wrapped__("builtin", tmp_path / "prompt", settings={})


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (Run("load", 1, [8], loaded=16), "tokens differ"),
        (Run("load", 1, [7]), "nothing was loaded"),
    ],
)
def test_a_wrong_or_useless_load_fails_the_demo(monkeypatch, run, message):
    monkeypatch.setattr(showcase, "compare", lambda *_: [Run("recompute", 1, [7]), run])
    with pytest.raises(Failure, match=message):
        demo.__wrapped__(settings={})
