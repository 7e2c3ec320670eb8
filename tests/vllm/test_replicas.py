"""One real `vllm serve` with two data-parallel replicas, whose tiers have the default settings."""

from itertools import count

import pytest

from kvpeer.lab.vllm_host import unlink_pool
from tests.support.ports import reserved_ports
from tests.support.waiting import wait_until
from tests.vllm import servers
from tests.vllm.servers import START_LIMIT_S, ready, with_tier


@pytest.fixture
def server(serve):
    with reserved_ports(2) as port:
        variables = {"VLLM_CPU_SIM_MULTI_NUMA": "1"}  # They share a NUMA node.
        flags = ["--data-parallel-size", "2", "--api-server-count", "1"]
        server = serve(
            with_tier(port=port, peers=f"dns://localhost:{port}"), *flags, variables=variables
        )
        try:
            yield from ready(server)
        finally:
            unlink_pool(f"{server._engine_id}_dp*")


@pytest.mark.long
@pytest.mark.timeout(START_LIMIT_S + 240)
def test_replicas_of_a_dense_model_load_from_each_other(server, monkeypatch):
    trips = count()

    def complete(replica, prompt):
        monkeypatch.setattr(servers._http, "addheaders", [("X-data-parallel-rank", str(replica))])
        return server.complete(prompt, max_tokens=4)

    def shares(holder, client):
        prompt = f"Trip {next(trips)}." + " We walked for miles, and then we rested." * 16
        text, _ = complete(holder, prompt)
        again, cached = complete(client, prompt)
        assert again == text
        return cached > 0

    wait_until(lambda: shares(1, 0), timeout_s=90)
    wait_until(lambda: shares(0, 1), timeout_s=90)
    for replica in "01":
        wait_until(
            lambda at=replica: server.metric("vllm:external_prefix_cache_hits_total", engine=at)
        )
