"""The recipes as they are written, on two hosts. tests/vllm runs their `vllm serve` commands."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvpeer.contents import block_for
from tests.support.machines import Site
from tests.support.manual import RECIPES, blocks_in, lines_in
from tests.support.waiting import wait_until
from tiering import Model, attach

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces")]

OLD = Model("HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 1, {"label.weights": "old"})
NEW = Model.from_layout(OLD.layout.with_weights("new"))
DROP_ALL = """nft 'add table inet filter
add chain inet filter input { type filter hook input priority 0; policy drop; }
add rule inet filter input ct state established,related accept
add rule inet filter input iif lo accept'"""


def here(text):
    return text.replace("0.0.5:", "0.0.1:").replace("0.0.6:", "0.0.2:").replace("10.0.", "10.77.")


class Host:
    def __init__(self, machine, home, stack):
        self.home, self.stack = home, stack
        self.inside = ["nsenter", f"--target={machine.pid}", "--net", "--mount", f"--wd={home}"]
        self.env = {"HOME": home, "KVPEER_CONFIG": home / "kvpeer.toml"}
        self.env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.env |= {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        config = here(blocks_in(RECIPES, "toml")).replace('"4GiB"', '"64MiB"')
        own = re.sub(r'(listen|metrics) = "10.77.0.1', rf'\1 = "{machine.ip}', config)
        (home / "kvpeer.toml").write_text(own)

    def run(self, *lines):
        command = [*self.inside, "bash", "-ec", here("\n".join(lines))]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def follow(self, heading):
        return self.run(*lines_in(RECIPES, heading))

    def serve(self, heading):
        [line] = [each for each in lines_in(RECIPES, heading) if each.startswith("kvpeer serve")]
        command = [*self.inside, *line.removesuffix("&").split()]
        self.node = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE)
        self.stack.enter_context(self.node), self.stack.callback(self.node.kill)
        assert self.node.stdout.readline().startswith(b"listening on")

    def attach(self, model):
        return self.stack.enter_context(attach(model, self.home / "kvpeer.sock"))


def store(engine, model, salt=""):
    keys = model.keys([1, 2, 3], salt)
    assert engine.put(keys, [block_for(key, 4096) for key in keys]) == 3
    return keys


def usable(engine, keys):
    with engine.load(keys) as load:
        return load.result().usable


def test_each_recipe_does_what_it_says(tmp_path_factory):
    """One test, since each recipe needs the fleet as the one before left it."""
    with Site() as site, ExitStack() as stack:
        a, b = hosts = [Host(m, tmp_path_factory.mktemp("h"), stack) for m in site.machines(2)]
        make_secret, *_, status = lines_in(RECIPES, "Start with vLLM")
        a.run(make_secret, f"cp -p secret {b.home}")
        open_ports, doctor = lines_in(RECIPES, "Open a firewall")
        for host in hosts:
            host.run(DROP_ALL, open_ports)
            host.serve("Start with vLLM")
        first, second = a.attach(OLD), b.attach(OLD)
        assert "2/2 up" in a.run(status) and "No check failed" in a.run(doctor)
        assert usable(second, kept := store(first, OLD)) == 3

        tenant = store(second, OLD, "acme")
        answer = json.loads(a.follow("Add a router"))
        assert answer.keys() == json.loads(blocks_in(RECIPES, "json")).keys()
        assert [row["tokens"] for row in answer["holders"]] == [3, 0]
        assert answer["holders"][0]["address"] == here("10.0.0.6:5710")

        assert len(a.follow("Size a pool and a link").splitlines()) == 2
        assert "No check failed" in a.follow("Find out why nothing hits")

        assert usable(first, tenant) == 3
        a.follow("Remove a tenant")
        assert [usable(engine, tenant) for engine in (first, second)] == [0, 0]
        assert first.match(kept) == second.match(kept) == 3

        only_here = store(first, OLD, "another")
        a.node.terminate(), a.node.wait()
        a.serve("Upgrade")
        wait_until(lambda: usable(first, only_here) == 3)

        successor = a.attach(NEW)
        assert usable(successor, kept) == 0
        new, script = store(successor, NEW), lines_in(RECIPES, "Roll out weights")
        said = a.run(*(line.replace("OLD_ID", OLD.layout.short_id) for line in script))
        assert OLD.layout.short_id in said and NEW.layout.short_id in said
        assert (usable(second, kept), usable(successor, new)) == (0, 3)
