"""A pipe that hands pages of any mapping to a socket, with no copy."""

import ctypes
import fcntl
import os
from array import array

from transports import forks
from transports.descriptors import KEPT_FREE, name_of, shortage
from transports.pages import address_of

_libc = ctypes.PyDLL(None, use_errno=True)  # It keeps the GIL.
_libc.vmsplice.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint]


class Pipe:
    def __init__(self, size: int) -> None:
        if cause := shortage(KEPT_FREE):
            raise OSError(cause)
        with forks.held_off():
            self._out, self._in = os.pipe()
            forks.keep_from_children(self, {self._in: name_of(self._in)})
        try:
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, size)
            self._take([])
        except OSError:
            self.close()
            raise

    def pass_on(self, buffers: list[memoryview], socket: int) -> int:
        """Send as much as the pipe holds, and say how much that was."""
        left = size = self._take(buffers)
        while left:
            left -= os.splice(self._out, socket, left)
        return size

    def close(self) -> None:
        os.close(self._in)
        os.close(self._out)
        forks.forget(self)

    def _take(self, buffers: list[memoryview]) -> int:
        ranges = array("Q", [n for buffer in buffers for n in (address_of(buffer), len(buffer))])
        address, _ = ranges.buffer_info()
        size: int = _libc.vmsplice(self._in, address, len(buffers), os.SPLICE_F_NONBLOCK)
        if size < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return size
