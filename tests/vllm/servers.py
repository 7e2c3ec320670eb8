"""The benchmark's `vllm serve` processes, with a small model and what tests need of them."""

import json
import os
import signal
from contextlib import contextmanager

import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvpeer.lab.bench import servers
from tests.vllm.ledger import freeze

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32
START_LIMIT_S = servers.START_LIMIT_S

FLAGS = f"""
    --enforce-eager --dtype float32 --max-model-len 2048 --max-num-seqs 8
    --block-size {BLOCK_TOKENS} --kv-cache-memory-bytes 300000000
"""
_http = servers.http


class _Server(servers.VllmServer):
    def __init__(self, transfer, variables, log, flags=()):
        super().__init__([MODEL, *FLAGS.split(), *flags], transfer, variables, log)

    def complete(self, prompt, params=None, max_tokens=12, **fields):
        """The text, and the number of prompt tokens that were not computed."""
        body = {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": max_tokens}
        body |= fields | ({"kv_transfer_params": params} if params else {})
        reply = self.post("/v1/completions", **body)
        details = reply["usage"].get("prompt_tokens_details") or {}
        return reply["choices"][0]["text"], details.get("cached_tokens") or 0

    def post(self, path, **body):
        with self.send(path, **body) as response:
            return json.loads(response.read() or "null")

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        with _http.open(f"{self.url}/metrics", timeout=60) as response:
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


class Server(_Server):
    def __init__(self, tier, variables, log, flags=()):
        self.address = f"{tier['host']}:{tier['port']}"
        super().__init__(servers.with_tier(tier, 400_000_000), variables, log, flags)


class AttachedServer(_Server):
    def __init__(self, path, variables, log):
        super().__init__(servers.attached_to(path), variables, log)
