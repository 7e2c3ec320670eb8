"""What a process is using, as the kernel sees it."""

import re
from pathlib import Path
from typing import NamedTuple

from kvpeer.console import Failure

ANY = 1 << 30  # As an allowance, for a figure that is not judged.


class Usage(NamedTuple):
    memory_mib: int  # Private memory. The pool is shared, and its size is fixed.
    mappings: int
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid: int) -> "Usage":
        process = Path(f"/proc/{pid}")
        private_kib = re.findall(r"RssAnon:\s*(\d+)", (process / "status").read_text())
        if not private_kib:
            raise Failure("a child process has ended")
        return cls(
            int(private_kib[0]) >> 10,
            (process / "maps").read_bytes().count(b"\n"),
            len(list((process / "fd").iterdir())),
            len(list((process / "task").iterdir())),
        )


def excess(before: NamedTuple, after: NamedTuple, allowed: NamedTuple) -> dict[str, int]:
    """How much each figure has grown, where that is more than is allowed."""
    rows = zip(before._fields, before, after, allowed, strict=True)
    return {name: now - then for name, then, now, most in rows if now - then > most}
