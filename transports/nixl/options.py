"""Which of UCX's transports an agent opens, and what this process must have for them."""

import os
import re
import resource
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from transports.interfaces import rdma_ports

_LOCKED_BYTES = 80 << 20  # What an agent locks on each RDMA device, beside the pool.
_CAP_IPC_LOCK = 1 << 14


@dataclass(frozen=True, slots=True)
class AgentOptions:
    backends: tuple[str, ...] = ("UCX",)
    allow_cma: bool = True
    loopback: bool = False
    interface: str | None = None
    allow_tcp: bool = True  # Its ports let anyone write to any address of this process.
    rdma: tuple[str, ...] = ()  # The devices.

    @property
    def reaches_anyone(self) -> bool:
        has_cma = self.allow_cma and not environment_excludes_cma()
        return bool(has_cma or self.allow_tcp or self.rdma) or self.backends != ("UCX",)

    def ucx_settings(self) -> dict[str, str]:
        settings = {"engine_config": self.ucx_config()}
        # Only this setting can hold commas, and it wins over the environment. NIXL adds ":1" to
        # it, which the NUL cuts off.
        if not self.allow_tcp:
            settings["device_list"] = ",".join(self.rdma) + "\0"
        elif self.interface and not self.loopback and "UCX_NET_DEVICES" not in os.environ:
            # Nodes of this host that listen on loopback have no other way here than `lo`.
            settings["device_list"] = ",".join([self.interface, *self.rdma, "lo"]) + "\0"
        return settings

    def describe_devices(self) -> str:
        if not self.allow_tcp:
            return ", ".join(self.rdma) or "no network"
        if devices := os.environ.get("UCX_NET_DEVICES"):
            return f"UCX_NET_DEVICES={devices}"
        return "lo" if self.loopback else self.interface or "any interface"

    def lacks_memory(self, pool_len: int, agents: int = 1) -> str:
        """Says so if `ulimit -l` leaves no room to register the pool that many more times."""
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if not self.rdma or limit == resource.RLIM_INFINITY:
            return ""
        status = dict(re.findall(r"(\w+):\s*(\w+)", Path("/proc/self/status").read_text()))
        needed = (int(status["VmPin"]) << 10) + agents * len(self.rdma) * (pool_len + _LOCKED_BYTES)
        if needed <= limit or int(status["CapEff"], 16) & _CAP_IPC_LOCK:
            return ""
        return f"`ulimit -l` is {limit >> 20} MiB, and RDMA must lock {(needed >> 20) + 1} MiB"

    def lacks_port(self) -> str:
        ports = re.fullmatch(r"(\d+)(?:-(\d+))?", os.environ.get("UCX_TCP_PORT_RANGE", ""))
        if not (self.allow_tcp and ports):
            return ""
        for port in range(int(ports[1]), int(ports[2] or ports[1]) + 1):
            with suppress(OSError, OverflowError), socket.socket() as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(("", port))
                return ""
        return f"no port of UCX_TCP_PORT_RANGE={ports[0]} is free: widen it"

    def ucx_config(self) -> str:
        """NIXL splits this at every comma, and skips a key that the environment sets as UCX_KEY."""
        settings = [
            # The GPU lanes of `rc_gda` fail to reconnect after a peer is replaced.
            "TLS=^rc_gda" if self.rdma or not rdma_ports() else "TLS=^ib",
            "TCP_CONN_NB=y",  # Otherwise dialling a silent host blocks the calling thread.
        ]
        if not self.allow_tcp:
            settings.append("MM_ERROR_HANDLING=y")  # So that shared memory can stand in for it.
        elif self.loopback:
            settings.append("NET_DEVICES=lo")
        elif self.interface:
            settings.append("TCP_BRIDGE_ENABLE=y")  # UCX skips a bridge, even one that is named.
        if not self.allow_cma:
            settings.append("SHM_DEVICES=")  # Unlike TLS=^cma, this holds under any UCX_TLS.
        return ",".join(settings)


def choose_rdma(loopback: bool) -> tuple[tuple[str, ...], str]:
    """The devices to use, or else why there are none."""
    if not (ports := rdma_ports()):
        return (), "no RDMA device is up"
    named = os.environ.get("UCX_NET_DEVICES", "all")
    if loopback and named == "all":
        return (), "it listens on loopback"
    names, is_negated = named.lstrip("^").split(","), named.startswith("^")
    chosen = tuple(p for p in ports if bool({"all", p, p.split(":")[0]} & set(names)) != is_negated)
    return chosen, "" if chosen else "UCX_NET_DEVICES names no RDMA device"


def environment_excludes_cma() -> bool:
    transports = os.environ.get("UCX_TLS", "all")
    names_cma = not {"all", "sm", "shm", "cma"}.isdisjoint(
        name.lstrip("\\").partition(":")[0] for name in transports.lstrip("^").split(",")
    )
    return names_cma if transports.startswith("^") else not names_cma


def can_refuse_cma() -> bool:
    return environment_excludes_cma() or not os.environ.get("UCX_SHM_DEVICES")


def host_id(allow_tcp: bool) -> str:
    """The same for processes that UCX can connect through shared memory."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = [Path("/proc/self/ns", kind).stat().st_ino for kind in ("pid", "ipc", "net")]
    except OSError:
        return ""
    return f"{boot} {os.geteuid()} {spaces} {allow_tcp}"
