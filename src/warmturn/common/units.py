"""Byte sizes and counts as people write them."""

import re

from warmturn.common.errors import UsageError

_DECIMAL = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BINARY = {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_UNIT_BYTES = {"": 1, "b": 1} | _DECIMAL | _BINARY


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if match is None or match[2] not in _UNIT_BYTES:
        raise UsageError(f"{text!r} is not a size: write bytes, or a number with a unit such as 8GiB or 500MB")
    return int(float(match[1]) * _UNIT_BYTES[match[2]])


def format_bytes(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if count >= _BINARY[unit.lower()]:
            return f"{count / _BINARY[unit.lower()]:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """For a noun whose plural adds an s."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
