"""`POST /holders`, on real nodes."""

import hashlib
import hmac
import json
import signal
from contextlib import closing
from http.client import HTTPConnection

import pytest

from kvpeer.contents import block_for
from kvpeer.serving.exporter import Exporter
from kvpeer.serving.holders import MAX_BODY_BYTES, Holders
from tests.support.command import serving
from tests.support.waiting import wait_until
from tests.tiering.test_models import host, keep, path
from tiering import Model, Tier, attach

MODEL = Model("org/tiny", 256, 16, {"label.weights": "old"})
TOKENS = list(range(100))
__all__ = ["keep", "path"]  # Fixtures.


def store(tier, tokens, salt=""):
    keys = Model.from_layout(tier.layout).keys(tokens, salt)
    tier.put(keys, [block_for(key, 256) for key in keys])


@pytest.fixture
def route(keep, path):
    """Opens a node with an engine, and gives that and a function that asks the node."""

    def route(**settings):
        node, exporter = keep(host(path, 4096, **settings)).node, Exporter("127.0.0.1:0")
        exporter.export(node.status, Holders(node))
        connection = keep(closing(HTTPConnection(exporter.url.split("/")[2])))

        def ask(body=None, headers=(), method="POST", url="/holders", **fields):
            body = body or json.dumps({"model": "tiny", "token_ids": TOKENS} | fields)
            connection.request(method, url, body if method == "POST" else None, dict(headers))
            with connection.getresponse() as reply:
                text = reply.read().decode()
            if reply.status != 200:
                connection.close()
            return json.loads(text) if reply.status == 200 else (reply.status, text)

        return keep(attach(MODEL, path)), ask

    return route


def held(answer):
    return {row["address"]: row["tokens"] for row in answer["holders"]}


def test_it_says_how_many_leading_tokens_each_node_holds_for_a_tenant(route, keep, tmp_path):
    full, other = keep(Tier(MODEL, "1MiB")), keep(Tier(Model("other", 256, 16), "1MiB"))
    frozen = keep(serving())
    peers = [full.address, other.address, frozen.address]
    engine, ask = route(peers=peers, disk=tmp_path, disk_capacity="1MiB")
    store(full, TOKENS), store(engine, TOKENS[:40]), store(engine, TOKENS, "tenant")
    wait_until(lambda: engine.status().disk.stored == 8 and not ask()["silent"])
    store(engine, [7] * 256)  # So that the others are on its disk alone.

    frozen.send_signal(signal.SIGSTOP)
    answer = wait_until(lambda: (said := ask())["silent"] == [frozen.address] and said)
    assert held(answer) == {full.address: 96, engine.address: 32, other.address: 0}
    assert answer["holders"][0] == {
        "address": full.address,
        "model": MODEL.layout.short_id,
        "tokens": 96,
    }
    assert held(ask(salt="tenant"))[engine.address] == 96
    assert not any(held(ask(salt="another")).values()) and not any(held(ask(token_ids=[])).values())


def test_each_version_of_the_weights_that_has_an_engine_gets_its_rows(route, keep, path):
    old, ask = route()
    new = keep(attach(MODEL.layout.with_weights("new"), path))
    store(old, TOKENS[:16]), store(new, TOKENS[:32])
    rows = [(row["model"], row["tokens"]) for row in ask()["holders"]]
    assert rows == [(new.layout.short_id, 32), (old.layout.short_id, 16)]


def test_with_a_secret_it_needs_the_token_and_the_secret_itself_will_not_do(route, tmp_path):
    (secret := tmp_path / "secret").write_text("shared\n")
    engine, ask = route(secret_file=secret)
    token = hmac.new(b"shared", b"kvpeer holders", hashlib.sha256).hexdigest()
    assert held(ask(headers={"Authorization": f"Bearer {token}"})) == {engine.address: 0}
    assert ask()[0] == ask(headers={"Authorization": "Bearer shared"})[0] == 403
    assert engine.status().counts["connections_refused"] == 2


def test_with_no_secret_it_obeys_the_allow_list(route):
    assert route(allow=["127.0.0.2"], listen="127.0.0.2:0")[1]()[0] == 403


def test_a_bad_request_is_told_why(route):
    _, ask = route()
    for reply, status, cause in [
        (ask(model="tinny"), 404, "serves 'org/tiny'"),
        (ask(model="a\0b"), 404, "serves 'org/tiny'"),
        (ask(token_ids=[1.5]), 400, "$.token_ids[0]"),
        (ask(tokens=[1]), 400, "unknown field `tokens`"),
        (ask("not JSON"), 400, "malformed"),
        (ask("{}", {"Content-Length": MAX_BODY_BYTES + 1}), 413, "the limit is"),
        (ask(method="GET", url="/anything"), 404, "the paths are"),
    ]:
        assert reply[0] == status and cause in reply[1]
