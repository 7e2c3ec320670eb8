"""What one check found, and what to do about it."""

from dataclasses import dataclass
from enum import StrEnum

from kvpeer.console import say_beside


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warn"
    FAILED = "FAIL"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    check: str
    text: str
    fix: str = ""

    def show(self) -> None:
        say_beside(f"  {self.verdict:<5} {self.check:<14} ", self.text)
        if self.fix:
            say_beside(f"  {'':<5} {'fix:':>14} ", self.fix)


def ok(check: str, text: str) -> Finding:
    return Finding(Verdict.OK, check, text)


def warning(check: str, text: str, fix: str = "") -> Finding:
    return Finding(Verdict.WARNING, check, text, fix)


def failed(check: str, text: str, fix: str) -> Finding:
    return Finding(Verdict.FAILED, check, text, fix)
