"""Prints the lowest version that pyproject.toml admits of everything that a user may install."""

import re
import tomllib
from pathlib import Path

pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
extras = pyproject["project"]["optional-dependencies"]
del extras["dev"]  # constraints.txt pins those.
groups = [pyproject["build-system"]["requires"], pyproject["project"]["dependencies"]]
for group in [*groups, *extras.values()]:
    for requirement in group:
        bound = re.fullmatch(r"([\w-]+)>=([\d.]+)(,<[\d.]+)?", requirement)
        assert bound, f"{requirement} needs a lower bound"
        print(f"{bound[1]}=={bound[2]}")
