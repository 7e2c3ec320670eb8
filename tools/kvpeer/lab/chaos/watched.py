"""What a child process can tell the harness about itself: its log and its heap."""

import ctypes
import logging
import sys
from typing import NamedTuple

ERRORS_SHOWN = 3


class Heap(NamedTuple):
    """What is in use. The kernel also counts what malloc has been given back, and keeps."""

    malloc_kib: int
    python_blocks: int  # Small objects, which do not come from malloc.


class Watched:
    def __init__(self) -> None:
        self._log = _Log()
        logging.getLogger().addHandler(self._log)

    def logged(self) -> list[str]:
        return self._log.warnings

    def breaches(self) -> list[str]:
        return [f"it logged an error: {error}" for error in self._log.errors[:ERRORS_SHOWN]]

    def heap(self) -> Heap:
        mallinfo = ctypes.CDLL(None).mallinfo
        mallinfo.restype = _Mallinfo
        info = mallinfo()
        return Heap((info.uordblks + info.hblkhd) >> 10, sys.getallocatedblocks())


class _Log(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.warnings: list[str] = []
        self.errors: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        is_error = record.levelno >= logging.ERROR
        (self.errors if is_error else self.warnings).append(self.format(record))


class _Mallinfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_uint) for name in _NAMES.split()]
