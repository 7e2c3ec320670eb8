"""NIXL's Python wrapper, whose spinning thread would cost a rival a core here."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

from transports.nixl.bindings import load_bindings


def set_sleeping(sleeps: bool) -> None:
    """For the agents that are made from now on."""
    wrapper, bindings = import_module("nixl").nixl_agent, load_bindings()

    def sleeping_agent(name: str, config: Any) -> Any:
        config.pthrDelay = 100_000
        return bindings.nixlAgent(name, config)

    patched = SimpleNamespace(**{**vars(bindings), "nixlAgent": sleeping_agent})
    wrapper.__init__.__globals__["nixlBind"] = patched if sleeps else bindings
