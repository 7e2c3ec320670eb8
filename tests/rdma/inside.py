"""What runs in a guest: one node at a time, and the guest's RDMA device."""

import os
import resource
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

import transports.zmq  # noqa: F401  (So that its bytecode is made outside.)
from kvpeer.doctor.machine import check_rdma
from p2p import Settings
from tests.support.caches import load, put
from tests.support.patience import PATIENT
from tiering import Layout, Tier
from transports.nixl import receiver

LAYOUT = Layout(64 << 10)
KEYS = [b"key %d" % number for number in range(32)]
PAINT = 0xEE
COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
_close_agent = receiver._Opening.close_agent


class Inside:
    def __init__(self):
        self.tier, self._kept = None, []

    def open(self, ip, locked_mib=None, holds=False, **settings):
        self.close()
        limit = locked_mib << 20 if locked_mib else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, resource.RLIM_INFINITY))
        settings = {**PATIENT, "listen": f"{ip}:0", "allow": "10.9.0.0/24", **settings}
        self.tier = Tier(LAYOUT, len(KEYS) * LAYOUT.block_bytes, num_threads=1, **settings)
        if holds:
            put(self.tier, KEYS)
        return self.tier.address

    def close(self):
        if self.tier:
            self.tier.close()
        self.keep_old_agents(False)

    def load(self, peer):
        """Every block is checked. Returns the path, and its reason."""
        self.tier.clear()
        assert (result := load(self.tier, KEYS, peer)).fetched == len(KEYS), result
        [status] = [each for each in self.tier.status().peers if each.address == peer]
        return status.path, status.path_reason

    def begin_load(self, peer):
        self.tier.clear()
        self._load = self.tier.load(KEYS, peer)

    def abandon_load_and_paint(self):
        with self._load:
            self._load.cancel()
            assert self._load.wait_until_retired(200)
        self.tier.memory[:] = PAINT

    def unpainted_bytes(self):
        return int((self.tier.memory != PAINT).sum())

    def keep_old_agents(self, keeps):
        """Takes out the part of the fence that stops RDMA."""
        keep = lambda opening: self._kept.append(opening)  # noqa: E731
        receiver._Opening.close_agent = keep if keeps else _close_agent
        while self._kept:
            self._kept.pop().close_agent()

    def status(self):
        return self.tier.status()

    def doctor(self, ip):
        finding = check_rdma(Settings(listen=f"{ip}:0", num_threads=1))
        return str(finding.verdict), finding.text

    def listening_ports(self):
        return sum(c.status == "LISTEN" for c in psutil.Process().net_connections("tcp"))

    def packets(self, way):
        return int((COUNTERS / f"{way}_pkts").read_text())

    def block_rdma(self, blocks):
        """Its packets die on arrival, so the other side's device keeps repeating them."""
        command = f"tc qdisc {'add' if blocks else 'del'} dev eth0 ingress"
        if blocks:
            roce = "match ip protocol 17 0xff match ip dport 4791 0xffff"
            command += f" && tc filter add dev eth0 ingress protocol ip u32 {roce} action drop"
        subprocess.run(command, shell=True, check=True)


def serve(calls):
    inside = Inside()
    calls.send((None, "ready"))
    while call := calls.recv():
        method, arguments, options = call
        try:
            calls.send((None, getattr(inside, method)(*arguments, **options)))
        except Exception:
            calls.send((traceback.format_exc(), None))
    inside.close()


if __name__ == "__main__":
    serve(Connection(os.open(sys.argv[1], os.O_RDWR)))
