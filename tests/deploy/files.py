"""What is in deploy/."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MANIFESTS = {m["kind"]: m for m in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
POD = MANIFESTS["DaemonSet"]["spec"]["template"]
[NODE] = POD["spec"]["containers"]
FLAGS = dict(argument.split("=", 1) for argument in NODE["args"])
ALERTS = (DEPLOY / "alerts.yaml").read_text()
RULES = [rule for group in yaml.safe_load(ALERTS)["groups"] for rule in group["rules"]]
PANELS = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]


def program(name):
    """`.ci/run` installs conda-forge's build, since Debian's cannot discover Kubernetes' pods."""
    path = shutil.which(
        name, path=f"{ROOT / '.venv-prometheus/bin'}{os.pathsep}{os.environ['PATH']}"
    )
    return path or pytest.skip(f"{name} is not installed: see Development in the README")
