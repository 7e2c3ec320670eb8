"""What is in deploy/."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MANIFESTS = {
    f"{manifest['kind']}/{manifest['metadata']['name']}": manifest
    for manifest in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
}
POD = MANIFESTS["DaemonSet/kvpeer"]["spec"]["template"]
[NODE] = POD["spec"]["containers"]
FLAGS = dict(argument.split("=", 1) for argument in NODE["args"])
ALERTS = (DEPLOY / "alerts.yaml").read_text()
RULES = [rule for group in yaml.safe_load(ALERTS)["groups"] for rule in group["rules"]]
PANELS = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is missing: see Development in the README")
