"""Nodes on hosts and under users that the tests make. A host is a network namespace."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from kvpeer.child import Child
from kvpeer.lab.namespaces import Host, Network
from p2p import Settings, open_link
from p2p.core.messages import VERSION, Connect, Evict, Fill, Hello, ListBlocks, decode, encode
from tests.support.caches import BLOCK_BYTES, LAYOUT, load, put
from tests.support.command import KVPEER
from tests.support.waiting import wait_until
from tiering import Parts, Reason, Remote, Tier
from transports import Lost

ALICE, BOB = 61001, 61002  # A user is only a number to the kernel.
_CAP_DAC_READ_SEARCH = 2
_libc = ctypes.CDLL(None, use_errno=True)


def become(user):
    """It and its children can still read this checkout and its Python, wherever they are."""
    keep = 1 << _CAP_DAC_READ_SEARCH
    assert not _libc.prctl(28, 4, 0, 0, 0)  # PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(keep, keep, keep)
    assert not _libc.capset(header, sets)
    assert not _libc.prctl(47, 2, _CAP_DAC_READ_SEARCH, 0, 0)  # PR_CAP_AMBIENT_RAISE
    assert not _libc.prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, for /proc/self/fd


def open_careless_link(settings, is_command=False):
    """It deals with every local user, so any refusal is the other side's."""
    link = open_link(settings, is_command)
    link.admission._users |= {ALICE, BOB}
    return link


class Process:
    """For a `Child`: one node at a time, and commands."""

    def __init__(self, user=None):
        self.tier = None
        if user:
            become(user)

    def open(self, settings, keys=(), careless=False):
        self.close()
        parts = Parts(link=open_careless_link) if careless else Parts()
        # CMA would reach across namespaces, as it does not across hosts.
        self.tier = Tier(LAYOUT, 256 * BLOCK_BYTES, parts=parts, allow_cma=False, **settings)
        self.put(keys)
        return self.tier.address

    def close(self):
        if self.tier:
            self.tier.close()

    def put(self, keys):
        put(self.tier, keys)

    def status(self):
        return self.tier.status()

    def members(self):
        return self.tier.client.node.peering.discovery.members()

    def lookup(self, keys, peer):
        return self.tier.lookup(keys, peer).result().reason

    def load(self, keys, peer=None):
        return load(self.tier, keys, peer).reason

    def offer(self, id, keys):
        self.put(keys)
        with self.tier.offer(id) as offer:
            offer.add(keys)

    def claim(self, id, keys, peer):
        with self.tier.claim(Remote(peer, id), keys) as claim:
            return claim.result().reason

    def evacuate(self):
        return self.tier.evacuate()

    def ask(self, what, peer, settings):
        """How one request outside any session ended. It comes from a link of its own."""
        with closing(open_careless_link(Settings.parse(settings), is_command=True)) as link:
            hello = Hello(VERSION, incarnation=0, token=0, stall_timeout_s=0, inquiry=True)
            requests = {
                "status": Connect(link.address, b"", 0, 1, 1, "", kvpeer=hello),
                "list": ListBlocks("1", "list", 0, 8),
                "fill": Fill("1", link.address, LAYOUT, [], 1),
                "evict": Evict("1", [b"no such key"]),
                "evacuate": Fill("1", link.address, LAYOUT, [], 1, evacuation=True),
            }
            link.send(peer, encode(requests[what]))
            answer, *_ = wait_until(link.receive)
        if isinstance(answer, Lost):
            return Reason(answer.loss.name.lower())
        return getattr(decode(answer.frame), "reason", "") or Reason.COMPLETE

    def serve(self, *arguments):
        """Starts `kvpeer serve`, which ends with this process. Returns its address."""
        command = ["setpriv", "--pdeathsig", "kill", *KVPEER, "serve", *map(str, arguments)]
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        return self._server.stdout.readline().split()[-1]

    def kvpeer(self, *arguments):
        command = [*KVPEER, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)


class Machine(Process, Host):
    """A host of its own."""

    def __init__(self):
        Host.__init__(self)
        Process.__init__(self)

    def resolve_with(self, hosts_file):
        """Its resolver reads this at every lookup, as it would ask a cluster's DNS."""
        self.shell(f"mount --bind {hosts_file} /etc/hosts")


class Neighbour(Process):
    """On the host of the `Machine` with that process id."""

    def __init__(self, pid, user=None):
        with Path(f"/proc/{pid}/ns/net").open() as namespace:
            assert not _libc.setns(namespace.fileno(), 0)
        assert not _libc.unshare(0x20000)  # CLONE_NEWNS
        subprocess.run(
            "mount --make-rprivate / && mount -t sysfs sysfs /sys", shell=True, check=True
        )
        os.environ.pop("UCX_NET_DEVICES", None)
        super().__init__(user)


class Site(ExitStack):
    """Hosts on one switch."""

    def __enter__(self):
        self._network = self.enter_context(Network())
        return self

    def machines(self, count, kind=Machine, wire=None):
        """Each has its `ip`."""
        start = partial(Child, kind, environment={"RESOLV_MULTI": "on"})
        machines = [self.enter_context(start()) for _ in range(count)]
        for machine in machines:
            machine.ip = self._network.plug(machine, wire)
        return machines

    def neighbour(self, machine, user=None, kind=Neighbour):
        neighbour = self.enter_context(Child(kind, machine.pid, user))
        neighbour.ip = machine.ip
        return neighbour
