"""The chart in a real API server, and the node that it describes in namespaces of its own."""

import base64
import configparser
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import yaml

from kvpeer.files.config import read_config
from tests.deploy.files import CHART, DEPLOY, ROOT, RULES, program
from tests.deploy.fleet import poll
from tests.deploy.kubernetes import api_server
from tests.support.caches import LAYOUT, intact, put
from tests.support.handoff import prompt
from tiering import attach, parse_params

pytestmark = pytest.mark.slow

EVERY_OPTION = Path(__file__).with_name("every_option.yaml")


def rendered(*flags, name="kvpeer"):
    command = [program("helm"), "template", name, CHART, "--kube-version=1.30.0", *flags]
    manifests = filter(None, yaml.safe_load_all(subprocess.check_output(command)))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in manifests}


def test_an_api_server_accepts_the_chart_and_the_examples(tmp_path):
    with api_server(tmp_path) as cluster:
        cluster.run("helm", "install", "kvpeer", CHART)
        secret = cluster.get("secret/kvpeer")["data"]
        cluster.run("helm", "upgrade", "kvpeer", CHART, "--set=capacityGiB=32")
        assert cluster.get("secret/kvpeer")["data"] == secret
        assert len(base64.b64decode(secret["secret"])) == 48

        cluster.define("PodMonitor"), cluster.define("PrometheusRule")
        cluster.run("helm", "install", "all", CHART, "--values", EVERY_OPTION)
        assert cluster.get("prometheusrule/all")["spec"]["groups"][0]["rules"] == RULES
        strictly = "kubectl", "apply", "--validate=strict", "--dry-run=server", "--filename"
        cluster.run(*strictly, DEPLOY / "examples")
        for flags in [(), ("--values", EVERY_OPTION)]:  # Helm itself may drop an unknown field.
            manifests = yaml.safe_dump_all(rendered(*flags, name="other").values())
            cluster.run(*strictly, "-", input=manifests)
        misspelt = manifests.replace("priorityClassName", "priorityClass")
        assert "priorityClass" in cluster.attempt(*strictly, "-", input=misspelt).stderr


def test_every_option_gives_a_config_that_the_node_takes(tmp_path):
    text = rendered("--values", EVERY_OPTION)["Secret/kvpeer-config"]["stringData"]["kvpeer.toml"]
    (tmp_path / "config").write_text(text)
    config = read_config(tmp_path / "config", is_for_serve=True)
    assert (config["max_peers"], config["peers"]) == (256, "redis://:password@redis:6379/1")


@pytest.mark.usefixtures("namespaces")
def test_the_node_starts_as_rendered_and_not_as_root_on_the_ports_of_its_policy(tmp_path_factory):
    """A script stands in for the kubelet. Only the interpreter's own files are read as by root."""
    folder = tmp_path_factory.mktemp("s")
    flags = "capacityGiB=0.0625,disk.enabled=true,disk.capacity=1GiB"
    manifests = rendered(f"--set={flags}")
    pod = manifests["DaemonSet/kvpeer"]["spec"]["template"]["spec"]
    [node], [init], user = pod["containers"], pod["initContainers"], pod["securityContext"]
    script = ["ip link set lo up", *(f"mount -t tmpfs tmpfs {at}" for at in ("/run", "/var/cache"))]
    script += [f"cp -a /etc {folder}/etc", f"mount --bind {folder}/etc /etc"]
    for mount in (each for each in node["volumeMounts"] if each["name"] != "tmp"):
        (folder / mount["name"]).mkdir(0o755)
        script += [f"mount --mkdir --bind {folder / mount['name']} {mount['mountPath']}"]
    for name, text in manifests["Secret/kvpeer-config"]["stringData"].items():
        (folder / "config" / name).write_text(text)
    env = {each["name"]: each["value"] for each in node["env"] if "value" in each}
    env = {**os.environ, **env, "KVPEER_SECRET": "only for this test"}
    as_user = f"""setpriv --reuid={user["runAsUser"]} --regid={user["runAsGroup"]} --clear-groups
        --inh-caps=+dac_read_search --ambient-caps=+dac_read_search""".split()
    kvpeer = [*as_user, sys.executable, "-m", "kvpeer"]
    arguments = [argument.replace("$(POD_IP)", "127.0.0.1") for argument in node["args"]]
    script += ["echo 127.0.0.1 kvpeer.default.svc >/etc/hosts", shlex.join(init["command"])]
    script += [f"exec {shlex.join([*kvpeer, *node['command'][1:], *arguments])}"]

    command = ["unshare", "--mount", "--net", "sh", "-ec", "\n".join(script)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as own:
        try:
            assert own.stdout.readline() == b"listening on 127.0.0.1:5710\n", own.stderr.read()
            assert psutil.Process(own.pid).uids() == (5710,) * 3
            with closing(attach(LAYOUT, folder / "socket" / "node")) as engine:
                assert put(engine, keys := prompt("a")) == intact(engine, keys) == 8
                poll(lambda: engine.status().disk.stored == 8)

            inside = ["nsenter", f"--target={own.pid}", "--mount", "--net"]
            sockets = subprocess.check_output([*inside, "ss", "-Hltn"], text=True)
            ports = {int(line.split()[3].rpartition(":")[2]) for line in sockets.splitlines()}
            rules = manifests["NetworkPolicy/kvpeer"]["spec"]["ingress"]
            admitted = {port["port"] for rule in rules for port in rule["ports"]}
            assert ports == admitted - {5711, 6711} == {p["containerPort"] for p in node["ports"]}

            [job] = yaml.safe_load_all((DEPLOY / "examples" / "evict.yaml").read_text())
            [evict] = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
            for words, said in [(["status"], b"1/1 up"), (evict["command"][1:], b"from 1 node")]:
                assert said in subprocess.check_output([*inside, *kvpeer, *words], env=env)
            own.terminate()
            log = [json.loads(line)["message"] for line in own.stderr]
        finally:
            own.kill()
    assert own.returncode == 0 and log[-1] == "stopped"
    assert f"an engine has attached, with the model {LAYOUT.short_id} a" in log


def test_the_unit_and_its_config_agree():
    (unit := configparser.ConfigParser()).read(DEPLOY / "kvpeer.service")
    config, service = read_config(DEPLOY / "kvpeer.toml", is_for_serve=True), unit["Service"]
    assert Path(config["socket"]).parent == Path("/run", service["RuntimeDirectory"])
    assert Path(config["disk"]) == Path("/var/cache", service["CacheDirectory"])


@pytest.mark.parametrize("name", ["Dockerfile", "engine.Dockerfile"])
def test_the_dockerfile_copies_all_that_the_wheel_is_built_from(name):
    lines = re.findall(r"^COPY (?!--|deploy)(.*) \S+$", (DEPLOY / name).read_text(), re.MULTILINE)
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
