"""The Python examples in a release's docs run on today's code."""

import re
from contextlib import ExitStack
from functools import partialmethod

import prometheus_client
import pytest

from tiering import Layout, Tier

PAGES = ["README.md", "library.md", "handoff.md", "operations.md", "reliability.md", "wire.md"]


def examples(release):
    pages = [release.root / "README.md", *release.root.glob("docs/*.md")]
    pattern = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return {page.name: found for page in pages if (found := pattern.findall(page.read_text()))}


@pytest.fixture(autouse=True)
def _contained(monkeypatch, tmp_path):
    """Examples leave files, metrics and open tiers behind, and a busy machine may stall them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    start = Tier.__init__
    with ExitStack() as stack:

        def start_and_close_later(tier, *arguments, **settings):
            start(tier, *arguments, **settings)
            stack.callback(tier.close)

        patient = partialmethod(start_and_close_later, stall_timeout_s=60)
        monkeypatch.setattr(Tier, "__init__", patient)
        yield


def test_no_page_is_left_out(release):
    assert set(examples(release)) == {*PAGES, "fleet.md"}


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.slow
def test_the_examples_run(release, page):
    for example in examples(release)[page]:
        exec(example, {})


def test_the_fleet_example_runs_on_loopback(release, capsys):
    (example,) = examples(release)["fleet.md"]
    holder, other = (Tier(Layout(block_bytes=2 << 20), "4MiB") for _ in range(2))
    holder.put([b"key"], [bytes(2 << 20)])
    local = {
        'listen="10.0.0.1:5710"': 'listen="127.0.0.1:0"',
        '"10.0.0.1:5710", ': "",
        "10.0.0.2:5710": holder.address,
        "10.0.0.3:5710": other.address,
        "64GiB": "4MiB",
    }
    for there, here in local.items():
        example = example.replace(there, here)
    assert "10.0." not in example

    exec(example, {"keys": [b"key"]})
    assert "usable=1" in capsys.readouterr().out
