"""Flags as fields of settings: which were given, and refusing those that do not apply."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from warmturn.common.errors import UsageError, flag_name


def field_of(key: str) -> str:
    """The field that a key names, however it is typed: Decode_TP_Size, "decode-tp-size" or --decode-tp-size."""
    return key.strip(" \t\r\"'[]-").lower().replace("-", "_")


def given_fields(settings: Any) -> list[str]:
    """Those that are not at their defaults."""
    return [field.name for field in fields(settings) if getattr(settings, field.name) != field.default]


def refuse_given(settings: Any, names: Iterable[str], reason: str) -> None:
    """Refuses the first of these fields that was given. `reason` follows its flag, and says what to type instead."""
    defaults = {field.name: field.default for field in fields(settings)}
    for name in names:
        value = getattr(settings, name)
        if value != defaults[name]:
            flag = flag_name(f"no_{name}" if value is False else name)
            raise UsageError(f"{flag} {reason}", field=name)


def refuse_all_but(settings: Any, allowed: Collection[str], reason: str) -> None:
    refuse_given(settings, (name for name in given_fields(settings) if name not in allowed), reason)


@contextmanager
def naming_flag(field: str) -> Iterator[None]:
    """For a check that sees only the value."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{flag_name(field)}: {error}", field=field) from error
