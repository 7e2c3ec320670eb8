"""`kvpeer status` and `kvpeer doctor` against tiers inside an idle vLLM."""

import json

from p2p.interface import STOCK_LABEL
from tests.support.command import kvpeer
from tests.vllm.nodes import TIERS


def test_status_and_doctor_see_both_kinds_of_tier_and_harm_neither(host):
    ours, stock = host(TIERS["kvpeer"]), host(TIERS["stock"])
    stock.fill(4)

    statuses = [kvpeer("status", node.address(), "--json") for node in (ours, stock)]
    doctor = kvpeer("doctor", ours.address(), stock.address())

    our_status, stock_status = (json.loads(done.stdout) for done in statuses)
    assert our_status["pool"]["slots"] == 16
    assert stock_status["is_stock"]
    assert stock_status["layout"]["fingerprint"] == our_status["layout"]["fields"][STOCK_LABEL]
    assert doctor.returncode == 0, doctor.stdout
    assert doctor.stdout.count("it wrote a test block") == 1
    assert doctor.stdout.count("a stock peer has no test block") == 1
    assert ours.try_pull(stock.address(), 4) == 4
