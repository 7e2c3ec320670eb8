"""What a scenario is, and how one is declared."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from kvpeer.lab.chaos.trial import Trial

Play = TypeVar("Play", bound=Callable[..., None])

BOTH_PATHS = ("cma", "tcp")


@dataclass(frozen=True)
class Scenario:
    name: str
    summary: str
    play: Callable[[Trial], None]
    path: str = "cma"
    needs_hosts: bool = False  # It makes network namespaces.


class Table(list[Scenario]):
    def __init__(self, needs_hosts: bool = False) -> None:
        self._needs_hosts = needs_hosts

    def add(
        self, paths: tuple[str, ...] = ("",), cases: Mapping[str, Any] | None = None
    ) -> Callable[[Play], Play]:
        """Declare a function as a scenario for each case, which it takes as `case`, and path."""

        def declare(play: Play) -> Play:
            stem, summary = play.__name__.replace("_", "-"), inspect.getdoc(play) or ""
            bound = {label: partial(play, case=case) for label, case in (cases or {}).items()}
            for label, variant in (bound or {"": partial(play)}).items():
                for path in paths:
                    name = "/".join(filter(None, (stem, label, path)))
                    self.append(Scenario(name, summary, variant, path or "cma", self._needs_hosts))
            return play

        return declare
