"""The node's log: a line for each event, with its time in UTC and its level."""

import json
import logging
import sys
from datetime import UTC, datetime
from enum import StrEnum, auto

from kvpeer.console import plain


class LogFormat(StrEnum):
    TEXT = auto()
    JSON = auto()


class LogLevel(StrEnum):
    DEBUG = auto()
    INFO = auto()
    WARNING = auto()
    ERROR = auto()


class _Formatter(logging.Formatter):
    def __init__(self, kind: LogFormat) -> None:
        super().__init__()
        self._kind = kind

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._kind is LogFormat.JSON:
            return json.dumps(fields)
        line = f"{time} {record.levelname:<7} {plain(fields['message'])}"
        return f"{line}\n{fields['traceback']}" if record.exc_info else line


def log_to_stderr(kind: LogFormat, level: LogLevel) -> None:
    """Other libraries' warnings go the same way, so that every line can be parsed."""
    (handler := logging.StreamHandler(sys.stderr)).setFormatter(_Formatter(kind))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("kvpeer").setLevel(level.upper())
