"""Engines and hosts in other processes. Importing vLLM is slow, so tests share the processes."""

import gc
import os
import sys
import traceback
from functools import partial
from pkgutil import resolve_name

from kvpeer.child import Child
from kvpeer.lab.vllm_host import PEER_TIER, STOCK
from tests.support.waiting import wait_until
from tests.vllm.ledger import freeze
from tests.vllm.prompts import prompt, pull_from

# The stand-in model computes faster than any pull, so the policy is told otherwise.
HASTY = {**PEER_TIER, "prefill_tokens_per_s": 1}
TRUSTING = {**HASTY, "stock_peers": True}
TIERS = {"kvpeer": TRUSTING, "stock": STOCK}


class NodeError(Exception):
    """A call raised in the other process. The text is its traceback."""


class Node:
    """Calls the methods of whatever its process has built."""

    def __init__(self, variables):
        self._child = Child(_Workshop, environment={**variables, "VLLM_LOGGING_LEVEL": "WARNING"})
        self.pid, self.thaw, self.kill = self._child.pid, self._child.thaw, self._child.kill

    def __getattr__(self, method):
        return partial(self._call, method)

    def build(self, *arguments, **options):
        self._call("build", *arguments, **options)
        self._address = self._call("address")

    def address(self):
        """Known even while it is frozen."""
        return self._address

    def freeze(self):
        freeze(self.pid)

    def _call(self, method, *arguments, **options):
        error, value = self._child.call("call", method, arguments, options)
        if error:
            raise NodeError(error)
        return value


def meet(server, client):
    """Until two engines have a session, a stock client misses and a hasty one may give up."""

    def a_pull_hits():
        server.run(tokens := prompt(1))
        return client.run(tokens, pull_from(server.address()))

    wait_until(a_pull_hits)


def assert_idle(*nodes):
    for node in nodes:
        try:
            wait_until(lambda node=node: not node.leftovers(), timeout_s=20)
        except AssertionError:
            raise AssertionError(f"left on {node.address()}: {node.leftovers()}") from None


class _Workshop:
    def __init__(self):
        self._built = None
        self._environment = dict(os.environ)
        sys.path += os.environ["PYTHONPATH"].split(":")  # It was set after Python had started.
        resolve_name("tests.vllm.engine")  # All processes import at once, before they are asked.
        gc.freeze()  # Or each collection walks all of vLLM.

    def call(self, method, arguments, options):
        try:
            target = self if method in ("build", "scrap") else self._built
            return None, getattr(target, method)(*arguments, **options)
        except Exception:
            return traceback.format_exc(), None

    def build(self, name, *arguments, environment=(), **options):
        self._environment = dict(os.environ)
        os.environ.update(environment)
        self._built = resolve_name(name)(*arguments, **options)

    def scrap(self):
        built, self._built = self._built, None
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        if built:
            built.close()
        del built
        gc.collect()
