"""`kvpeer status` for a fleet, and what one node's says of its gain. All run in this process."""

import json
import socket
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from kvpeer.cli import app
from kvpeer.commands import status as command
from kvpeer.views import fleet_view, node_view
from p2p import Layout, PeerInfo, Settings
from p2p.core.status import DiskStatus
from p2p.interface import NO_MODEL
from tests.support.ports import reserved_ports
from tests.support.redis import RedisServer
from tests.support.rogue import answer_as_stock, scripted_peer
from tests.support.waiting import wait_until
from tiering import Model, Tier
from tiering.node.node import Node

MODEL = Model("tiny", 1024, 16, {"dtype": "float16"})
OTHER = Model("tiny", 1024, 16, {"dtype": "float32"})
KEYS = MODEL.keys(range(64))


def status(*arguments):
    return CliRunner().invoke(app, ["status", *arguments])


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture(scope="module")
def fleet():
    """On four ports in a row: another model, a holder, a node that loaded from it, and nothing."""
    with reserved_ports(4) as first, ExitStack() as stack:
        names = [f"127.0.0.1:{first + offset}" for offset in range(4)]
        settings = {"prefill_tokens_per_s": 0.01}
        _, holder, loader = (
            stack.enter_context(Tier(model, "8KiB", listen=name, **settings))
            for model, name in zip([OTHER, MODEL, MODEL], names, strict=False)
        )
        holder.put(KEYS[:3], [bytes(1024)] * 3)
        loader.put(KEYS[:1], [bytes(1024)])
        assert loader.load(KEYS, holder.address).result().usable == 3
        assert holder.load(KEYS, names[3]).result().reason == "unreachable"
        yield names


def test_a_list_gets_a_row_for_each_member_and_totals(fleet):
    odd, holder, loader, down = fleet

    done = status(",".join(fleet))

    assert done.exit_code == 3
    assert lines(done.stdout)[2:9] == [
        f"{odd} differs 0% - - - - 0",
        f"{holder} up 38% - 75% 0% 1.3 h 1",
        f"{loader} up 38% - 75% 50% 1.3 h 0",
        f"{down} down - - - - - -",
        "total 3/4 up 25% - 75% 25% 2.7 h 1",
        "",
        "model name engines block pool disk hit ratio",
    ]
    assert lines(done.stdout)[10:14] == [
        f"{OTHER.layout.short_id} tiny 1 1 KiB - - -",
        f"{MODEL.layout.short_id} tiny 2 1 KiB 6 KiB - 75%",
        "",
        f"differs {odd}: dtype is 'float32' there and 'float16' on most",
    ]
    assert lines(done.stdout)[14].startswith(f"down unreachable: cannot reach {down}")


@pytest.mark.parametrize("scheme", ["", "dns://"])
def test_a_range_of_ports_or_a_dns_name_as_json(fleet, scheme):
    report = json.loads(status(f"{scheme}{fleet[0]}-{fleet[3].split(':')[1]}", "--json").stdout)

    odd, _, loader, down = members = report["members"]
    assert [member["member"] for member in members] == fleet
    assert [member["state"] for member in members] == ["differs", "up", "up", "down"]
    assert odd["differences"]["dtype"] == ["float32", "float16"]
    assert (loader["pool"]["stored"], down["reason"]) == (3, "unreachable")
    totals = report["totals"]
    assert {"members": 4, "up": 3, "stored": 6, "failed_loads": 1}.items() < totals.items()
    assert totals["gain"]["tokens_found"] == {"pool": 64, "disk": 0, "peer": 32}


def test_a_node_under_two_names_is_counted_once(fleet):
    done = status(f"{fleet[1]},{fleet[1].replace('127.0.0.1', 'localhost')}", "--json")

    assert (done.exit_code, json.loads(done.stdout)["totals"]["stored"]) == (0, 3)


def test_a_frozen_member_is_down_and_a_fleet_with_nobody_up_is_a_failure(fleet):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        done = status(f"127.0.0.1:{frozen.getsockname()[1]},{fleet[3]}", "--timeout", "0.1")

    assert "total 0/2 up - - - - - -" in lines(done.stdout)
    assert str(done.exception) == "no member answered"


def test_a_directory_is_watched_as_its_members_come_and_go(tmp_path, monkeypatch):
    with RedisServer(tmp_path) as redis, Tier(MODEL, "8KiB", peers=redis.url) as node:
        [roster] = wait_until(lambda: redis.client.keys("*:roster"))
        steps = iter([lambda: redis.client.sadd(roster, "127.0.0.1:9"), redis.kill])

        def between_readings(_):
            if not (step := next(steps, None)):
                raise KeyboardInterrupt
            step()

        monkeypatch.setattr(command, "time", type("Clock", (), {"sleep": between_readings}))
        done = status(redis.url, "--namespace", node.layout.namespace, "--watch", "--json")

        first, second, third = map(json.loads, done.stdout.splitlines())
        assert [member["member"] for member in first["members"]] == [node.address]
    assert sorted(member["state"] for member in second["members"]) == ["down", "up"]
    assert (third["reason"], done.exit_code) == ("unreachable", 0)


def test_a_stock_member_is_asked_only_once(fleet):
    with scripted_peer(answer_as_stock) as stock:
        readings = command._read_fleet(f"{stock},{fleet[3]}", {}, None)
        first = next(readings)[stock]
        assert first.is_stock and next(readings)[stock] is first


def test_members_that_state_little_or_no_model_hide_no_difference():
    def info(name, **fields):
        return PeerInfo(name, Layout(64, "abc", "0", fields), is_stock=not fields)

    answers = {name: info(name) for name in ("stock1", "stock2")}
    answers |= {name: PeerInfo(name, NO_MODEL, False) for name in ("w", "x", "y", "z", "zz")}
    answers |= {name: info(name, checkpoint=name[:3]) for name in ("old", "new1", "new2")}

    members = fleet_view.as_object(answers)["members"]

    assert [member["member"] for member in members if member["differences"]] == ["old"]


def test_a_node_that_has_no_model_and_no_blocks_is_empty_and_does_not_differ(fleet):
    with Node(640, Settings()) as blank:
        blank.start()
        report = json.loads(status(f"{blank.address},{fleet[1]}", "--json").stdout)

    assert [member["state"] for member in report["members"]] == ["empty", "up"]


def test_one_node_shows_its_gain(fleet):
    assert set(lines(status(fleet[2]).stdout)) > {
        "found 3 of 4 blocks (75%): pool 1, disk 0, peer 2",
        "found 48 of 64 tokens (75%): pool 16, disk 0, peer 32",
        "saved about 1.3 h of prefill",
    }


def test_a_failed_disk_and_an_evacuation_are_shown(capsys):
    with Tier(MODEL, "8KiB") as tier:
        own = replace(tier.status(), disk=DiskStatus(100, 40, 2, "it is full"), evacuating=True)
    info = PeerInfo("a:1", MODEL.layout, False, own)

    node_view.show(info)
    fleet_view.show({"a:1": info})

    assert set(lines(capsys.readouterr().out)) > {
        "disk 100 slots: 40 stored, 2 waiting to be written; out of use: it is full",
        "stopping it is giving its blocks to its peers",
        "a:1 evacuating 0% 40% - - - 0",
        "disk a:1: out of use: it is full",
    }
