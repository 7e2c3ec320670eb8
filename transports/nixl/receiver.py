"""The receiving side: one agent that peers write to, replaced at every fence."""

import threading
import time
from dataclasses import replace

from transports.data import Endpoint
from transports.nixl.agent import (
    Agent,
    AgentOptions,
    NixlError,
    can_refuse_cma,
    environment_excludes_cma,
)
from transports.nixl.window import NoWindow, Window

# A CMA write pins up to 4 MiB of our pages and then copies into them, and covering the window
# does not stop that copy. Linux has no call that waits for it. It takes about a millisecond, plus
# however long the writer is kept off its core.
CMA_SETTLE_S = 0.1


class Receiver:
    def __init__(
        self, pool_addr: int, num_blocks: int, block_len: int, options: AgentOptions
    ) -> None:
        self._pool_addr = pool_addr
        self._num_blocks = num_blocks
        self._block_len = block_len
        self._options = options
        self._lock = threading.Lock()  # A fence and `close` may come from different threads.
        self._agent: Agent | None = None
        self._window: Window | None = None
        self._settled_at = 0.0
        self._closed = False
        self.cma_refusal: str | None = None
        if not options.allow_cma:
            self.cma_refusal = "allow_cma is off"
        elif environment_excludes_cma():
            self.cma_refusal = "UCX_TLS leaves it out"

    def reopen(self) -> Endpoint:
        """Fence the present endpoint, if there is one, and open the next."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the transport is closed")
            self._shut()
            try:
                self._agent = self._open()
            finally:
                self._settle()
            return self._agent.endpoint

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._shut()
            self._settle()

    def _open(self) -> Agent:
        if self.cma_refusal is None:
            try:
                self._window = Window(self._pool_addr, self._num_blocks * self._block_len)
            except NoWindow as reason:
                self.cma_refusal = str(reason)
            else:
                base_addr = self._window.base_addr
                return Agent(base_addr, self._num_blocks, self._block_len, self._options)
        if not can_refuse_cma():
            raise NixlError(f"unset UCX_SHM_DEVICES: it forces CMA on, but {self.cma_refusal}")
        # Without CMA, destroying the agent is the whole fence, so no window is needed.
        options = replace(self._options, allow_cma=False)
        return Agent(self._pool_addr, self._num_blocks, self._block_len, options)

    def _shut(self) -> None:
        if self._agent is not None:
            self._agent.close()
            self._agent = None
        if self._window is not None:
            self._window.cover()
            self._window = None
            self._settled_at = time.monotonic() + CMA_SETTLE_S

    def _settle(self) -> None:
        time.sleep(max(0.0, self._settled_at - time.monotonic()))
