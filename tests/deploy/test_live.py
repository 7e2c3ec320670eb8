"""The rules and the dashboard, in a real Prometheus that scrapes a live fleet."""

import re
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.deploy.files import PANELS, RULES, program
from tests.deploy.fleet import MODEL, Node, Prometheus, Traffic, poll
from tests.support.ports import reserved_ports
from tiering import attach

pytestmark = pytest.mark.slow

SELECTOR = re.compile(r"\w+\{[^}]*\}")
OF_VLLM = "kvpeer_attached{}"  # tests/vllm reads it from a real server.


@pytest.fixture
def fleet(tmp_path_factory):
    program("prometheus")
    folder = tmp_path_factory.mktemp("fleet")
    with reserved_ports(7) as first, ExitStack() as stack:
        web, *addresses = (f"127.0.0.1:{first + offset}" for offset in range(7))
        peers, targets = addresses[:3], addresses[3:]
        stack.callback((prometheus := Prometheus(folder, web, targets)).kill)
        nodes, engines = [], []
        for number, (address, metrics) in enumerate(zip(peers, targets, strict=True)):
            nodes.append(Node(folder / str(number), address, metrics, peers))
            stack.callback(nodes[-1].kill)
        for node in nodes:
            node.wait_until_ready()
            engines.append(stack.enter_context(attach(MODEL, node.socket)))
        stack.callback(Traffic(engines).stop)
        poll(prometheus.is_up)
        yield SimpleNamespace(nodes=nodes, engines=engines, stack=stack, prometheus=prometheus)


def test_every_query_answers_rollouts_are_quiet_and_a_frozen_or_killed_node_is_not(fleet):
    """One test, since each part needs the fleet as the part before left it."""
    prometheus, frozen = fleet.prometheus, fleet.nodes[0]
    poll(lambda: prometheus.query('sum(kvpeer_blocks_found_total{source="peer"}) > 0'))

    for panel in PANELS:
        for target in panel["targets"]:
            query = re.sub(r"\$__(rate_interval|range)", "1m", target["expr"])
            poll(lambda query=query: prometheus.query(query))
    for rule in RULES:  # A rule that is quiet gives nothing, but all that it reads must be there.
        for selector in set(SELECTOR.findall(rule["expr"])) - {OF_VLLM}:
            poll(lambda selector=selector: prometheus.query(selector))

    new = MODEL.layout.with_weights("new")
    for at, node in enumerate(fleet.nodes):  # A host at a time, while the traffic goes on.
        fleet.engines[at] = fleet.stack.enter_context(attach(new, node.socket))
        holders = f'count(kvpeer_model_pool_bytes{{model="{new.short_id}"}} > 0) == {at + 1}'
        poll(lambda holders=holders: prometheus.query(holders))
    assert prometheus.query("count_over_time(ALERTS[1h])") == []  # Not even pending.

    for node in fleet.nodes:
        node.restart()
        poll(node.has_both_engines)
    poll(lambda: {(r["health"], r["state"]) for r in prometheus.rules()} == {("ok", "inactive")})
    seen = prometheus.query("count by (alertstate) (count_over_time(ALERTS[1h]))")
    assert [series["alertstate"] for series in seen] == ["pending"]

    prometheus.shorten_waits()
    frozen.process.send_signal(signal.SIGSTOP)
    firing = 'ALERTS{{alertstate="firing",alertname="{}",{}="{}"}}'.format
    poll(lambda: prometheus.query(firing("KvpeerPeerUnhealthy", "peer", frozen.address)))
    poll(lambda: prometheus.query(firing("KvpeerNodeDown", "instance", frozen.metrics)))
    (killed := fleet.nodes[1]).kill()
    poll(lambda: prometheus.query(firing("KvpeerNodeDown", "instance", killed.metrics)))
