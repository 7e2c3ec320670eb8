"""A forked child inherits a node's memory and descriptors, but none of its threads."""

import os


class Home:
    """The process that made something."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_here(self) -> bool:
        return self._pid == os.getpid()

    def require(self) -> None:
        if not self.is_here:
            raise RuntimeError(
                f"this tier belongs to process {self._pid}, and a forked child cannot use it: "
                "make a new Tier or PromptCache in the child, after the fork"
            )
