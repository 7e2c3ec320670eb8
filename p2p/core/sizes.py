"""Sizes as people write them."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)
_PREFIXES = "KMGTP"


def parse_size(size: int | str) -> int:
    """Bytes in a size such as 4096, "4GiB" or "500 MB". Gi is a power of 1024, and G of 1000."""
    match = _SIZE.fullmatch(str(size).strip().replace("_", ""))
    if not match:
        raise ValueError(f"{size!r} is not a size; write it like 4096, 500MB or 4GiB")
    number, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix.upper()) + 1) if prefix else 1
    num_bytes = Fraction(number) * unit
    if num_bytes < 1:
        raise ValueError(f"a size must be at least one byte, not {size!r}")
    if not prefix and num_bytes.denominator != 1:
        raise ValueError(f"{size!r} is not a whole number of bytes; is the unit missing?")
    return int(num_bytes)


def format_size(num_bytes: float) -> str:
    """A short form for people to read, such as "1.5 GiB"."""
    unit = "B"
    for prefix in _PREFIXES:
        if round(num_bytes, 1) < 1024:
            break
        num_bytes /= 1024
        unit = f"{prefix}iB"
    return f"{round(num_bytes, 1):g} {unit}"
