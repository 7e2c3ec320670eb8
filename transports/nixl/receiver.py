"""The receiving side: one agent that peers write to, replaced at every fence."""

import mmap
import threading
import time
import uuid
from dataclasses import dataclass, replace

from transports.data import Endpoint
from transports.log import logger
from transports.nixl.agent import Agent, NixlError
from transports.nixl.options import AgentOptions, can_refuse_cma, environment_excludes_cma
from transports.nixl.window import NoWindow, Sweeper, Window, windows_left
from transports.pages import address_of

# A CMA write pins up to 4 MiB of our pages and then copies into them, and covering the window
# does not stop that copy. Linux has no call that waits for it. It takes about a millisecond, plus
# however long the writer is kept off its core.
CMA_SETTLE_S = 0.1


@dataclass(frozen=True, slots=True)
class _Opening:
    """What stands behind one endpoint."""

    metadata: bytes
    agent: Agent | None  # There is none if it could reach nobody.
    window: Window | None
    takes_cma: bool

    def close_agent(self) -> None:
        """On RDMA this is the fence: the NIC holds the pages, not the addresses."""
        if self.agent:
            self.agent.close()

    def fence(self) -> None:
        self.close_agent()
        if self.window is not None:
            self.window.cover()
        if self.takes_cma:
            time.sleep(CMA_SETTLE_S)


class Receiver:
    def __init__(
        self,
        pool_addr: int,
        pool_len: int,
        block_len: int,
        options: AgentOptions,
        touch_pool: bool,
    ) -> None:
        self._touch_pool = touch_pool
        self._pool_addr = pool_addr
        self._pool_len = pool_len
        self._block_len = block_len
        self.options = options
        self._probe = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self.probe_addr = address_of(memoryview(self._probe))
        self._lock = threading.Lock()  # A fence and `close` may come from different threads.
        self._opening: _Opening | None = None
        self._unfenced: list[_Opening] = []  # One stays here if its fence fails.
        self._fenced: dict[bytes, Window] = {}  # By the metadata of their endpoints.
        self._sweeper: Sweeper | None = None
        self._closed = False
        self.cma_refusal: str | None = None
        self.why_no_cma = "allow_cma is off"

    @property
    def windows_left(self) -> int:
        return windows_left(self._pool_addr % mmap.PAGESIZE + self._pool_len)

    @property
    def agent(self) -> Agent | None:
        opening = self._opening
        return opening.agent if opening else None

    def reuse(self, endpoint: Endpoint) -> None:
        if window := self._fenced.pop(endpoint.metadata, None):
            window.release()

    def reopen(self) -> Endpoint:
        """Fence the present endpoint, if there is one, and open the next."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the transport is closed")
            if self._opening is not None:
                self._unfenced.append(self._opening)
                self._opening = None
            try:
                self._opening = opening = self._open()
            finally:
                self._finish_fences()
                if self._fenced:
                    self._start_sweeping()
            base_addr = opening.window.base_addr if opening.window else self._pool_addr
            slots = self._pool_len // self._block_len
            return Endpoint(opening.metadata, base_addr, slots, self._block_len)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._opening is not None:
                self._unfenced.append(self._opening)
                self._opening = None
            self._finish_fences()
            if self._sweeper is not None:
                self._sweeper.stop()

    def _open(self) -> _Opening:
        before = self._unfenced[-1].window if self._unfenced else None
        self.cma_refusal = None if self.options.allow_cma else self.why_no_cma
        if self.options.allow_cma and environment_excludes_cma():
            self.cma_refusal = "UCX_TLS leaves it out"
        try:
            window = Window(self._pool_addr, self._pool_len, before, self._touch_pool)
        except NoWindow as reason:
            window = None
            logger.warning("refusing CMA, and fencing a stock peer less surely: %s", reason)
            self.cma_refusal = self.cma_refusal or str(reason)
        options = replace(self.options, allow_cma=self.cma_refusal is None)
        if not options.reaches_anyone:
            return _Opening(uuid.uuid4().bytes, None, window, takes_cma=False)
        try:
            # Closing the old agent first leaves its locked memory to the new one. But it also frees
            # its TCP port, and only a window keeps a stale writer that dials it out of the pool.
            if self._unfenced and (before or not options.allow_tcp):
                self._unfenced[-1].close_agent()
            if not (options.allow_cma or can_refuse_cma()):
                raise NixlError(f"UCX_SHM_DEVICES forces CMA on, but {self.cma_refusal}: unset it")
            base_addr = window.base_addr if window else self._pool_addr
            agent = Agent(base_addr, self._pool_len, options, self.probe_addr)
        except BaseException:
            if window is not None:
                window.cover()
                window.release()  # Nobody has been told of it.
            raise
        return _Opening(agent.metadata, agent, window, options.allow_cma)

    def _finish_fences(self) -> None:
        while self._unfenced:
            opening = self._unfenced[-1]
            opening.fence()
            self._unfenced.pop()
            if opening.window is not None:
                self._fenced[opening.metadata] = opening.window

    def _start_sweeping(self) -> None:
        if self._sweeper is None:
            self._sweeper = Sweeper()
            self._sweeper.start()
