"""Nodes with the example config on loopback, their engines, and a real Prometheus."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from threading import Event, Thread
from urllib.parse import urlencode

from tests.deploy.files import ALERTS, DEPLOY, program
from tests.support.command import KVPEER
from tests.support.http import get
from tests.support.waiting import wait_until
from tiering import Model

MODEL = Model("tiny", block_bytes=1024, block_tokens=16, fields={"label.weights": "old"})


class Node:
    def __init__(self, folder, address, metrics, peers):
        self.address, self.metrics, self.socket = address, metrics, folder / "node"
        folder.mkdir()
        here = {"--listen": address, "--metrics": metrics, "--peers": ",".join(peers)}
        here |= {"--socket": self.socket, "--capacity": "128KiB"}
        here |= {"--disk": folder / "disk", "--disk-capacity": "4MiB"}
        config = shutil.copy(DEPLOY / "kvpeer.toml", folder)
        (folder / "secret").write_text("only for this test")
        self._command = [
            *KVPEER,
            "serve",
            "--config",
            config,
            *(f"{f}={v}" for f, v in here.items()),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command)

    def wait_until_ready(self):
        def passes_both_probes():
            assert self.process.poll() is None
            paths = ("/livez", "/readyz")
            with suppress(OSError):
                return all(get(f"http://{self.metrics}{path}") == "serving\n" for path in paths)

        poll(passes_both_probes)

    def has_both_engines(self):
        return "kvpeer_attached_engines 2" in get(f"http://{self.metrics}/metrics")

    def restart(self):
        self.process.terminate()
        assert self.process.wait() == 0
        self.start()
        self.wait_until_ready()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Traffic:
    """Each prompt goes to every engine in turn, and all prompts start alike."""

    def __init__(self, engines):
        self._engines, self._is_over = engines, Event()
        self._thread = Thread(target=self._run)
        self._thread.start()

    def stop(self):
        self._is_over.set()
        self._thread.join()

    def _run(self):
        for number in itertools.count():
            for engine in list(self._engines):
                keys = Model.from_layout(engine.layout).keys([0] * 32 + [number] * 32)
                if self._is_over.wait(0.02):  # The pace of the requests.
                    return
                engine.record_prefill(64, 60)
                with engine.load(keys) as load:
                    load.result()
                    engine.put(keys, [bytes(MODEL.block_bytes)] * len(keys))


class Prometheus:
    def __init__(self, folder, address, targets):
        self._url, self._rules = f"http://{address}", folder / "alerts.yaml"
        self._write_rules(wait=None)
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(self._rules)],
            "scrape_configs": [{"job_name": "kvpeer", "static_configs": [{"targets": targets}]}],
        }
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]
        command = [program("prometheus"), *flags, f"--web.listen-address={address}"]
        self._process = subprocess.Popen(command, cwd=folder)

    def query(self, expression):
        """Each series that has a number now, as its labels with that `value`."""
        series = self._ask(f"query?{urlencode({'query': expression})}")["result"]
        return [
            s["metric"] | {"value": float(s["value"][1])} for s in series if s["value"][1] != "NaN"
        ]

    def rules(self):
        return [rule for group in self._ask("rules")["groups"] for rule in group["rules"]]

    def is_up(self):
        assert self._process.poll() is None
        with suppress(OSError):
            return get(f"{self._url}/-/ready")

    def shorten_waits(self):
        self._write_rules(wait="1s")
        self._process.send_signal(signal.SIGHUP)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _write_rules(self, wait):
        """Ranges are always short, so that what has ended is soon forgotten."""
        text = re.sub(r"\[\d+m\]", "[3s]", ALERTS)
        self._rules.write_text(re.sub(r"for: \d+m", f"for: {wait}", text) if wait else text)

    def _ask(self, path):
        return json.loads(get(f"{self._url}/api/v1/{path}"))["data"]


def poll(condition):
    """`wait_until` for a condition that costs a request."""
    return wait_until(lambda: condition() or time.sleep(0.1), timeout_s=60)
