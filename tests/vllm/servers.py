"""Real `vllm serve` processes on loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvpeer.lab.vllm_host import free_port, unlink_pool
from tests.support.waiting import wait_until
from tests.vllm.ledger import freeze

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32
START_LIMIT_S = 420

_FLAGS = f"""
    --host 127.0.0.1 --enforce-eager --dtype float32 --max-model-len 2048 --max-num-seqs 8
    --block-size {BLOCK_TOKENS} --kv-cache-memory-bytes 300000000 --enable-prompt-tokens-details
"""
_http = build_opener(ProxyHandler({}))


class Server:
    def __init__(self, tier, variables, log, flags=()):
        self.address = f"{tier['host']}:{tier['port']}"
        self._engine_id = f"kvpeer-{os.getpid()}-{tier['port']}"
        transfer = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "engine_id": self._engine_id,
            "kv_connector_extra_config": {
                "spec_name": "TieringOffloadingSpec",
                "cpu_bytes_to_use": 400_000_000,
                "secondary_tiers": [tier],
            },
        }
        self._start(transfer, variables, log, flags)

    def _start(self, transfer, variables, log, flags):
        self._log = log
        self._url = f"http://127.0.0.1:{(port := free_port())}"
        command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, *_FLAGS.split()]
        command += ["--port", str(port), "--kv-transfer-config", json.dumps(transfer), *flags]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self):
        def is_ready():
            assert self._process.poll() is None, self.log()[-8000:]
            return "Application startup complete" in self.log()

        wait_until(is_ready, START_LIMIT_S)
        wait_until(self._answers)

    def log(self):
        return self._log.read_text(errors="replace")

    def complete(self, prompt, params=None, max_tokens=12, **fields):
        """The text, and the number of prompt tokens that were not computed."""
        body = {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": max_tokens}
        body |= fields | ({"kv_transfer_params": params} if params else {})
        reply = self.post("/v1/completions", **body)
        details = reply["usage"].get("prompt_tokens_details") or {}
        return reply["choices"][0]["text"], details.get("cached_tokens") or 0

    def post(self, path, **body):
        headers = {"Content-Type": "application/json"}
        request = Request(self._url + path, json.dumps(body).encode(), headers)
        with _http.open(request, timeout=150) as response:
            return json.loads(response.read() or "null")

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        with _http.open(f"{self._url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    @contextmanager
    def frozen(self):
        try:
            for process in [self._process, *psutil.Process(self._process.pid).children(True)]:
                freeze(process.pid)
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        unlink_pool(self._engine_id)

    def _answers(self):
        with suppress(OSError), _http.open(f"{self._url}/health", timeout=60):
            return True
        return False


class AttachedServer(Server):
    def __init__(self, path, variables, log):
        self._engine_id = "none"  # It has no pool of its own.
        transfer = {
            "kv_connector": "PeerConnector",
            "kv_connector_module_path": "tiering.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"attach": str(path)},
        }
        self._start(transfer, variables, log, ())
