"""Which weights a node's KV comes from, when they can change in place. It is one layout field.

default                       nothing has happened since the checkpoint was loaded
default+resets:2+sleeps:1     no version is set, so any reset may have been for an update
v7                            vLLM's weight version. Whoever sets one says when weights change
v7 over older KV (NONCE)      the caches hold KV from before; matches nobody until a reset
"""

import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from p2p.interface import Driver, abridged, logger, printable

FIELD = "weight_version"
DEFAULT_VERSION = "default"  # vLLM's, until one is set.

COUNTED = re.compile(r"default(?:\+resets:([0-9]{1,9}))?(?:\+sleeps:([0-9]{1,9}))?")


class EngineState(NamedTuple):
    version: str
    is_working: bool = False
    holds_blocks: bool = False  # vLLM cannot empty the device's prefix cache while it does.
    is_paused: bool = False
    is_asleep: bool = False


class Weights:
    """Lives under vLLM's lock, but for `stated`, which changes on the driver's thread.

    A change reaches the driver ahead of any later load, offer or reply, since they share its queue.
    """

    driver: Driver  # Set once it exists; it needs `stated` first.

    def __init__(self, engine: Callable[[], EngineState], are_fixed: bool) -> None:
        self.stated = self._latest = DEFAULT_VERSION
        self._engine, self._are_fixed = engine, are_fixed
        self._version = DEFAULT_VERSION
        self._resets = self._sleeps = 0
        self._given_counts: tuple[int, int] | None = None  # They replace ours at the next reset.
        self._has_kv = False  # A request has run since the last reset.
        self._nonce = ""  # Set while the caches may hold KV of other weights.
        self._may_sleep = False  # The last reset was counted, and its pause has not ended.

    @property
    def are_mixed(self) -> bool:
        """The caches may hold KV of other weights than those stated, so it is of use to nobody."""
        return bool(self._nonce)

    def observe(self) -> None:
        """Call in each poll and step, before anything is lent or loaded."""
        engine = self._engine()
        # Each call of vLLM's API brings a new object, so the same counts can be given twice.
        if engine.version is not self._version:
            self._take_version(engine.version)
        self._has_kv |= engine.is_working
        # vLLM resets first and sleeps afterwards. No request can run between the two.
        if self._may_sleep and engine.is_asleep:
            self._resets, self._sleeps = self._resets - 1, self._sleeps + 1
            self._restate("the reset was for a sleep, in which weights may change")
        self._may_sleep &= engine.is_paused and not engine.is_asleep

    def reset(self) -> None:
        """Call once the tier has drained, and before vLLM's lock is let go."""
        self.observe()
        engine = self._engine()
        counts = COUNTED.fullmatch(str(self._version)) is not None and not self._are_fixed
        if engine.holds_blocks:
            if counts:
                self._nonce = self._nonce or secrets.token_hex(4)
                self._restate("the cache was reset, but requests kept their KV")
            return
        self._has_kv, self._nonce, self._may_sleep = False, "", False
        if self._given_counts:
            (self._resets, self._sleeps), self._given_counts = self._given_counts, None
        elif counts:
            self._resets += 1
            self._may_sleep = engine.is_paused and not engine.is_asleep
        self._restate("the cache was reset")

    def _take_version(self, version: str) -> None:
        is_new, self._version = version != self._version, version
        counted = COUNTED.fullmatch(str(version))
        if counted and (is_new or self._latest != version):
            # Counts copied from a peer. Taken at once, the reset that follows would overshoot.
            self._given_counts = int(counted[1] or 0), int(counted[2] or 0)
        elif is_new:
            self._given_counts = None
        else:
            return
        self._may_sleep = False
        if self._has_kv or counted:
            self._nonce = self._nonce or secrets.token_hex(4)
        self._restate("vLLM's weight version was set")

    def _restate(self, cause: str) -> None:
        text = abridged(str(self._version))
        outcome = "It shares only with nodes that state the same"
        if self._nonce:
            text = f"{text} over older KV ({self._nonce})"
            outcome = "It shares nothing until its cache is reset with no request running"
        elif COUNTED.fullmatch(text):
            counts = {"resets": self._resets, "sleeps": self._sleeps}
            text = DEFAULT_VERSION + "".join(f"+{name}:{n}" for name, n in counts.items() if n)
            outcome += (
                ". To rejoin peers that have its weights, set vLLM's weight version to theirs and "
                "reset the cache; if weights never change, set fixed_weights"
            )
        if text != self._latest:
            self._latest = text
            self._announce(text, cause, outcome)

    def _announce(self, text: str, cause: str, outcome: str) -> None:
        logger.warning("%s, so this node's %s is '%s'. %s", cause, FIELD, printable(text), outcome)
        self.driver.call(partial(self._state, text))

    def _state(self, text: str) -> None:
        self.stated = text
        self.driver.node.restate_layout()
