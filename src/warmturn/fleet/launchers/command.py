"""One process of a fleet, and the words that its command line is made of."""

import dataclasses
import logging
import re
import shlex
import sys
from dataclasses import dataclass
from typing import Any

from warmturn.common.errors import flag_name
from warmturn.common.flags import given_fields

Environment = dict[str, str | None]

# -P keeps the current folder off the import path, where a stray file could shadow a library.
OWN_PROGRAM = (sys.executable, "-P", "-m", "warmturn")

# Stands for a new folder at each start, which only its user can read. No argument can hold a NUL of its own.
PRIVATE_FOLDER = "\0private\0"
_IN_SHELL = re.compile("\0(.*?)\0")


def from_shell(variable: str) -> str:
    """Stands in a printed command for a secret, which the shell fills in. It stops there if that is not set."""
    return f"\0{variable}:?\0"


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    # Answers at /health once it is ready.
    url: str
    # Changes to our own. None takes a variable away.
    environment: Environment = dataclasses.field(default_factory=dict, repr=False)
    # The contents of files in the private folder, by name.
    private_files: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    # It can run with SIGTERM blocked, and stops on SIGINT. An engine cannot, since it ends its own processes that way.
    blocks_sigterm: bool = False

    @property
    def needs_private_folder(self) -> bool:
        return any(PRIVATE_FOLDER in word for word in [*self.arguments, *filter(None, self.environment.values())])

    def for_shell(self) -> str:
        steps = ['private="$(mktemp -d)"'] if self.needs_private_folder else []
        for name, content in self.private_files.items():
            lines = " ".join(map(_quoted, content.splitlines()))
            path = _quoted(f"{PRIVATE_FOLDER}/{name}")
            steps.append(f"(umask 077; printf '%s\\n' {lines} > {path})")
        removed: list[str] = []
        assigned: list[str] = []
        # These go before `env`, where the shell assigns them. After it they would be on a command line.
        from_the_shell: list[str] = []
        for name, value in self.environment.items():
            if value is None:
                removed += ["-u", name]
            elif _IN_SHELL.search(value):
                from_the_shell.append(f"{name}={_quoted(value)}")
            else:
                assigned.append(f"{name}={_quoted(value)}")
        env = ["env", *removed] if removed else []
        steps.append(" ".join([*from_the_shell, *env, *assigned, *map(_quoted, self.arguments)]))
        return " && ".join(steps)


def _quoted(word: str) -> str:
    pieces = _IN_SHELL.split(word)
    if len(pieces) == 1:
        return shlex.quote(word)
    # Text and variables alternate.
    quoted = []
    for index, piece in enumerate(pieces):
        if index % 2:
            quoted.append(f'"${{{piece}}}"')
        elif piece:
            quoted.append(shlex.quote(piece))
    return "".join(quoted)


def options(**values: object) -> list[str]:
    """As flags. True is a bare flag, and None and False are left out."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(flag_name(name))
        elif value is not None and value is not False:
            # Apart, a value that starts with a dash would be read as a flag.
            if str(value).startswith("-"):
                words.append(f"{flag_name(name)}={value}")
            else:
                words += [flag_name(name), str(value)]
    return words


def flags_of(*groups: Any) -> list[str]:
    """What gives a process of ours these settings, and our own verbosity."""
    words = options(verbose=logging.getLogger("warmturn").isEnabledFor(logging.DEBUG))
    for settings in groups:
        for name in given_fields(settings):
            value = getattr(settings, name)
            if value is False:
                words.append(flag_name(f"no_{name}"))
            elif isinstance(value, tuple):
                words += [word for each in value for word in options(**{name: each})]
            else:
                words += options(**{name: value})
    return words
