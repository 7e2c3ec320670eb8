"""This machine's network interfaces and RDMA ports."""

import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path

import psutil

from transports.address import IP, Address, Resolve, find_ips

RDMA_DEVICES = Path("/sys/class/infiniband")
_MAX_RDMA_PORTS = 62  # UCX aborts on a list of over 64 devices.


def interface_of(ip: IP) -> str | None:
    """The interface that has this IP, if one here does."""
    return dict(_addresses()).get(ip)


def is_here(ip: IP) -> bool:
    """Whether it is one of this host's. Strangers can make a node ask, so it is cheap."""
    return ip.is_loopback or ip.is_unspecified or ip in _own_ips(int(time.monotonic()))


@lru_cache(maxsize=1)
def _own_ips(second: int) -> set[IP]:
    return set(dict(_addresses()))


def rdma_ports() -> list[str]:
    """Those that are up, by UCX's names, such as `mlx5_0:1`."""
    ports = []
    for state in sorted(RDMA_DEVICES.glob("*/ports/*/state")):
        with suppress(OSError):
            if "ACTIVE" in state.read_text():
                ports.append(f"{state.parents[2].name}:{state.parent.name}")
    return ports[:_MAX_RDMA_PORTS]


def source_ips(listen: IP, public: Address, resolve: Resolve) -> list[IP | None]:
    """The IPs to call from, in turn. Peers know a host with several by the one that they dial."""
    if not listen.is_unspecified:
        return [None if listen.is_loopback else listen]
    with suppress(OSError):  # An advertised name need only resolve elsewhere.
        if is_here(ip := find_ips(public, resolve)[0]) and not ip.is_loopback:
            return [ip, None]
    return [None]


def _addresses() -> Iterator[tuple[IP, str]]:
    with suppress(OSError):  # Descriptors have run out.
        for name, entries in psutil.net_if_addrs().items():
            for entry in entries:
                if entry.family in (socket.AF_INET, socket.AF_INET6):
                    # An IP may end in a zone, and an alias is named like `eth0:1`.
                    yield ip_address(entry.address.partition("%")[0]), name.partition(":")[0]
