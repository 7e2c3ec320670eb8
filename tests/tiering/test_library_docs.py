import re
from pathlib import Path

import pytest

from kvpeer.files.snapshot import Snapshot

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    examples("library.md") + examples("../README.md"),
    ids=["tier", "transformers", "readme"],
)
def test_the_examples_pass_their_own_assertions(example):
    assert "assert " in example
    exec(example, {})


def test_the_example_snapshot_is_readable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples("command.md")[0], {})
    assert len(Snapshot(tmp_path / "blocks.safetensors").keys) == 64
