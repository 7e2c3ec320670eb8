"""`DataTransport` on NIXL: a receiver, and writer threads behind a queue."""

import atexit
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from transports.data import Completion, Endpoint, Outcome, Reach, Write
from transports.forks import OwningProcess
from transports.log import logger
from transports.nixl.agent import Agent, NixlError
from transports.nixl.job import MAX_BLOCKS, WriteJob
from transports.nixl.options import AgentOptions, choose_rdma, host_id
from transports.nixl.receiver import Receiver
from transports.nixl.writers import CLOSED, WorkQueue, Writer
from transports.pages import address_of


class NixlTransport:
    """Writes blocks of `pool` to peers, and lets peers write into it.

    Peers on the same host copy straight into the pool (CMA) if it is a shared mapping and
    `allow_cma` is on. `loopback` keeps UCX on the loopback interface, and `interface` keeps TCP
    between hosts on that one. Where the environment sets `UCX_TLS` or `UCX_NET_DEVICES`, that
    setting wins, except that it cannot turn CMA back on. With `touch_pool`, the pool's pages are
    made in the background, and not by the first writes. Without `allow_tcp` it opens no port, and
    reaches only this host and those that have RDMA.

    UCX reports failed connections on stdout. A program that needs its stdout should set
    `UCX_LOG_FILE=stderr` before it starts a transport.
    """

    def __init__(
        self,
        pool: memoryview,
        block_len: int,
        *,
        backends: Sequence[str] = ("UCX",),
        num_threads: int = 2,
        allow_cma: bool = True,
        allow_tcp: bool = True,
        loopback: bool = False,
        interface: str | None = None,
        touch_pool: bool = False,
    ) -> None:
        if pool.readonly or not pool.c_contiguous:
            raise ValueError("the pool must be writable and contiguous")
        if block_len < 1 or not 0 < pool.nbytes // block_len <= MAX_BLOCKS:
            raise ValueError(
                f"a pool of {pool.nbytes} bytes must hold 1 to {MAX_BLOCKS} blocks of {block_len}"
            )
        if num_threads < 1 or not backends:
            raise ValueError("NIXL needs at least one writer thread and one back end")
        self._process = OwningProcess()
        self._pool = memoryview(pool)  # A view of our own keeps the memory mapped until `close`.
        self._pool_len = pool.nbytes
        self._wake: Callable[[], None] = lambda: None
        self._completions: list[Completion] = []
        self._completions_lock = threading.Lock()

        memory = (address_of(pool), pool.nbytes)
        rdma, self._no_rdma = choose_rdma(loopback)
        options = AgentOptions(tuple(backends), allow_cma, loopback, interface, allow_tcp, rdma)
        if lack := options.lacks_memory(pool.nbytes, agents=1 + num_threads):
            logger.warning("not using RDMA: %s", lack)
            options, self._no_rdma = replace(options, rdma=()), lack
        self._receiver = Receiver(*memory, block_len, options, touch_pool)
        self._queue = WorkQueue(num_threads)
        self._writers = [
            Writer(index, self._queue, lambda: Agent(*memory, self._receiver.options), self._report)
            for index in range(num_threads)
        ]

    @property
    def open_handles(self) -> int:
        return sum(sender.open_handles for writer in self._writers for sender in writer.senders)

    @property
    def attached_targets(self) -> int:
        senders = (sender for writer in self._writers for sender in writer.senders)
        return len({name for sender in senders for name in sender.target_names})

    @property
    def cma_refusal(self) -> str | None:
        """Why peers cannot write here over CMA, or None if they can. Complete after `start`."""
        return self._receiver.cma_refusal

    @property
    def windows_left(self) -> int:
        """At 0, a fence still works, but the node then refuses CMA and has no window."""
        return self._receiver.windows_left

    @property
    def needs_new_window(self) -> bool:
        agent = self._receiver.agent
        return agent is not None and agent.is_deaf

    def reach(self, port: int) -> Reach:
        """What was really opened, after `start`."""
        agent, options = self._receiver.agent, self._receiver.options
        takes_cma = self.cma_refusal is None and "UCX" in options.backends
        unopened = f"NIXL did not open {', '.join(options.rdma)}: check its provider, and UCX_TLS"
        no_rdma = "" if agent and agent.has_rdma else self._no_rdma or unopened
        host = host_id(options.allow_tcp) if takes_cma else ""
        return Reach(port, host, no_rdma, self._receiver.probe_addr)

    def reuse_window(self, endpoint: Endpoint) -> None:
        """Only on evidence that everyone who was given this fenced endpoint has done with it."""
        self._process.require_current()
        self._receiver.reuse(endpoint)

    def start(self, wake: Callable[[], None]) -> Endpoint:
        self._process.require_current()
        self._wake = wake
        try:
            endpoint = self._open_first_window()
            if not self._receiver.options.reaches_anyone:
                self._writers = []
            for writer in self._writers:
                writer.open_sender()
        except BaseException:
            self.close()
            raise
        for writer in self._writers:
            writer.start()
        # Python aborts if it exits while a thread is inside NIXL, or frees the pool under a write.
        atexit.register(self.close)
        return endpoint

    def submit(self, write: Write) -> None:
        self._process.require_current()
        try:
            job = WriteJob.check(write, self._pool_len)
            # UCX crashes a target that is reached through shared memory and cannot reach back.
            is_alike = self._receiver.options.allow_tcp or job.is_portless
            if not (self._writers and is_alike):
                raise RuntimeError("the target's NIXL needs stock_peers=true on this node")
            if len(job.sources):
                self._queue.put(job)
            else:
                self._report(Completion(write.id, Outcome.DONE))
        except (ValueError, TypeError, RuntimeError) as error:
            self._report(Completion(write.id, Outcome.REFUSED, str(error)))

    def poll(self) -> list[Completion]:
        self._process.require_current()
        with self._completions_lock:
            completions, self._completions = self._completions, []
        return completions

    def detach(self, target: Endpoint) -> None:
        self._process.require_current()
        self._queue.detach(target)

    def fence_writes(self, write_ids: Collection[int]) -> None:
        self._process.require_current()
        for job in self._queue.fence(write_ids):
            self._report(Completion(job.id, Outcome.REFUSED, "fenced before it was posted"))

    def fence_window(self) -> Endpoint:
        self._process.require_current()
        return self._receiver.reopen()

    def close(self) -> None:
        if not self._process.is_current:
            return
        atexit.unregister(self.close)
        for job in self._queue.close():
            self._report(Completion(job.id, Outcome.REFUSED, CLOSED))
        for writer in self._writers:
            if writer.is_alive():
                writer.join()
            writer.close()  # It may never have started.
        self._receiver.close()
        self._pool.release()

    def _open_first_window(self) -> Endpoint:
        options = self._receiver.options
        try:
            return self._receiver.reopen()
        except NixlError as error:
            if options.allow_tcp or options.backends != ("UCX",):
                raise
            logger.warning("not using NIXL, which does not start: %s", error)
            self._receiver.why_no_cma = why = f"NIXL does not start: {error}"
        self._no_rdma = self._no_rdma or why
        self._receiver.options = replace(options, allow_cma=False, rdma=())
        return self._receiver.reopen()

    def _report(self, completion: Completion) -> None:
        with self._completions_lock:
            self._completions.append(completion)
            already_woken = len(self._completions) > 1
        if already_woken:
            return  # Waking is a system call, and so a release of the GIL.
        try:
            self._wake()
        except Exception:
            logger.exception("could not announce a completed write")
