"""One process of a fleet, and the words that its command line is made of."""

import dataclasses
import logging
import shlex
import sys
from dataclasses import dataclass
from typing import Any

from warmturn.common.errors import flag_name

Environment = dict[str, str | None]

# -P keeps the current folder off the import path, where a stray file could shadow a library.
OWN_PROGRAM = (sys.executable, "-P", "-m", "warmturn")


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    # Answers at /health once it is ready.
    url: str
    # Changes to our own. None takes a variable away.
    environment: Environment = dataclasses.field(default_factory=dict)

    def for_shell(self) -> str:
        removed = [word for name, value in self.environment.items() if value is None for word in ("-u", name)]
        assigned = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items() if value is not None]
        return " ".join([*(["env", *removed] if removed else []), *assigned, shlex.join(self.arguments)])


def options(**values: object) -> list[str]:
    """As flags. True is a bare flag, and None and False are left out."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(flag_name(name))
        elif value is not None and value is not False:
            # Apart, a value that starts with a dash would be read as a flag.
            words += [f"{flag_name(name)}={value}"] if str(value).startswith("-") else [flag_name(name), str(value)]
    return words


def flags_of(*groups: Any) -> list[str]:
    """What gives a process of ours these settings, and our own verbosity."""
    words = options(verbose=logging.getLogger("warmturn").isEnabledFor(logging.DEBUG))
    for settings in groups:
        for field in dataclasses.fields(settings):
            if (value := getattr(settings, field.name)) != field.default:
                for each in value if isinstance(value, tuple) else [value]:
                    words += options(**{field.name: each})
    return words
