"""TOML that a user has written: read within limits, and the line on which each key stands."""

import re
import tomllib
from pathlib import Path
from typing import Any

from warmturn.common.errors import UsageError, require
from warmturn.common.flags import field_of

MAX_FILE_BYTES = 4 * 2**20
MAX_LINES = 100_000

_STRING_OR_COMMENT = re.compile(
    r"""
      "{3} (?: [^"\\] | \\. | "(?!"") )*+ "{0,5}
    | '{3} (?: [^'] | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n] | \\. )*+ "?
    | ' [^'\n]*+ '?
    | \# [^\n]*+
    """,
    re.VERBOSE | re.DOTALL,
)
# Outside strings, a number has at most one dot.
_DEEP_KEY = re.compile(r"\.[^.=,]*+\.")


def read_toml(path: Path, kind: str) -> tuple[str, dict[str, Any]]:
    """Returns the file's text, and the settings in it."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    require(len(content) <= MAX_FILE_BYTES, f"{path} is larger than {kind}'s limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = content.decode("utf-8-sig")
        _require_quick_to_parse(path, text)
        return text, tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: save it as that") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error


def line_of(text: str, field: str | None, table_name: str, table_number: int) -> int:
    """The line of a field in one of the `[[table_name]]` tables, or else in the top, or else that table's first line.

    Tables are numbered from 1, and 0 is the top.
    """
    lines = text.split("\n")
    header = re.compile(rf"\s*\[\[\s*{table_name}\s*\]\]", re.IGNORECASE)
    starts = [0, *(index for index, line in enumerate(lines) if header.match(line))]
    ends = [*starts[1:], len(lines)]
    # Tables that are written inline have no header, and lie in the top.
    table_number = min(table_number, len(starts) - 1)
    if table_number == 0:
        # A table with a mistyped header belongs to the top, wherever it stands.
        searched = list(range(len(lines)))
    else:
        searched = [*range(starts[table_number], ends[table_number]), *range(ends[0])]
    found = (index for index in searched if field and field_of(lines[index].partition("=")[0]) == field_of(field))
    return next(found, starts[table_number]) + 1


def _require_quick_to_parse(path: Path, text: str) -> None:
    """tomllib's memory grows with the square of a dotted key's length."""
    lines = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text).split("\n")
    require(sum(bool(line.strip()) for line in lines) <= MAX_LINES, f"{path} has over {MAX_LINES} lines of settings")
    for number, line in enumerate(lines, 1):
        if _DEEP_KEY.search(line):
            raise UsageError(f"{path}, line {number}: keys have no dots, and a value with dots needs quotes")
