"""A thin wrapper of one NIXL agent. Every call into NIXL is made here.

It uses the raw bindings because NIXL's own wrapper makes the progress thread spin a whole core,
and logs to stdout.
"""

import contextlib
import mmap
import uuid
from typing import Any, NewType

import numpy as np
from numpy.typing import NDArray

from transports import forks
from transports.data import BLANK, Endpoint
from transports.descriptors import PER_AGENT, shortage
from transports.nixl.bindings import load_bindings
from transports.nixl.options import AgentOptions
from transports.nixl.ucx import AgentDescriptors
from transports.pages import address_of

Slots = NDArray[np.int32]
Handle = NewType("Handle", int)

# UCX's progress thread wakes on network events, so this only sets how often it looks unprompted.
# LIBFABRIC's sleeps through them, so with any other back end the delay is NIXL's default of 0.
_PROGRESS_SLEEP_US = 100_000
MAX_SLOT_LISTS = 256  # One is made again in microseconds, so the oldest is simply dropped.
PORTLESS = "kvpeer-portless"  # How the name of an agent with no TCP begins.
_METADATA_HEADER = b"nixlSerDes|Agent"


class NixlError(RuntimeError):
    """A NIXL call failed. If it was about a posted write, that write may still be running."""


class Disconnected(NixlError):
    """The connection has failed, which is the one error known to end a write."""


def agent_name(metadata: bytes) -> bytes:
    """Read the name without loading the metadata, since loading can harm what has that name."""
    name_at = len(_METADATA_HEADER) + 8
    name_len = int.from_bytes(metadata[len(_METADATA_HEADER) : name_at], "little")
    if not metadata.startswith(_METADATA_HEADER) or not 0 < name_len < len(metadata) - name_at:
        raise NixlError("the target's metadata is not a NIXL agent's")
    return metadata[name_at : name_at + name_len]


class Agent:
    """One agent over a pool. One thread at a time may use it."""

    def __init__(
        self, base_addr: int, pool_len: int, options: AgentOptions, probe_addr: int = 0
    ) -> None:
        # UCX may abort, hang or spin if it finds these out for itself.
        if cause := shortage(PER_AGENT) or options.lacks_memory(pool_len) or options.lacks_port():
            raise NixlError(cause)
        self._api = api = load_bindings()
        self._handles: set[Handle] = set()
        self._base_addr, self._pool_len = base_addr, pool_len
        # By owner, address, count and stride, with the last used at the end.
        self._slot_lists: dict[tuple[str | bytes, int, int, int], int] = {}
        self._regions: list[object] = []
        self._blanks: list[mmap.mmap] = []  # The last is the longest.

        config = api.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.syncMode = api.NIXL_THREAD_SYNC_NONE
        config.pthrDelay = _PROGRESS_SLEEP_US if set(options.backends) == {"UCX"} else 0
        # NIXL destroys an agent when its last reference goes, so this must stay the only one.
        self._nixl: Any = None
        self._descriptors = AgentDescriptors()
        self._options = options
        try:
            with forks.held_off(), self._descriptors.recording():
                forks.keep_from_children(self, {})
                # The name is new each time, because peers refuse a known name with a new address.
                kind = "kvpeer" if options.allow_tcp else PORTLESS
                self._nixl = api.nixlAgent(f"{kind}-{uuid.uuid4().hex}", config)
                self._create_backends(options)
            self._register(base_addr, pool_len)
            if probe_addr:
                self._register(probe_addr, 1)
            self.metadata: bytes = self._call("getLocalMD")
        except BaseException:
            self._destroy()
            raise

    @property
    def open_handles(self) -> int:
        return len(self._handles)

    @property
    def is_deaf(self) -> bool:
        return self._descriptors.is_deaf

    @property
    def has_rdma(self) -> bool:
        return self._descriptors.has_rdma

    def endpoint(self, block_len: int) -> Endpoint:
        return Endpoint(self.metadata, self._base_addr, self._pool_len // block_len, block_len)

    def attach(self, target: Endpoint) -> bytes:
        """Returns its name. After a failure, this agent may refuse that name for good."""
        name: bytes = self._call("loadRemoteMD", target.metadata)
        try:
            self._slot_list(name, target.base_addr, target.num_blocks, target.block_len)
            return name
        except NixlError:
            self._call("invalidateRemoteMD", name)
            raise

    def detach(self, remote: bytes) -> None:
        """Its writes must have ended: they would go on, with no way left to poll them."""
        for key in [key for key in self._slot_lists if key[0] == remote]:
            self._call("releasedDlistH", self._slot_lists.pop(key))
        self._call("invalidateRemoteMD", remote)

    def prepare(
        self, remote: bytes, target: Endpoint, sources: Slots, destinations: Slots
    ) -> Handle:
        block_len = target.block_len
        address, count = self._base_addr, self._pool_len // block_len
        if sources[0] == BLANK:
            address, count, sources = self._blank_block(block_len), 1, np.zeros_like(sources)
        ours = self._slot_list(self._api.NIXL_INIT_AGENT, address, count, block_len)
        theirs = self._slot_list(remote, target.base_addr, target.num_blocks, block_len)
        sides = (ours, sources, theirs, destinations)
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
            *(("releasedDlistH", slot_list) for slot_list in self._slot_lists.values()),
            *(("deregisterMem", region) for region in self._regions),
        ]
        for method, argument in clean_up:
            with contextlib.suppress(NixlError):
                self._call(method, argument)
        self._destroy()
        self._handles.clear()
        self._slot_lists.clear()

    def _destroy(self) -> None:
        with forks.held_off(), self._descriptors.erasing():
            self._nixl = None
            forks.forget(self)

    def _create_backends(self, options: AgentOptions) -> None:
        available = self._call("getAvailPlugins")
        for backend in options.backends:
            if backend not in available:
                raise NixlError(f"NIXL has no back end {backend!r}, only {', '.join(available)}")
            settings = options.ucx_settings() if backend == "UCX" else {}
            self._call("createBackend", backend, settings)

    def _register(self, address: int, size: int) -> None:
        region = self._api.nixlRegDList(self._api.DRAM_SEG, [(address, size, 0, "")])
        self._call("registerMem", region, [])
        self._regions.append(region)

    def _blank_block(self, size: int) -> int:
        """The address of that many zeros. Shorter ones stay, since writes may be reading them."""
        if not self._blanks or len(self._blanks[-1]) < size:
            blank = mmap.mmap(-1, 1 << (size - 1).bit_length(), flags=mmap.MAP_PRIVATE)
            self._register(address_of(memoryview(blank)), len(blank))
            self._blanks.append(blank)
        return address_of(memoryview(self._blanks[-1]))

    def _slot_list(self, owner: str | bytes, address: int, count: int, stride: int) -> int:
        key = (owner, address, count, stride)
        slot_list = self._slot_lists.pop(key, None)
        if slot_list is None:
            if len(self._slot_lists) >= MAX_SLOT_LISTS:  # A write keeps its own copy of its slots.
                self._call("releasedDlistH", self._slot_lists.pop(next(iter(self._slot_lists))))
            # One strided row (address, length, device, stride, count) describes all the slots.
            row = np.array([[address, stride, 0, stride, count]], np.uint64)
            slot_list = self._call("prepXferDlist", owner, self._api.DRAM_SEG, row, [])
        self._slot_lists[key] = slot_list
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
