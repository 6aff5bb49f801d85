"""Settings from values that are named as the flags are, which is how a fleet file and a program give them."""

import shlex
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from warmturn.common.errors import UsageError, flag_name, require
from warmturn.common.flags import field_of
from warmturn.fleet.settings import ROLES

# On a command line these are text. Elsewhere they may be what people would write there: a list, or a number.
_COMMA_SEPARATED = {"ib_device", *(f"{role}_gpu_ids" for role in ROLES)}
_SHELL_WORDS = {"engine_command", "extra_server_args", *(f"{role}_extra_server_args" for role in ROLES)}
_SIZES = {"kv_cache_bytes", "host_cache_bytes", "disk_cache_bytes"}


def settings_from(options: dict[str, Any], *groups: type) -> list[Any]:
    """One of each group."""
    typed = typed_options(options, field_types(*groups))
    return [group(**options_of(group, typed)) for group in groups]


def field_types(*groups: type) -> dict[str, Any]:
    return {name: kind for group in groups for name, kind in get_type_hints(group).items()}


def options_of(group: type, typed: dict[str, Any]) -> dict[str, Any]:
    own = field_types(group)
    return {name: value for name, value in typed.items() if name in own}


def typed_options(options: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    """By field, each as that field's type."""
    typed = {}
    for key, value in options.items():
        field = field_of(key)
        # A key may hold anything, and a message is one line.
        flag = flag_name(field[:100]).encode("unicode_escape").decode()
        require(field in types, f"{flag} is no key that belongs here; keys are named as the flags are", field=field)
        require(field not in typed, f"{flag} is given twice: give it once", field=field)
        try:
            typed[field] = msgspec.convert(_as_flag_takes_it(field, value, types[field]), types[field], strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{flag}: {error}: give a value that the flag takes", field=field) from error
        # No command line can carry one, and in a printed command it marks a variable for the shell.
        require("\0" not in str(typed[field]), f"{flag} holds a NUL character: take it out", field=field)
    return typed


def _as_flag_takes_it(field: str, value: Any, kind: Any) -> Any:
    if field == "mechanism":
        return [_in_lower_case(name) for name in _listed(value)]
    if field in _COMMA_SEPARATED:
        return ",".join(map(str, _listed(value)))
    if field in _SHELL_WORDS and isinstance(value, list):
        return shlex.join(map(str, value))
    if field in _SIZES and type(value) is int:
        return str(value)
    # A policy of the user's own is module:Class, in which case matters.
    is_bundled_policy = field == "policy" and ":" not in str(value)
    has_choices = any(get_origin(each) is Literal for each in (kind, *get_args(kind)))
    if has_choices or is_bundled_policy or field == "device":
        return _in_lower_case(value)
    return value


def _in_lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
