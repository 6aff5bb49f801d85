"""TOML that a user has written, read within limits."""

import re
import tomllib
from pathlib import Path
from typing import Any

from warmturn.common.errors import UsageError, require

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


def _require_quick_to_parse(path: Path, text: str) -> None:
    """tomllib's memory grows with the square of a dotted key's length."""
    lines = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text).split("\n")
    require(sum(bool(line.strip()) for line in lines) <= MAX_LINES, f"{path} has over {MAX_LINES} lines of settings")
    for number, line in enumerate(lines, 1):
        if _DEEP_KEY.search(line):
            raise UsageError(f"{path}, line {number}: keys have no dots, and a value with dots needs quotes")
