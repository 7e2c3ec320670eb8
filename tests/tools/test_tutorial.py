"""The manual, as a newcomer meets it."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.manual import ROOT, blocks_in
from tests.support.ports import reserved_ports

LIBRARY = ("transports", "p2p", "tiering")
MANUAL = [ROOT / "README.md", ROOT / "deploy/README.md", *ROOT.glob("docs/*.md")]
NOTES = [
    ROOT / "tests/README.md",
    *(page for name in LIBRARY for page in (ROOT / name).rglob("*.md")),
]
PAGES = [*MANUAL, *NOTES, ROOT / "CHANGELOG.md"]


def words(text):
    return [line.split() for line in text.splitlines()]


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path_factory):
    folder, page = tmp_path_factory.mktemp("t"), "docs/tutorial.md"
    (folder / "ask.py").write_text(blocks_in(page, "python"))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with reserved_ports(3) as port:
        script = re.sub(r"571([02])", lambda last: str(port + int(last[1])), blocks_in(page, "sh"))
        options = {"cwd": folder, "env": environment, "text": True, "start_new_session": True}
        with subprocess.Popen(["bash", "-c", script], stdout=subprocess.PIPE, **options) as shell:
            try:
                printed = words(shell.communicate()[0])
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)

    shown = words(blocks_in(page, "text"))
    assert [line for line in printed if line in shown] == shown, printed


def test_every_link_leads_to_a_page_and_a_heading():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > len(PAGES)
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), (page.name, name)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
            assert anchor in anchors, (page.name, name, anchor)
