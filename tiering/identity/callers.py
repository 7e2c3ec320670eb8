"""Reaching an engine that builds its cache without handing itself over."""

import inspect
from typing import Any


def held_by_a_caller(kind: type) -> Any:
    """The first of the callers' variables that has this type, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), kind):  # `isinstance` would wake lazy proxies.
                return value
    return None
