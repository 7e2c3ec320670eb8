"""Everything that `tiering` exports, under the name that people install, and the command."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tiering import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Imports the library on first use, so that a command pays only for what it needs."""
        # Python asks here before it imports one of this package's own modules.
        if name.isidentifier() and find_spec(f"{__name__}.{name}") is None:
            library = import_module("tiering")
            if name == "__all__" or name in library.__all__:
                return getattr(library, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *import_module("tiering").__all__})
