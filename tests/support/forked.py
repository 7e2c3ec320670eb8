"""Child processes that start at once: they are forked from a server that has imported torch."""

import multiprocessing
from unittest import mock

from kvpeer.child import Child

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["pytest", "torch", "nixl", "tiering", "kvpeer.child"])


def forked(factory, *arguments):
    with mock.patch("multiprocessing.get_context", return_value=_SERVER):
        return Child(factory, *arguments)


def together(children, method, *arguments):
    """Make the same call in all of them at once, as a collective needs."""
    for child in children:
        child.begin(method, *arguments)
    return [child.finish() for child in children]
