"""Failures that a user can act on. The command line prints them without a traceback."""

from typing import TypeVar

Value = TypeVar("Value")

EXIT_FAILED = 1
EXIT_BAD_USAGE = 2
EXIT_INTERRUPTED = 130


class UsageError(Exception):
    """Bad usage or input. The message is one line that names the cause."""

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        # The setting at fault, so that the reader of a file can point to its line.
        self.field = field


class RunError(Exception):
    """A job that was asked for properly could not be carried through."""


def require(condition: bool, message: str, *, field: str | None = None) -> None:
    if not condition:
        raise UsageError(message, field=field)


def require_positive(settings: object, *fields: str) -> None:
    """Check fields of a settings group, naming each as its flag. An unset field passes."""
    _require_each(settings, fields, zero_allowed=False)


def require_not_negative(settings: object, *fields: str) -> None:
    _require_each(settings, fields, zero_allowed=True)


def require_ports(settings: object, *fields: str) -> None:
    for field in fields:
        port = getattr(settings, field)
        require(
            port is None or 0 <= port < 65536, f"{flag_name(field)} must be from 0 to 65535, not {port}", field=field
        )


def given_or(given: Value | None, usual: Value) -> Value:
    return usual if given is None else given


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def _require_each(settings: object, fields: tuple[str, ...], zero_allowed: bool) -> None:
    for field in fields:
        value = getattr(settings, field)
        fits = value is None or 0 < value < float("inf") or (zero_allowed and value == 0)
        bound = "0 or more" if zero_allowed else "above 0"
        require(fits, f"{flag_name(field)} must be a number {bound}, not {value}", field=field)
