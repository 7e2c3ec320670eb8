"""What an engine's blocks are called on a node whose other engines may have other weights.

The checkpoint's own weights use vLLM's keys unchanged, and a named weight version puts its digest
before them. In any other state nobody can say which weights the engine has, so it uses a prefix of
its own. Nothing is wiped: blocks under a name that is no longer used are evicted in their turn.
"""

import hashlib
import secrets
from collections.abc import Callable

from p2p.interface import logger, printable
from tiering.vllm.weights import COUNTED, DEFAULT_VERSION, EngineState, Weights

PREFIX_BYTES = 16


class Names(Weights):
    def __init__(self, engine: Callable[[], EngineState], are_fixed: bool) -> None:
        super().__init__(engine, are_fixed)
        self.prefix = b""
        self.is_used = False  # A request has run under this prefix.

    def reset(self) -> None:
        """vLLM's reset asks that nothing from before be read, and a neighbour may still want it."""
        super().reset()
        if self.is_used and not self._are_fixed:
            self._use(None)

    def _announce(self, text: str, cause: str, outcome: str) -> None:
        is_named = text == DEFAULT_VERSION or not (self._nonce or COUNTED.fullmatch(text))
        self._use(text if is_named else None)

    def _use(self, version: str | None) -> None:
        self.is_used = False
        if version is None:
            self.prefix = secrets.token_bytes(PREFIX_BYTES)
            logger.warning(
                "this engine's weights may have changed, so it shares no block until it has a new "
                "weight version and an empty cache. If they never change, set fixed_weights"
            )
        else:
            digest = hashlib.sha256(version.encode(errors="surrogatepass")).digest()
            self.prefix = b"" if version == DEFAULT_VERSION else digest[:PREFIX_BYTES]
            logger.info("this engine shares the blocks of weight version '%s'", printable(version))
