"""kvpeer's lines in vLLM's log, with vLLM's own format, level and destination."""

import logging

from p2p.interface import logger

_vllm = logging.getLogger("vllm")


class _ToVllm(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        record.filename = f"kvpeer/{record.filename}"  # vLLM shows this, and no logger's name.
        _vllm.handle(record)


def join_vllm_log() -> None:
    """A logging configuration that names kvpeer, or that turns vLLM's off, is left as it is."""
    if _vllm.handlers and not logger.handlers:
        logger.addHandler(_ToVllm())
        logger.setLevel(logger.level or _vllm.getEffectiveLevel())
        logger.propagate = False
