"""This machine's network interfaces and RDMA ports."""

import ctypes
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path

from transports.address import IP

RDMA_DEVICES = Path("/sys/class/infiniband")
_MAX_RDMA_PORTS = 62  # UCX aborts on a list of over 64 devices.
# Where the IP is in a `sockaddr_in` and a `sockaddr_in6`, and its length.
_IP_FIELDS: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}


class _Entry(ctypes.Structure):
    """The leading fields of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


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


def _addresses() -> Iterator[tuple[IP, str]]:
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return
    try:
        at = first.value
        while at:
            entry = _Entry.from_address(at)
            family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
            if family in _IP_FIELDS:
                offset, size = _IP_FIELDS[family]
                ip = ip_address(ctypes.string_at(entry.address + offset, size))
                yield ip, os.fsdecode(entry.name).partition(":")[0]  # An alias is `eth0:1`.
            at = entry.next
    finally:
        libc.freeifaddrs(first)
