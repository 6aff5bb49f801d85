"""What the parser refuses, in one line that names the flag and what to type instead."""

from collections.abc import Iterable
from difflib import get_close_matches

from cyclopts import CycloptsError
from cyclopts.exceptions import (
    CoercionError,
    MissingArgumentError,
    RepeatArgumentError,
    UnknownCommandError,
    UnknownOptionError,
    UnusedCliTokensError,
)

from warmturn.cli.commands import COMMANDS
from warmturn.cli.flags import flags_of_command, value_type
from warmturn.cli.help import example_lines

# What someone who runs vLLM or SGLang will try, and ours for it. Their spelling alone would suggest another.
_OURS_FOR = {
    "--model": "--model-path",
    "--port": "--router-port",
    "--tensor-parallel-size": "--direct-tp-size",
    "--tp-size": "--direct-tp-size",
    "--worker-urls": "--direct-url",
}
_KINDS_OF_VALUE = {int: "a whole number", float: "a number", bool: "no value"}
_MOST_QUOTED_CHARACTERS = 100


def explain(error: CycloptsError) -> str:
    command = " ".join(error.command_chain or ())
    match error:
        case UnknownCommandError(unused_tokens=[word, *_]) if word.startswith("-"):
            return _unknown_flag(command, word)
        case UnknownCommandError(unused_tokens=[word, *_]):
            return _unknown_command(f"{command} {word}".strip())
        case UnknownOptionError():
            return _unknown_flag(command, error.token.keyword or error.token.value)
        case UnusedCliTokensError(unused_tokens=[word, *_]):
            return _stray_word(command, word)
        case MissingArgumentError(argument=argument) if argument:
            advice = f"`warmturn {command} --help={argument.name.lstrip('-')}` says which"
            return f"{argument.name} needs a value: {advice}"
        case RepeatArgumentError():
            return f"{error.token.keyword} is given twice: give it once"
        case CoercionError(argument=argument, token=token) if argument and token:
            choices = argument.get_choices()
            kind = f"one of {', '.join(choices)}" if choices else _KINDS_OF_VALUE.get(value_type(argument), "text")
            return f"{argument.name} takes {kind}, not {_quoted(token.value)}"
    return str(error)


def _unknown_command(name: str) -> str:
    if closest := _closest(name, COMMANDS):
        return f"there is no command {_quoted(name)}: did you mean `{closest}`?"
    return f"there is no command {_quoted(name)}: `warmturn --help` lists them"


def _unknown_flag(command: str, word: str) -> str:
    # What follows may be a key.
    flag = word.partition("=")[0][:_MOST_QUOTED_CHARACTERS]
    if command not in COMMANDS:
        return f"{flag} comes before any command: give the command first. `warmturn --help` lists them"
    if not flag.startswith("-"):
        return _stray_word(command, word)
    names = [each.name for each in flags_of_command(COMMANDS[command])]
    meant = _OURS_FOR[flag] if _OURS_FOR.get(flag) in names else _closest(flag, names)
    if meant:
        return f"{command} has no {flag}: did you mean {meant}?"
    advice = f"`warmturn {command} --help` lists its flags"
    if "--extra-server-args" in names:
        advice = f'give an engine\'s own flags as --extra-server-args "{flag} ...", and {advice}'
    return f"{command} has no {flag}: {advice}"


def _stray_word(command: str, word: str) -> str:
    example = example_lines(COMMANDS[command])[-1]
    return f"{_quoted(word)} follows no flag: give each value after its flag, as in `{example}`"


def _closest(word: str, known: Iterable[str]) -> str | None:
    matches = get_close_matches(word[:_MOST_QUOTED_CHARACTERS], known, n=1, cutoff=0.8)
    return matches[0] if matches else None


def _quoted(word: str) -> str:
    return repr(word[:_MOST_QUOTED_CHARACTERS])
