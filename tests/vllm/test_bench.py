"""The benchmark's sections that need vLLM run and report. No test judges their speeds."""

import json
import os

import pytest

from tests.support.command import kvpeer
from tests.vllm.servers import FLAGS, MODEL, START_LIMIT_S

pytestmark = pytest.mark.long

BASELINE = "stock, thread asleep"
LIMIT_S = 3 * START_LIMIT_S + 300


def bench(*flags, **options):
    done = kvpeer("bench", "--repeats", 1, "--json", *flags, timeout=LIMIT_S - 10, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def racing(report, case_ending):
    return {row["contestant"]: row for row in report["rows"] if row["case"].endswith(case_ending)}


@pytest.mark.timeout(LIMIT_S)
def test_every_contestant_is_compared_with_sleeping_stock():
    report = bench("--only", "vllm", "--shape", "16x32KiB", "--path", "CMA")
    for case in ("idle", "busy", "rescanning", "idle, scheduler's CPU", "longest call"):
        rows = racing(report, case)
        assert set(rows) == {"stock", BASELINE, "kvpeer", "kvpeer, unverified", "PeerConnector"}
        assert all(row["baseline"] == BASELINE and row["median"] > 0 for row in rows.values())
    headlines = {headline["measure"]: headline["value"] for headline in report["headlines"]}
    assert headlines["PeerTier, busy"] == racing(report, "busy")["kvpeer"]["ratio"]
    cpu = racing(report, "idle, scheduler's CPU")
    share = cpu["PeerConnector"]["median"] / cpu[BASELINE]["median"]
    assert headlines["PeerConnector's scheduler, idle"] == pytest.approx(share)


@pytest.mark.timeout(LIMIT_S)
def test_chat_computes_less_with_sharing_and_says_the_same(vllm_variables):
    flags = ("--model", MODEL, "--largest", "400MiB", "--serve-args", FLAGS)
    report = bench("--only", "chat", *flags, env=os.environ | vllm_variables)
    computed, changed = racing(report, "tokens computed"), racing(report, "sharing changed")
    for name in ("PeerTier", "PeerConnector"):
        assert computed[name]["median"] < computed["no sharing"]["median"]
        assert changed[name]["median"] == 0
        assert set(racing(report, f"a cold prompt on {name}")) == {"no search", name}
