"""What is in deploy/."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"
ALERTS = (CHART / "alerts.yaml").read_text()
RULES = [rule for group in yaml.safe_load(ALERTS)["groups"] for rule in group["rules"]]
PANELS = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]


def program(name):
    found = shutil.which(name) or shutil.which(name, path=ROOT / ".venv-kubernetes" / "bin")
    return found or pytest.skip(f"{name} is missing: see tests/README.md")
