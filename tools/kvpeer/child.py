"""An object in a process of its own."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from kvpeer.console import Failure


class Child:
    """Builds `factory(*arguments)` in a new process, and calls its methods from this one."""

    def __init__(
        self,
        factory: Callable[..., object],
        *arguments: object,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, dict(environment or {}), factory, arguments), daemon=True
        )
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._pipe.close()

    @property
    def pid(self) -> int:
        assert self._process.pid is not None
        return self._process.pid

    def call(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.finish()

    def begin(self, method: str, *arguments: object) -> None:
        with suppress(BrokenPipeError):  # `finish` says why it ended.
            self._pipe.send((method, arguments))

    def has_answer(self) -> bool:
        return self._pipe.poll()

    def finish(self, timeout_s: float | None = None) -> Any:
        if not self._pipe.poll(timeout_s):
            raise Failure(f"a child process did not answer in {timeout_s} s")
        try:
            error, value = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            raise Failure(f"a child process ended with status {self._process.exitcode}") from None
        if error:
            raise Failure(f"a child process failed: {error}")
        return value

    def freeze(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def is_frozen(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(
    parent: Connection,
    environment: dict[str, str],
    factory: Callable[..., object],
    arguments: tuple[object, ...],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this one.
    os.environ.update(environment)
    os.dup2(2, 1)  # The parent's stdout may be JSON, and libraries log there.
    try:
        target = factory(*arguments)
        while True:
            method, arguments = parent.recv()
            parent.send((None, getattr(target, method)(*arguments)))
    except (EOFError, BrokenPipeError):
        return  # The parent has gone.
    except Exception as error:
        traceback.print_exc()
        parent.send((repr(error), None))
