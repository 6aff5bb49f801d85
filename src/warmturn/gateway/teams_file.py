"""A file of teams: TOML with a `[[teams]]` table for each. No error quotes it, since any word of it may be a key."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from warmturn.common.errors import UsageError
from warmturn.common.flags import field_of
from warmturn.common.network import is_key
from warmturn.common.toml_files import line_of, read_toml

FORMAT_VERSION = 1
MAX_TEAMS = 4096

_LONGEST_NAME = 128
_LEAST_SHARE = 1e-6
_MOST_SHARE = 1e6
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class ListedTeam(Struct, frozen=True, kw_only=True):
    name: str
    keys: tuple[str, ...]
    share: float = 1.0
    cache_group: str | None = None

    def __repr__(self) -> str:
        return f"ListedTeam({self.name!r})"


def load_teams(path: Path, other_keys: dict[str, str | None] | None = None) -> list[ListedTeam]:
    """`other_keys` are those that no team may have, by what each is."""
    try:
        text, document = read_toml(path, "a teams file")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    with _naming_line(path, text):
        tables = _tables_in(document)
    owners = {key: owner for owner, key in (other_keys or {}).items() if key}
    teams: dict[str, ListedTeam] = {}
    for number, table in enumerate(tables, 1):
        with _naming_line(path, text, number):
            team = _team_in(table)
            if team.name in teams:
                raise UsageError("`name` is another team's too", field="name")
            for key in team.keys:
                if key in owners:
                    raise UsageError(f"one of `keys` is also {owners[key]}", field="keys")
            owners.update(dict.fromkeys(team.keys, f"a key of the team {team.name}"))
            teams[team.name] = team
    return list(teams.values())


def _tables_in(document: dict[str, Any]) -> list[dict[str, Any]]:
    fields = _known_fields(document, ("format-version", "teams"))
    version = fields.get("format-version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        shown = version if isinstance(version, int) else "no whole number"
        raise UsageError(
            f"`format-version` is {shown}, and this warmturn reads {FORMAT_VERSION}", field="format-version"
        )
    tables = fields.get("teams")
    if not (isinstance(tables, list) and 0 < len(tables) <= MAX_TEAMS and all(type(each) is dict for each in tables)):
        raise UsageError(f"a teams file has 1 to {MAX_TEAMS} [[teams]] tables", field="teams")
    return tables


def _team_in(table: dict[str, Any]) -> ListedTeam:
    fields = _known_fields(table, ("name", "keys", "share", "cache-group"))
    name = _name_in(fields, "name")
    keys = fields.get("keys")
    if not (isinstance(keys, list) and all(map(is_key, keys))):
        raise UsageError("`keys` must be a list of quoted keys, each of printable ASCII and not empty", field="keys")
    share = fields.get("share", 1)
    if type(share) not in (int, float) or not _LEAST_SHARE <= share <= _MOST_SHARE:
        raise UsageError(
            f"`share` must be a number from {_LEAST_SHARE:f} to {_MOST_SHARE:.0f}, without quotes", field="share"
        )
    group = _name_in(fields, "cache-group") if "cache-group" in fields else None
    return ListedTeam(name=name, keys=tuple(key.strip() for key in keys), share=float(share), cache_group=group)


def _known_fields(table: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    fields = {}
    for key, value in table.items():
        field = field_of(key).replace("_", "-")
        if field not in known:
            raise UsageError(f"the only fields here are {', '.join(f'`{each}`' for each in known)}", field=field)
        if field in fields:
            raise UsageError(f"`{field}` is given twice", field=field)
        fields[field] = value
    return fields


def _name_in(fields: dict[str, Any], field: str) -> str:
    name = fields.get(field)
    if not (isinstance(name, str) and 0 < len(name.strip()) <= _LONGEST_NAME and not _CONTROL.search(name.strip())):
        raise UsageError(f"`{field}` must be 1 to {_LONGEST_NAME} characters of text, in quotes", field=field)
    return name.strip()


@contextmanager
def _naming_line(path: Path, text: str, table_number: int = 0) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}, line {line_of(text, error.field, 'teams', table_number)}: {error}") from None
