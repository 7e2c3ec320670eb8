"""Hosts made of network namespaces, on a switch that leads nowhere else.

Each namespace belongs to one child process and has no name, so it vanishes with that process.
"""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvpeer.child import Child
from kvpeer.lab.checks import wait_for
from kvpeer.lab.relay import Relay

SUBNET = "10.77.0.0/24"  # Of every host on a `Network`.
_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000


def obstacle() -> str | None:
    """What this process lacks, if it cannot make hosts."""
    if not all(map(shutil.which, ["ip", "tc", "unshare", "mount"])):
        return "iproute2 and util-linux are needed to make network namespaces"
    probe = ["unshare", "--net", "--mount", "mount", "-t", "sysfs", "sysfs", "/sys"]
    if subprocess.run(probe, capture_output=True).returncode:
        return "root is needed to make network namespaces"
    return None


@dataclass(frozen=True)
class Wire:
    """Between one host and the switch."""

    uplink_mbit: int | None = None
    delay_s: float = 0.0  # Each way.
    loss: float = 0.0  # The share of packets, each way.


class Host:
    """For a `Child`, whose process it moves into a namespace. List it first among the bases."""

    def __init__(self) -> None:
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | _CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "cannot make a namespace")
        # UCX finds its devices in /sys, which shows the namespace that mounted it.
        self.shell("mount --make-rprivate / && mount -t sysfs sysfs /sys && ip link set lo up")
        os.environ.pop("UCX_NET_DEVICES", None)
        super().__init__()

    def shell(self, command: str) -> str:
        return subprocess.check_output(command, shell=True, text=True)

    def bring_up(self, interface: str, address: str) -> None:
        self.shell(f"ip addr add {address} dev {interface} && ip link set {interface} up")
        self.await_state(interface, is_up=True)

    def await_state(self, interface: str, is_up: bool) -> None:
        what, show = f"{interface} to go {'up' if is_up else 'down'}", f"ip link show {interface}"
        wait_for(what, lambda: ("state UP" in self.shell(show)) == is_up)

    def add_dead_interface(self, ip: str) -> None:
        """As Docker leaves on every host: up, in the same range, and reaching no other host."""
        self.shell("ip link add docker0 type veth peer name nowhere && ip link set nowhere up")
        self.bring_up("docker0", f"{ip}/16")


def build_beside(pid: int, factory: Callable[..., object], *arguments: object) -> object:
    """For a `Child`, which joins the network of the `Host` with that process id."""
    with Path(f"/proc/{pid}/ns/net").open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot join a namespace")
    return factory(*arguments)


class _Switch(Host):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._relays: list[Relay] = []
        self.shell("ip link add switch type bridge && ip link set switch up")

    def add_port(self, number: int, pid: int, wire: Wire) -> None:
        port = f"port{number}"
        self.shell(f"ip link add {port} up type veth peer name eth0 netns {pid}")
        if wire.delay_s or wire.loss:
            near, far = f"near{number}", f"far{number}"
            self.shell(f"ip link add {near} up type veth peer name {far}")
            self._relays.append(Relay(port, near, wire.delay_s, wire.loss, self._seed + number))
            port = far
        self.shell(f"ip link set {port} master switch up")

    def packets(self) -> tuple[int, int]:
        return sum(r.packets for r in self._relays), sum(r.dropped for r in self._relays)


class Network:
    def __init__(self, seed: int = 0) -> None:
        self._switch = Child(_Switch, seed)
        self._hosts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._switch.__exit__()

    def plug(self, host: Child, wire: Wire | None = None) -> str:
        """Give a `Host` its `eth0`. Returns the IP."""
        wire = wire or Wire()
        self._hosts += 1
        host.call("shell", "true")  # Once it answers, its namespace exists.
        self._switch.call("add_port", self._hosts, host.pid, wire)
        ip = f"10.77.0.{self._hosts}"
        host.call("bring_up", "eth0", f"{ip}/24")
        self._switch.call("await_state", f"port{self._hosts}", True)
        if wire.loss:  # Or the kernel would send up to 64 KiB as one packet.
            host.call("shell", "ip link set eth0 gso_max_segs 1")
        if wire.uplink_mbit:
            mbit = wire.uplink_mbit  # The queue holds 40 ms.
            shaper = f"tbf rate {mbit}mbit burst {max(64, mbit // 4)}kb limit {mbit * 512 // 100}kb"
            host.call("shell", f"tc qdisc add dev eth0 root {shaper}")
        return ip

    def packets(self) -> tuple[int, int]:
        """How many have entered a wire with delay or loss, and how many of them it lost."""
        counts: tuple[int, int] = self._switch.call("packets")
        return counts
