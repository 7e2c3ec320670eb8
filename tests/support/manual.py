"""The commands that the manual shows."""

import itertools
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECIPES = "docs/recipes.md"


def blocks_in(page, language, heading=""):
    """The code of one language, on a page or under one of its headings."""
    text = (ROOT / page).read_text()
    text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0] if heading else text
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def lines_in(page, heading=""):
    script = re.sub(r" +# .*", "", blocks_in(page, "sh", heading))
    # A command goes on after a backslash, and within quotes.
    lines = re.findall(r"(?:'[^']*'|\\\n|[^\n])+", script)
    assert lines
    return [line.replace("\\\n", " ") for line in lines]


def commands_in(page, start, heading=""):
    """The words of each command that begins so."""
    return [shlex.split(line) for line in lines_in(page, heading) if line.startswith(start)]


def flags_in(page, start, heading=""):
    return [
        {flag: value for flag, value in itertools.pairwise(words) if flag.startswith("--")}
        for words in commands_in(page, start, heading)
    ]
