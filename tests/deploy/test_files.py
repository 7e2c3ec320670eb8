"""What can be said of deploy/ without running a fleet."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from p2p import Settings
from p2p.core.sizes import parse_size
from p2p.parts import SECOND_SECRET_VARIABLE, SECRET_VARIABLE
from tests.deploy.files import DEPLOY, FLAGS, MANIFESTS, NODE, POD, ROOT, program
from tiering import parse_params

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", MANIFESTS)
@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_each_manifest_fits_kubernetes_schema(name, version):
    assert kubernetes_validate.validate(MANIFESTS[name], version, strict=True) == version


def test_the_schema_would_catch_a_misspelt_field():
    service = MANIFESTS["Service/kvpeer"] | {"spec": {"clusterIp": "None"}}
    with pytest.raises(kubernetes_validate.ValidationError, match="clusterIp"):
        kubernetes_validate.validate(service, "1.37", strict=True)


def test_the_manifests_agree_with_each_other_and_with_the_defaults():
    service, policy = MANIFESTS["Service/kvpeer"], MANIFESTS["NetworkPolicy/kvpeer"]["spec"]
    ports = {port["name"]: port["containerPort"] for port in NODE["ports"]}
    [engine] = MANIFESTS["Deployment/llm"]["spec"]["template"]["spec"]["containers"]
    settings, labels = Settings(), POD["metadata"]["labels"]

    assert service["spec"]["selector"] == policy["podSelector"]["matchLabels"] == labels
    assert FLAGS["--peers"] == f"dns://{service['metadata']['name']}:{ports['control']}"
    assert FLAGS["--listen"] == f"$(POD_IP):{ports['control']}"
    assert FLAGS["--metrics"] == f"$(POD_IP):{ports['metrics']}"
    assert {variable["name"] for variable in NODE["env"]} == {
        "POD_IP",
        SECRET_VARIABLE,
        SECOND_SECRET_VARIABLE,
    }
    assert (
        json.loads(engine["args"][-1])["kv_connector_extra_config"]["attach"] == FLAGS["--socket"]
    )
    for container in (NODE, engine):
        assert container["volumeMounts"][0]["mountPath"] == str(Path(FLAGS["--socket"]).parent)
    stopping_s = settings.evacuate_timeout_s + settings.drain_timeout_s
    assert POD["spec"]["terminationGracePeriodSeconds"] > stopping_s
    memory = NODE["resources"]["requests"]["memory"]
    assert parse_size(f"{memory}B") > parse_size(FLAGS["--capacity"])


def test_prometheus_still_finds_a_node_that_is_not_ready():
    [job] = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())["scrape_configs"]
    [dns] = job["dns_sd_configs"]
    service = MANIFESTS[f"Service/{dns['names'][0].partition('.')[0]}"]["spec"]

    assert service["publishNotReadyAddresses"] and service["selector"] == POD["metadata"]["labels"]
    assert FLAGS["--metrics"].endswith(f":{dns['port']}")


def test_the_dockerfile_copies_all_that_the_wheel_is_built_from():
    lines = re.findall(r"^COPY (.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = ["pyproject.toml", pyproject["project"]["readme"], *packages]

    assert set(" ".join(lines).split()) == {Path(path).parts[0] for path in needed}


def test_the_two_requests_name_one_hand_off():
    bodies = re.findall(r"--json '(.*?)'", (DEPLOY / "README.md").read_text(), re.DOTALL)
    prefill, decode = (parse_params(json.loads(body)["kv_transfer_params"]) for body in bodies)

    [producer] = decode.producers
    assert (producer.address, producer.id) == ("10.0.0.5:5710", prefill.offer_id)


@pytest.mark.parametrize(
    "command",
    ["check config deploy/prometheus.yaml", "test rules tests/deploy/alerts_test.yaml"],
)
def test_promtool_accepts_the_job_and_the_rules(command):
    arguments = [program("promtool"), *command.split()]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
