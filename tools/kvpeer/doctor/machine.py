"""Checks of this machine. The path and the fence are tried with real writes, not inferred."""

import mmap
import os
import re
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from kvpeer.child import Child
from kvpeer.console import Failure, cause
from kvpeer.doctor.findings import Finding, failed, ok, warning
from kvpeer.doctor.writer import BLOCK_BYTES, FILL, NUM_BLOCKS, Writer
from p2p import Settings, open_link
from p2p.core.sizes import format_size
from p2p.parts import admission_for, data_interface, open_nixl
from transports import DataTransport, Endpoint
from transports.address import Address, find_ips, resolve_with_system
from transports.admission import WAYS_IN
from transports.interfaces import rdma_ports
from transports.nixl import NixlTransport
from transports.nixl.options import choose_rdma

INTERFACES = Path("/sys/class/net")

# With UCX_PROTO_INFO set, UCX logs a table for each operation on each connection. This finds the
# lanes in the last row, for the largest messages, of writes to another process.
_WRITE_LANES = re.compile(
    r"-node cfg#.*\n.*remote memory write.*\n(?:.*\n){1,12}?.*\.\.inf *\|[^|]*\|([^|]*)\|"
)
_UCX_FIX = "unset UCX_TLS and UCX_NET_DEVICES, or name transports and devices that exist here"


def check_machine(settings: Settings) -> Iterator[Finding]:
    yield _check_listening(settings)
    if settings.stock_peers:
        yield check_interface(settings)
    yield from _check_data_plane(settings)
    yield check_rdma(settings)
    yield check_locked_memory(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], bool(rdma_ports()))


def check_rdma(settings: Settings) -> Finding:
    """What a node opens if it listens beyond loopback."""
    if not rdma_ports():
        return ok("RDMA", "no device is up, so blocks travel between hosts by TCP")
    pool = memoryview(mmap.mmap(-1, BLOCK_BYTES))
    try:
        nixl = NixlTransport(pool, BLOCK_BYTES, backends=settings.backends, allow_tcp=False)
        with closing(nixl):
            nixl.start(lambda: None)
            why = nixl.reach(0).no_rdma
    except (ImportError, RuntimeError, OSError) as error:
        why = cause(error)
    if why:
        return warning("RDMA", f"blocks travel between hosts by TCP, since {why}")
    return ok("RDMA", f"NIXL opened {', '.join(choose_rdma(loopback=False)[0])}")


def check_interface(settings: Settings) -> Finding:
    """Which interface UCX's TCP uses, for stock peers."""
    interface, chosen = data_interface(settings), os.environ.get("UCX_NET_DEVICES")
    if chosen:
        others = [name for name in chosen.split(",") if (INTERFACES / name).exists()]
        if not interface or not others or interface in others:
            return ok("interface", f"UCX_NET_DEVICES picks {chosen}")
        return warning(
            "interface",
            f"this node is dialled on {interface}, but UCX_NET_DEVICES moves blocks on {chosen}",
            f"unset UCX_NET_DEVICES, unless peers can reach {chosen}",
        )
    if interface is None:
        return warning(
            "interface",
            "neither `listen` nor `advertise` is an interface's IP, so UCX may pick any",
            "set UCX_NET_DEVICES to the interfaces that peers can reach",
        )
    state = INTERFACES / interface / "operstate"
    if state.exists() and state.read_text().strip().endswith("down"):
        fix = "bring it up, or listen on the IP of another"
        return failed("interface", f"{interface}, which this node listens on, is down", fix)
    return ok("interface", f"stock peers' blocks move on {interface}")


def check_locked_memory(limit: int, has_rdma: bool) -> Finding:
    if limit == resource.RLIM_INFINITY:
        return ok("locked memory", "unlimited")
    if not has_rdma:
        return ok("locked memory", f"limited to {format_size(limit)}, which matters only to RDMA")
    return warning(
        "locked memory",
        f"limited to {format_size(limit)}, and RDMA locks the whole pool",
        "use `ulimit -l unlimited`, Docker's `--ulimit memlock=-1`, or the IPC_LOCK capability",
    )


def _check_listening(settings: Settings) -> Finding:
    try:
        with closing(open_link(settings, is_command=True)) as link:
            address, listen = link.address, Address.parse(settings.listen)
    except OSError as error:
        return failed("listen", cause(error), "give --listen a free port and an IP of this machine")
    if not admission_for(settings).may_listen(find_ips(listen, resolve_with_system)[0]):
        return warning(
            "listen", f"a node would not start at {listen}: it has nobody to admit", WAYS_IN
        )
    return ok("listen", f"a node can listen here, as {address}")


def _check_data_plane(settings: Settings) -> Iterator[Finding]:
    pool = mmap.mmap(-1, NUM_BLOCKS * BLOCK_BYTES)
    try:
        name = f"version {version('nixl')}"
        receiver = open_nixl(memoryview(pool), BLOCK_BYTES, settings)
        window = receiver.start(lambda: None)
    except ImportError as error:
        yield failed("NIXL", f"it does not load: {cause(error)}", "pip install --upgrade nixl")
        return
    except (RuntimeError, OSError) as error:
        yield failed("NIXL", f"it does not start: {cause(error)}", f"check --backends; {_UCX_FIX}")
        return

    with closing(receiver), tempfile.NamedTemporaryFile(prefix="kvpeer-ucx-") as log:
        if receiver.cma_refusal and not settings.stock_peers:
            yield ok("path", f"two processes here use TCP, since {receiver.cma_refusal}")
            return
        yield ok("NIXL", f"{name}, with {', '.join(settings.backends)}")
        # The fence makes a write fail on purpose, which NIXL would log as an error.
        environment = {"UCX_PROTO_INFO": "y", "UCX_LOG_FILE": log.name, "NIXL_LOG_LEVEL": "FATAL"}
        with Child(Writer, settings, environment=environment) as writer:
            if problem := _try_write(writer, window, pool):
                yield failed("path", f"a write between two processes failed: {problem}", _UCX_FIX)
                return
            yield _name_path(log.read().decode(errors="replace"))
            yield _check_fence(writer, receiver, window, pool, settings.load_timeout_s)


def _try_write(writer: Child, window: Endpoint, pool: mmap.mmap) -> str:
    """What went wrong, if anything did."""
    _clear(pool)
    try:
        problem: str = writer.call("write", window)
    except Failure as failure:
        return str(failure)
    return problem or ("" if pool[:] == FILL * len(pool) else "its bytes did not all arrive")


def _name_path(ucx_log: str) -> Finding:
    if not (tables := _WRITE_LANES.findall(ucx_log)):
        return warning("path", "a write between two processes works, but UCX did not name its path")
    return ok("path", f"UCX picked {tables[-1].strip()} between two processes here")


def _check_fence(
    writer: Child, receiver: DataTransport, window: Endpoint, pool: mmap.mmap, timeout_s: float
) -> Finding:
    """Freeze the writer in the middle of a write, fence, clear the pool, and let it finish."""
    fix = "give the node --no-allow-cma"
    try:
        _clear(pool)
        writer.call("start_flood", window)
        give_up_at = time.monotonic() + timeout_s
        while not pool[0]:
            if time.monotonic() > give_up_at:
                return failed("fence", "the writes that it was to stop never began", fix)
            time.sleep(0.001)
        writer.freeze()
        new_window = receiver.fence_window()
        _clear(pool)
        writer.thaw()
        writer.call("finish_flood")
    except (Failure, RuntimeError, OSError) as error:
        return failed("fence", f"it could not be tried: {cause(error)}", fix)
    if late_bytes := pool[:].count(FILL):
        return failed("fence", f"{format_size(late_bytes)} from a frozen writer landed late", fix)
    if problem := _try_write(writer, new_window, pool):
        return failed("fence", f"a write to the new window failed: {problem}", fix)
    return ok("fence", "a frozen writer changed nothing after the fence")


def _clear(pool: mmap.mmap) -> None:
    pool[:] = bytes(len(pool))
