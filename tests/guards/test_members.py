"""Members are admitted while they join, leave and change their secret."""

import itertools
import subprocess
import threading
from collections import Counter

import pytest

from tests.support.caches import load
from tests.support.handoff import prompt
from tests.support.machines import Machine, Site
from tests.support.waiting import wait_until
from tiering import Reason

pytestmark = pytest.mark.slow

KEYS, DNS = prompt("shared"), "dns://fleet:5710"


class Member(Machine):
    """It can load from other members without a pause, on a thread."""

    def __init__(self):
        super().__init__()
        self._peers, self._lock, self._reasons = [], threading.Lock(), Counter()
        threading.Thread(target=self._keep_loading, daemon=True).start()

    def load_from(self, peers):
        """Returns how each load since the last call ended, by peer."""
        self._peers = []
        with self._lock:
            self._peers, reasons, self._reasons = peers, self._reasons, Counter()
        return reasons

    def has_loaded_from_all(self):
        return {peer for peer, _ in list(self._reasons)} == set(self._peers)

    def _keep_loading(self):
        for turn in itertools.count():
            wait_until(lambda: self._peers, timeout_s=3600)
            with self._lock:
                if peers := self._peers:
                    peer = peers[turn % len(peers)]
                    self.tier.client.forget(prompt(peer))
                    self._reasons[peer, load(self.tier, prompt(peer), peer).reason] += 1

    def start_redis(self, ip):
        flags = ["--bind", ip, "--protected-mode", "no", "--save", ""]
        command = ["setpriv", "--pdeathsig", "kill", "redis-server", *flags]
        self._redis = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert any("Ready to accept" in line for line in self._redis.stdout)

    def stop_redis(self):
        self._redis.kill()
        self._redis.wait()


@pytest.fixture
def machines(namespaces, tmp_path):
    with Site() as site:
        machines = site.machines(4, Member)
        (tmp_path / "hosts").touch()
        for machine in machines:
            machine.call("resolve_with", tmp_path / "hosts")
        yield machines


@pytest.fixture
def set_dns(tmp_path):
    def set_dns(*ips):
        with (tmp_path / "hosts").open("r+") as file:  # In one write, so that it is never empty.
            file.write("".join(f"{ip} fleet\n" for ip in ips).ljust(256, "\n"))

    return set_dns


def start(machine, peers, keys=(), **settings):
    return machine.call("open", {"listen": f"{machine.ip}:5710", "peers": peers, **settings}, keys)


def refusals(machine):
    counts = machine.call("status").counts
    return counts.get("connections_refused", 0) + counts.get("dials_refused", 0)


def test_a_pod_is_admitted_as_soon_as_it_is_in_dns_and_after_it_has_left(machines, set_dns):
    old, new, named, stranger = machines
    set_dns(old.ip)
    address = start(old, DNS, KEYS)
    start(new, DNS)
    there = start(named, DNS, prompt("named"))
    assert new.call("load", KEYS, address) is Reason.DENIED  # So the node has just read DNS.

    set_dns(old.ip, new.ip)
    assert new.call("load", KEYS, address) is Reason.COMPLETE
    set_dns(old.ip, new.ip, named.ip)
    assert old.call("load", prompt("named"), there) is Reason.COMPLETE

    wait_until(lambda: f"{new.ip}:5710" in old.call("members"))
    set_dns(old.ip)
    wait_until(lambda: old.call("members") == [])
    start(new, DNS, prompt("leaving"))  # With new connections, which must be admitted afresh.
    assert new.call("evacuate").copied == 8
    start(stranger, DNS, prompt("planted"))
    assert stranger.call("evacuate").reason is Reason.DENIED


def test_a_node_is_admitted_as_soon_as_it_uses_redis_and_while_redis_is_down(machines):
    old, new, outside, stranger = machines
    old.call("start_redis", old.ip)
    url = f"redis://{old.ip}"
    address = start(old, url, KEYS, allow=[old.ip, new.ip])
    start(outside, url)
    assert outside.call("load", KEYS, address) is Reason.DENIED  # `allow` bounds a directory.

    address = start(old, url, KEYS)
    start(stranger, [address])
    assert stranger.call("load", KEYS, address) is Reason.DENIED
    start(new, url)
    assert new.call("load", KEYS, address) is Reason.COMPLETE

    old.call("stop_redis")
    start(new, [address])
    assert new.call("load", KEYS, address) is Reason.COMPLETE


@pytest.mark.parametrize("known_by", ["what it listens on", "what it advertises", "its other one"])
def test_a_member_with_two_addresses_is_admitted(machines, known_by):
    node, member, *_ = machines
    second = "10.77.0.200"  # Left to itself, the kernel calls from the first.
    member.call("shell", f"ip address add {second}/24 dev eth0")
    where = {"listen": "0.0.0.0:5710", "advertise": second}
    if known_by == "what it listens on":
        where = {"listen": f"{second}:5710"}
    name = f"{member.ip if known_by == 'its other one' else second}:5710"
    address = start(node, [name], KEYS)

    start(member, [address], prompt("its own"), **where)
    assert member.call("load", KEYS) is Reason.COMPLETE
    start(node, [name])
    assert node.call("load", prompt("its own"), name) is Reason.COMPLETE


@pytest.mark.parametrize("steps", [["o", "on", "no", "n"], ["", ""]], ids=["secret", "addresses"])
def test_under_load_a_fleet_changes_its_secret_and_every_member(machines, set_dns, tmp_path, steps):
    for name in "on":
        (tmp_path / name).write_text(f"secret {name}")
    *live, spare = machines
    reasons, ips = Counter(), (f"10.77.0.{n}" for n in itertools.count(100))

    def join(machine, secrets):
        machine.call("close")
        machine.ip = next(ips)  # As a new pod does, it has an address that nobody has seen.
        machine.call("shell", f"ip address flush eth0; ip address add {machine.ip}/24 dev eth0")
        set_dns(*{member.ip for member in [*live, machine]})
        files = [str(tmp_path / name) for name in secrets] or None
        start(machine, DNS, prompt(f"{machine.ip}:5710"), secret_file=files)

    def load_among(members):
        for machine in machines:
            others = [f"{m.ip}:5710" for m in members if m is not machine and machine in members]
            for (_, reason), count in machine.call("load_from", others).items():
                reasons[reason] += count
        wait_until(lambda: all(member.call("has_loaded_from_all") for member in members))

    for machine in live:
        join(machine, steps[0])
    load_among(live)
    for secrets in [secrets for secrets in steps[1:] for _ in live]:
        join(spare, secrets)
        load_among([*live, spare])
        spare, *live = *live, spare
        set_dns(*(member.ip for member in live))
        load_among([*live, spare])  # It has left DNS, and still runs.
        load_among(live)
        assert refusals(spare) == 0
    load_among([])

    print(f"loads: {dict(reasons)}")
    assert set(reasons) == {Reason.COMPLETE}
    if steps[0]:
        start(spare, DNS, secret_file=str(tmp_path / "o"))
        assert spare.call("load", KEYS, f"{live[0].ip}:5710") is Reason.DENIED
