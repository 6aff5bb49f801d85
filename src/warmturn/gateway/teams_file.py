"""A file of teams: TOML with a `[[teams]]` table for each. No error quotes it, since any word of it may be a key."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from warmturn.common.errors import UsageError
from warmturn.common.toml_files import read_toml

FORMAT_VERSION = 1
MAX_TEAMS = 4096

_LONGEST_NAME = 128
_LEAST_SHARE = 1e-6
_MOST_SHARE = 1e6
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_TABLE_HEADER = re.compile(r"\s*\[\[\s*teams\s*\]\]")


class ListedTeam(Struct, frozen=True, kw_only=True):
    name: str
    keys: tuple[str, ...]
    share: float = 1.0
    cache_group: str | None = None

    def __repr__(self) -> str:
        return f"ListedTeam({self.name!r})"


class _Wrong(Exception):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def load_teams(path: Path, other_keys: dict[str, str | None] | None = None) -> list[ListedTeam]:
    """`other_keys` are those that no team may have, by what each is."""
    try:
        text, document = read_toml(path, "a teams file")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    lines = text.split("\n")
    with _blaming(path, lines, 0):
        tables = _tables_in(document)
    owners = {key: owner for owner, key in (other_keys or {}).items() if key}
    teams: dict[str, ListedTeam] = {}
    for number, table in enumerate(tables, 1):
        with _blaming(path, lines, number):
            team = _team_in(table)
            if team.name in teams:
                raise _Wrong("name", "`name` is another team's too")
            for key in team.keys:
                if key in owners:
                    raise _Wrong("keys", f"one of `keys` is also {owners[key]}")
            owners.update(dict.fromkeys(team.keys, f"a key of the team {team.name}"))
            teams[team.name] = team
    return list(teams.values())


def _tables_in(document: dict[str, Any]) -> list[dict[str, Any]]:
    fields = _known_fields(document, ("format-version", "teams"))
    version = fields.get("format-version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        shown = version if isinstance(version, int) else "no whole number"
        raise _Wrong("format-version", f"`format-version` is {shown}, and this warmturn reads {FORMAT_VERSION}")
    tables = fields.get("teams")
    if not (isinstance(tables, list) and 0 < len(tables) <= MAX_TEAMS and all(type(each) is dict for each in tables)):
        raise _Wrong("teams", f"a teams file has 1 to {MAX_TEAMS} [[teams]] tables")
    return tables


def _team_in(table: dict[str, Any]) -> ListedTeam:
    fields = _known_fields(table, ("name", "keys", "share", "cache-group"))
    name = _name_in(fields, "name")
    keys = fields.get("keys")
    if not (isinstance(keys, list) and all(map(_is_key, keys))):
        raise _Wrong("keys", "`keys` must be a list of quoted keys, each of printable ASCII and not empty")
    share = fields.get("share", 1)
    if type(share) not in (int, float) or not _LEAST_SHARE <= share <= _MOST_SHARE:
        raise _Wrong("share", f"`share` must be a number from {_LEAST_SHARE:f} to {_MOST_SHARE:.0f}, without quotes")
    group = _name_in(fields, "cache-group") if "cache-group" in fields else None
    return ListedTeam(name=name, keys=tuple(key.strip() for key in keys), share=float(share), cache_group=group)


def _known_fields(table: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    fields = {}
    for key, value in table.items():
        field = _spelt(key)
        if field not in known:
            raise _Wrong(field, f"the only fields here are {', '.join(f'`{each}`' for each in known)}")
        if field in fields:
            raise _Wrong(field, f"`{field}` is given twice")
        fields[field] = value
    return fields


def _name_in(fields: dict[str, Any], field: str) -> str:
    name = fields.get(field)
    if not (isinstance(name, str) and 0 < len(name.strip()) <= _LONGEST_NAME and not _CONTROL.search(name.strip())):
        raise _Wrong(field, f"`{field}` must be 1 to {_LONGEST_NAME} characters of text, in quotes")
    return name.strip()


def _is_key(key: object) -> bool:
    return isinstance(key, str) and bool(key.strip()) and key.strip().isascii() and key.strip().isprintable()


def _spelt(key: str) -> str:
    return key.strip(" \t\r\"'[]").lower().replace("_", "-")


@contextmanager
def _blaming(path: Path, lines: list[str], table_number: int) -> Iterator[None]:
    """Table 0 is the top, to which a table with a mistyped header belongs, wherever that stands."""
    try:
        yield
    except _Wrong as wrong:
        starts = [0, *(index for index, line in enumerate(lines) if _TABLE_HEADER.match(line))]
        start = starts[min(table_number, len(starts) - 1)]
        end = starts[table_number + 1] if 0 < table_number < len(starts) - 1 else len(lines)
        found = (index for index in range(start, end) if _spelt(lines[index].partition("=")[0]) == wrong.field)
        raise UsageError(f"{path}, line {next(found, start) + 1}: {wrong}") from None
