"""The benchmark's `vllm serve` processes, with a small model and what tests need of them."""

import json
import os
import random
import signal
from contextlib import contextmanager

import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvpeer.lab.bench import servers
from kvpeer.lab.vllm_host import PEER_TIER, free_port
from tests.support.waiting import wait_until
from tests.vllm.ledger import freeze

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 32
START_LIMIT_S = servers.START_LIMIT_S

FLAGS = f"""
    --enforce-eager --dtype float32 --max-model-len 1024 --max-num-seqs 8
    --block-size {BLOCK_TOKENS} --kv-cache-memory-bytes 300000000
"""
_http = servers.http


_random = random.Random(1)


def story():
    """A new prompt of more than four blocks."""
    days = (f"On day {day} we walked {_random.randrange(2, 30)} miles." for day in range(1, 18))
    return f"Trip {_random.randrange(10**6)}. {' '.join(days)} Looking back, I think that"


def with_tier(tier=PEER_TIER, port=None, canonical_layout=False, **settings):
    entry = {**tier, "host": "127.0.0.1", "port": port or free_port(), **settings}
    transfer = servers.with_tier(entry, 400_000_000)
    if canonical_layout:
        transfer["kv_connector_extra_config"]["canonical_layout"] = True
    return transfer


def in_multi_connector(transfer):
    nested = {"connectors": [transfer]}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": nested,
    }


def ready(*started):
    for server in started:
        server.wait_until_ready()
    return started


def shares(holder, client, params=None):
    """Whether a new prompt is cached for the client. Either way, it must give the same text."""
    text, cached = holder.complete(prompt := story())
    again, cached_there = client.complete(prompt, params)
    assert (again, cached) == (text, 0)
    return cached_there >= 4 * BLOCK_TOKENS


class Server(servers.VllmServer):
    def __init__(self, transfer, variables, log, flags=(), model=MODEL):
        self.model = str(model)
        for tier in transfer["kv_connector_extra_config"].get("secondary_tiers", ()):
            self.address = f"{tier['host']}:{tier['port']}"
        super().__init__([self.model, *FLAGS.split(), *map(str, flags)], transfer, variables, log)

    def complete(self, prompt, params=None, max_tokens=12, **fields):
        """The text, and the number of prompt tokens that were not computed."""
        body = {"model": self.model, "prompt": prompt, "temperature": 0, "max_tokens": max_tokens}
        body |= fields | ({"kv_transfer_params": params} if params else {})
        reply = self.post("/v1/completions", **body)
        details = reply["usage"].get("prompt_tokens_details") or {}
        return reply["choices"][0]["text"], details.get("cached_tokens") or 0

    def post(self, path, **body):
        with self.send(path, **body) as response:
            return json.loads(response.read() or "null")

    def forget_on_device(self):
        wait_until(lambda: self.metric("vllm:kv_cache_usage_perc") == 0)
        self.post("/reset_prefix_cache")

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        with _http.open(f"{self.url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def terminate(self):
        """As Kubernetes does: SIGTERM to the first process alone."""
        self._process.terminate()
        self._process.wait(timeout=120)

    @contextmanager
    def frozen(self):
        try:
            for process in [self._process, *psutil.Process(self._process.pid).children(True)]:
                freeze(process.pid)
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)
