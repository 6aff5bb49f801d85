"""A command's flags as its help and docs/commands.md show them, read from the settings that it takes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args, get_origin

from cyclopts import Argument, Group

from warmturn.cli.commands import Subcommand, app

GROUPS = ("Model", "Engine", "Fleet", "Routing", "Serving", "Sampling", "Load", "Client", "Targets")

# A setting whose default depends on others is None, and its text gives the rule in such a sentence.
_DEFAULT_SENTENCE = re.compile(r" ?Defaults to (.*?)\.(?= |$)")
_PLACEHOLDERS = {int: "N", float: "X", Path: "PATH"}


@dataclass(frozen=True, kw_only=True)
class Flag:
    name: str
    # What stands for its value in the help. Empty for a switch.
    placeholder: str
    meaning: str
    # Empty where leaving the flag out does nothing.
    default: str
    choices: tuple[str, ...]
    is_required: bool
    may_repeat: bool
    # Of the flags that several commands share, such as Model. None for the command's own.
    group: str | None


def flags_of_command(command: Subcommand) -> list[Flag]:
    parser = app
    for word in command.name.split():
        parser = parser[word]
    arguments = parser.assemble_argument_collection(parse_docstring=True)
    return [_flag(argument) for argument in arguments if not argument.children]


def _flag(argument: Argument) -> Flag:
    text = " ".join((argument.parameter.help or "").split())
    stated_default = _DEFAULT_SENTENCE.search(text)
    is_on = argument.field_info.default is True or (stated_default is not None and stated_default[1] == "on")
    default = _default_of(argument)
    if stated_default:
        # The sentence reads "to 1, or to 0 when".
        default = re.sub(r"\b(or|and) to\b", r"\1", stated_default[1])
    groups = [group.name for group in cast("tuple[Group, ...]", argument.parameter.group)]
    return Flag(
        # A switch that is on is only ever typed to turn it off.
        name=argument.negatives[0] if is_on else argument.name,
        placeholder=_placeholder(argument),
        meaning=_DEFAULT_SENTENCE.sub("", text).strip(),
        default="" if is_on else default,
        choices=tuple(argument.get_choices() or ()),
        is_required=argument.required,
        may_repeat=get_origin(argument.hint) is tuple and not argument.is_var_positional(),
        group=next((group for group in groups if group in GROUPS), None),
    )


def _default_of(argument: Argument) -> str:
    if variables := argument.parameter.env_var:
        return ", or else ".join(f"${variable}" for variable in variables)
    default = argument.field_info.default
    if isinstance(default, bool) or not isinstance(default, int | float | str | Path):
        return ""
    return f"{default:g}" if isinstance(default, float) else str(default)


def _placeholder(argument: Argument) -> str:
    if value_type(argument) is bool or argument.is_var_positional():
        return ""
    if placeholder := _PLACEHOLDERS.get(value_type(argument)):
        return placeholder
    # Text is named after the flag's last word, as in --direct-url URL.
    return argument.name.rpartition("-")[2].upper()


def value_type(argument: Argument) -> Any:
    """Of one value, where the flag may be left out or repeat."""
    return (get_args(argument.hint) or (argument.hint,))[0]
