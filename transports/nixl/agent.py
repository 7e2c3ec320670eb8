"""A thin wrapper of one NIXL agent. Every call into NIXL is made here.

It uses the raw bindings because NIXL's own wrapper makes the progress thread spin a whole core,
and logs to stdout.
"""

import contextlib
import mmap
import os
import uuid
from dataclasses import dataclass
from typing import Any, NewType

import numpy as np
from numpy.typing import NDArray

from transports import forks
from transports.data import Endpoint
from transports.descriptors import PER_AGENT, shortage
from transports.interfaces import rdma_ports
from transports.nixl.bindings import load_bindings
from transports.nixl.ucx import Footprint

Slots = NDArray[np.int32]
Handle = NewType("Handle", int)

# UCX's progress thread wakes on network events, so this only sets how often it looks unprompted.
# LIBFABRIC's sleeps through them, so with any other back end the delay is NIXL's default of 0.
_PROGRESS_SLEEP_US = 100_000
_METADATA_HEADER = b"nixlSerDes|Agent"


class NixlError(RuntimeError):
    """A NIXL call failed. If it was about a posted write, that write may still be running."""


class Disconnected(NixlError):
    """The connection has failed, which is the one error known to end a write."""


@dataclass(frozen=True, slots=True)
class AgentOptions:
    backends: tuple[str, ...] = ("UCX",)
    allow_cma: bool = True
    loopback: bool = False
    interface: str | None = None

    def ucx_settings(self) -> dict[str, str]:
        settings = {"engine_config": self.ucx_config()}
        if self.interface and not self.loopback and "UCX_NET_DEVICES" not in os.environ:
            # Only this setting can hold commas. NIXL adds ":1" to it, which the NUL cuts off.
            # Nodes of this host that listen on loopback have no other way here than `lo`.
            settings["device_list"] = ",".join([self.interface, *rdma_ports(), "lo"]) + "\0"
        return settings

    def describe_devices(self) -> str:
        if devices := os.environ.get("UCX_NET_DEVICES"):
            return f"UCX_NET_DEVICES={devices}"
        return "lo" if self.loopback else self.interface or "any interface"

    def ucx_config(self) -> str:
        """NIXL splits this at every comma, and skips a key that the environment sets as UCX_KEY."""
        settings = [
            "TLS=^rc_gda",  # These GPU lanes fail to reconnect after a peer is replaced.
            "TCP_CONN_NB=y",  # Otherwise dialling a silent host blocks the calling thread.
        ]
        if self.loopback:
            settings.append("NET_DEVICES=lo")
        elif self.interface:
            settings.append("TCP_BRIDGE_ENABLE=y")  # UCX skips a bridge, even one that is named.
        if not self.allow_cma:
            settings.append("SHM_DEVICES=")  # Unlike TLS=^cma, this holds under any UCX_TLS.
        return ",".join(settings)


def environment_excludes_cma() -> bool:
    transports = os.environ.get("UCX_TLS", "all")
    names_cma = not {"all", "sm", "shm", "cma"}.isdisjoint(
        name.lstrip("\\").partition(":")[0] for name in transports.lstrip("^").split(",")
    )
    return names_cma if transports.startswith("^") else not names_cma


def can_refuse_cma() -> bool:
    return environment_excludes_cma() or not os.environ.get("UCX_SHM_DEVICES")


def agent_name(metadata: bytes) -> bytes:
    """Read the name without loading the metadata, since loading can harm what has that name."""
    name_at = len(_METADATA_HEADER) + 8
    name_len = int.from_bytes(metadata[len(_METADATA_HEADER) : name_at], "little")
    if not metadata.startswith(_METADATA_HEADER) or not 0 < name_len < len(metadata) - name_at:
        raise NixlError("the target's metadata is not a NIXL agent's")
    return metadata[name_at : name_at + name_len]


@dataclass(frozen=True, slots=True)
class RemoteAgent:
    """An attached target."""

    name: bytes
    slot_list: int
    connections: dict[int, str]  # The TCP sockets that were dialled for it.


class Agent:
    """One agent over a run of slots, and one blank block. One thread at a time may use it."""

    def __init__(
        self, base_addr: int, num_blocks: int, block_len: int, options: AgentOptions
    ) -> None:
        if cause := shortage(PER_AGENT):  # UCX may abort the process if it finds out for itself.
            raise NixlError(cause)
        self._api = api = load_bindings()
        self._handles: set[Handle] = set()
        self._slot_lists: set[int] = set()
        self._blank = np.frombuffer(mmap.mmap(-1, block_len, flags=mmap.MAP_PRIVATE), np.uint8)
        runs = [(base_addr, num_blocks), (self._blank.ctypes.data, 1)]
        regions = [(address, count * block_len, 0, "") for address, count in runs]
        self._region = api.nixlRegDList(api.DRAM_SEG, regions)

        config = api.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.syncMode = api.NIXL_THREAD_SYNC_NONE
        config.pthrDelay = _PROGRESS_SLEEP_US if set(options.backends) == {"UCX"} else 0
        # NIXL destroys an agent when its last reference goes, so this must stay the only one.
        self._nixl: Any = None
        self._footprint = Footprint()
        self._options = options
        try:
            with forks.held_off(), self._footprint.recording():
                forks.keep_from_children(self, {})
                # The name is new each time, because peers refuse a known name with a new address.
                self._nixl = api.nixlAgent(f"kvpeer-{uuid.uuid4().hex}", config)
                self._create_backends(options)
            self._call("registerMem", self._region, [])
            self.endpoint = Endpoint(self._call("getLocalMD"), base_addr, num_blocks, block_len)
            self._own_slots = self._describe(api.NIXL_INIT_AGENT, runs, block_len)
        except BaseException:
            self._destroy()
            raise

    @property
    def open_handles(self) -> int:
        return len(self._handles)

    @property
    def is_deaf(self) -> bool:
        return self._footprint.is_deaf

    def attach(self, target: Endpoint) -> RemoteAgent:
        """After a failure, this agent may refuse the target's name for good."""
        before = self._footprint.connections()
        name = self._call("loadRemoteMD", target.metadata)
        dialled = dict(self._footprint.connections().items() - before.items())
        try:
            runs = [(target.base_addr, target.num_blocks)]
            return RemoteAgent(name, self._describe(name, runs, target.block_len), dialled)
        except NixlError:
            self._call("invalidateRemoteMD", name)
            raise

    def detach(self, remote: RemoteAgent) -> None:
        """Its writes must have ended: they would go on, with no way left to poll them."""
        self._call("releasedDlistH", remote.slot_list)
        self._slot_lists.remove(remote.slot_list)
        self._call("invalidateRemoteMD", remote.name)

    def prepare(self, remote: RemoteAgent, sources: Slots, destinations: Slots) -> Handle:
        sides = (self._own_slots, sources, remote.slot_list, destinations)
        handle = Handle(self._call("makeXferReq", self._api.NIXL_WRITE, *sides))
        self._handles.add(handle)
        return handle

    def post(self, handle: Handle) -> bool:
        """Start a write, and say whether it is done. On CMA this call does the copying."""
        return self._is_success(self._call("postXferReq", handle))

    def is_done(self, handle: Handle) -> bool:
        return self._is_success(self._call("getXferStatus", handle))

    def release(self, handle: Handle) -> None:
        """This does not stop a running write."""
        self._call("releaseXferReq", handle)
        self._handles.remove(handle)

    def close(self) -> None:
        """Destroy the agent. Only this stops its writes, and TCP or RDMA writes to it."""
        if self._nixl is None:
            return
        clean_up: list[tuple[str, object]] = [
            *(("releaseXferReq", handle) for handle in self._handles),
            *(("releasedDlistH", slot_list) for slot_list in self._slot_lists),
            ("deregisterMem", self._region),
        ]
        for method, argument in clean_up:
            with contextlib.suppress(NixlError):
                self._call(method, argument)
        self._destroy()
        self._handles.clear()
        self._slot_lists.clear()

    def _destroy(self) -> None:
        with forks.held_off(), self._footprint.erasing():
            self._nixl = None
            forks.forget(self)

    def _create_backends(self, options: AgentOptions) -> None:
        available = self._call("getAvailPlugins")
        for backend in options.backends:
            if backend not in available:
                raise NixlError(f"NIXL has no back end {backend!r}, only {', '.join(available)}")
            settings = options.ucx_settings() if backend == "UCX" else {}
            self._call("createBackend", backend, settings)

    def _describe(self, owner: str | bytes, runs: list[tuple[int, int]], block_len: int) -> int:
        # One strided row (address, length, device, stride, count) describes any number of slots.
        rows = np.array([[at, block_len, 0, block_len, count] for at, count in runs], np.uint64)
        slot_list: int = self._call("prepXferDlist", owner, self._api.DRAM_SEG, rows, [])
        self._slot_lists.add(slot_list)
        return slot_list

    def _is_success(self, status: object) -> bool:
        if status == self._api.NIXL_SUCCESS:
            return True
        if status == self._api.NIXL_IN_PROG:
            return False
        raise NixlError(f"the write's status is {status}")

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._nixl, method)(*arguments)
        except Exception as error:  # NIXL's exceptions have no base class of their own.
            disconnected = isinstance(error, self._api.nixlRemoteDisconnectError)
            detail = f"{method}: {error}"
            if disconnected or method == "loadRemoteMD":
                detail += f" (the writer's data plane uses {self._options.describe_devices()})"
            if cause := shortage(1):
                detail += f"; {cause}"
            failure = (Disconnected if disconnected else NixlError)(detail)
        # Raised out here, it drops the first traceback, which could keep the agent alive.
        raise failure
