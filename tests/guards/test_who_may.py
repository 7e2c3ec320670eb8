"""The table in docs/security.md, tried cell by cell on real hosts and users."""

import json
import re
import stat
from pathlib import Path

import pytest

from kvpeer.child import Child
from tests.support.command import kvpeer, make_snapshot, serving, write_keys
from tests.support.handoff import prompt
from tests.support.machines import ALICE, BOB, Process, Site
from tiering import Reason

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces")]

MANUAL = (Path(__file__).parents[2] / "docs/security.md").read_text()
ROWS = re.findall(r"^\| (no secret|a secret) \| (.+?) \| (\w+) \| (\w+) \| (\w+) \|$", MANUAL, re.M)
SAID = {Reason.COMPLETE: "yes", Reason.DENIED: "no"}


def outcomes(node, address, party, settings):
    """What came of each column's operations, in the table's words."""
    settings = {"listen": f"{party.ip}:5711", "peers": [address], **settings}
    asked = {
        what: party.call("ask", what, address, settings)
        for what in ("status", "evacuate", "list", "fill", "evict")
    }
    ours, theirs = ([prompt(f"{party.pid} {side} {n}") for n in range(2)] for side in "ab")
    there = party.call("open", settings, theirs[0], True)
    node.call("put", ours[0])
    node.call("offer", "ours", ours[1])
    party.call("offer", "theirs", theirs[1])
    sharing = [
        asked["status"],
        node.call("load", theirs[0], there),
        node.call("claim", "theirs", theirs[1], there),
        party.call("lookup", ours[0], address),
        party.call("load", ours[0], address),
        party.call("claim", "ours", ours[1], address),
    ]
    party.call("close")
    columns = sharing, [asked["evacuate"]], [asked[what] for what in ("list", "fill", "evict")]
    return [{SAID.get(reason, reason) for reason in column} for column in columns]


def test_each_party_may_do_what_the_manual_says_and_no_more(tmp_path):
    (tmp_path / "secret").write_text("the fleet's")
    secret = {"secret_file": str(tmp_path / "secret")}
    with Site() as site:
        root, member, allowed, stranger = site.machines(4)
        node, owner, other = (site.neighbour(root, user) for user in (ALICE, ALICE, BOB))
        parties = {
            "its own user, on its host": (owner, {}),
            "root, on its host": (root, {}),
            "another user, on its host": (other, {}),
            "a member of `peers`": (member, {}),
            "a host in `allow`": (allowed, {}),
            "any other host": (stranger, {}),
            "a holder of the secret": (stranger, secret),
            "its own user, without the secret": (owner, {}),
            "a member of `peers`, without the secret": (member, {}),
        }
        assert [row[1] for row in ROWS] == list(parties)
        # Its own host is among its peers, as in any list that a whole fleet shares.
        fleet = {"listen": f"{root.ip}:5710", "peers": [f"{member.ip}:5711", f"{root.ip}:5712"]}
        for has, who, *cells in ROWS:
            guard = secret if has == "a secret" else {"allow": [allowed.ip]}
            address = node.call("open", fleet | guard)

            assert outcomes(node, address, *parties[who]) == [{cell} for cell in cells], who
            counts = node.call("status").counts
            if has == "no secret":
                refusals = counts.get("connections_refused", 0), counts.get("dials_refused", 0)
                assert [count > 0 for count in refusals] == [cells[0] == "no"] * 2, who


def test_a_name_that_a_party_gives_itself_counts_for_nothing():
    with Site() as site:
        node, member, allowed, stranger = site.machines(4)
        name = f"{member.ip}:5710"
        guard = {"peers": [name], "allow": [allowed.ip]}
        address = node.call("open", {"listen": f"{node.ip}:5710", **guard})
        posing = {"listen": "0.0.0.0:5710", "advertise": name}

        assert stranger.call("ask", "status", address, posing) is Reason.DENIED
        allowed.call("open", posing | {"peers": [address]}, prompt("planted"))
        assert allowed.call("evacuate").copied == 0
        assert node.call("status").pool.stored == 0

        told = stranger.call("kvpeer", "doctor", address).stdout
        assert f"does not admit this host, {stranger.ip}" in told
        assert f"add {stranger.ip} to its `peers` or `allow`" in " ".join(told.split())


def test_another_user_cannot_dump_fill_or_evict_a_hosts_node(tmp_path):
    keys, _ = make_snapshot(tmp_path / "held")
    make_snapshot(tmp_path / "planted", seed=1)
    (out := tmp_path / "out").mkdir()
    out.chmod(0o777)
    flags = "--socket", tmp_path / "node", "--load", tmp_path / "held", "--capacity", "1MiB"
    with serving(*flags) as server, Child(Process, BOB) as bob:
        commands = [
            ("copy", server.address, out / "dump"),
            ("copy", tmp_path / "planted", server.address),
            ("evict", server.address, "--all"),
        ]
        for command in commands:
            done = bob.call("kvpeer", *command, "--json")
            assert (done.returncode, json.loads(done.stdout)["reason"]) == (1, "denied")
        told = " ".join(bob.call("kvpeer", "doctor", server.address).stdout.split())
        assert f"does not admit user {BOB}" in told and "run as the peer's user" in told
        assert not list(out.iterdir())

        (out / "fetched").touch(0o644)
        fetch = "--keys", write_keys(tmp_path / "keys", keys), "--out", out / "fetched"
        assert kvpeer("fetch", server.address, *fetch, umask=0).returncode == 0
        reports = [json.loads(kvpeer(*command, "--json", umask=0).stdout) for command in commands]

    assert [reports[0]["copied"], reports[1]["copied"], reports[2]["evicted"]] == [8, 8, 16]
    assert [stat.S_IMODE(file.stat().st_mode) for file in out.iterdir()] == [0o600] * 2


def test_root_can_read_another_users_node_but_its_own_node_takes_nothing_from_it(node, tmp_path):
    with Child(Process, BOB) as bob:
        address = bob.call("open", {}, prompt("bob's"))

        result = node(8).load(prompt("bob's"), address).result()
        dump = kvpeer("copy", address, tmp_path / "dump", "--json")

    assert (result.reason, f"user {BOB}'s" in result.detail) == (Reason.DENIED, True)
    assert json.loads(dump.stdout)["copied"] == 8
