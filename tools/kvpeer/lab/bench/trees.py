"""Another version of kvpeer, from its source tree."""

import sys
from importlib import import_module
from pathlib import Path

PACKAGES = ("tiering", "p2p", "transports")
SIDES = "kvpeer.lab.bench.tiers"  # It uses the public API alone, so any release can run it.


def build_from(tree: Path | None, side: str, *arguments: object) -> object:
    """A `Holder` or a `Puller` on that tree's library, or on ours. Only for a new `Child`."""
    if tree:
        for name in list(sys.modules):  # The command imported some of ours as it started.
            if name.partition(".")[0] in PACKAGES or name == SIDES:
                del sys.modules[name]
        sys.path.insert(0, str(tree))
        for package in PACKAGES:
            if Path(str(import_module(package).__file__)).parent != tree / package:
                raise ValueError(f"{tree} has no package {package}")
    return getattr(import_module(SIDES), side)(*arguments)
