"""`--help`: an example and the flags that most people need, and then the rest by group."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence

from warmturn.cli.commands import COMMANDS, SECTIONS, Subcommand
from warmturn.cli.flags import GROUPS, Flag, flags_of_command
from warmturn.common.errors import UsageError

_NAME_COLUMNS = 30
_MOST_COLUMNS = 120
# With more flags than this below the common ones, only their names are listed, or the example would scroll away.
_MOST_DESCRIBED_FLAGS = 12
_OWN_GROUP = "More"


def asked_topic(words: Sequence[str]) -> str | None:
    """What follows `--help=`, as in vLLM. It is empty for a plain `--help`, and None if no help is asked for."""
    for word in words:
        flag, _, topic = word.partition("=")
        if flag in ("--help", "-h"):
            return topic
    return None


def overview(prefix: str = "") -> str:
    """Of the commands whose names start so."""
    blocks = ["warmturn: KV-cache-centric serving for agent workloads.", "Usage: warmturn COMMAND [FLAGS]"]
    for title, commands in SECTIONS.items():
        rows = [_row(command.name, command.summary) for command in commands if command.name.startswith(prefix)]
        if rows:
            blocks.append(_block(title, rows))
    blocks.append("`warmturn COMMAND --help` gives an example and its flags. `warmturn --version` gives the version.")
    return "\n\n".join(blocks)


def command_help(name: str, topic: str = "") -> str:
    command = COMMANDS[name]
    flags = {flag.name: flag for flag in flags_of_command(command)}
    if topic not in ("", "all"):
        return _topic_help(command, list(flags.values()), topic)
    common = [flags.pop(flag_name) for flag_name in command.common_flags.split()]
    is_described = topic == "all" or len(flags) <= _MOST_DESCRIBED_FLAGS
    blocks = [
        _wrapped(command.summary),
        _block("Examples", (f"  {line}" for line in example_lines(command))),
        _block("Common flags", map(_described, common)),
    ]
    for group, members in _by_group(flags.values()).items():
        rows = map(_described, members) if is_described else [_wrapped(" ".join(flag.name for flag in members), "  ")]
        blocks.append(_block(f"{group} flags", rows))
    if not is_described:
        blocks.append(_wrapped("--help=all describes every flag, --help=GROUP one group, and --help=FLAG one flag."))
    return "\n\n".join(blocks)


def example_lines(command: Subcommand) -> list[str]:
    return [f"warmturn {command.name} {example}".rstrip() for example in command.examples]


def _topic_help(command: Subcommand, flags: list[Flag], topic: str) -> str:
    """A group, or else the flags that have this in their names."""
    wanted = topic.lower().replace("_", "-")
    groups = _by_group(flags)
    found = groups.get(wanted.capitalize()) or [flag for flag in flags if wanted in flag.name]
    if not found:
        topics = ", ".join(group.lower() for group in groups)
        raise UsageError(f"--help={topic[:100]} names no flag of {command.name}: give all, {topics} or part of a flag")
    return "\n".join(map(_described, found))


def _by_group(flags: Iterable[Flag]) -> dict[str, list[Flag]]:
    groups: dict[str, list[Flag]] = {group: [] for group in (_OWN_GROUP, *GROUPS)}
    for flag in flags:
        groups[flag.group or _OWN_GROUP].append(flag)
    return {group: members for group, members in groups.items() if members}


def _described(flag: Flag) -> str:
    sentences = [flag.meaning]
    if flag.choices:
        sentences.append(f"One of {', '.join(flag.choices)}.")
    if flag.may_repeat:
        sentences.append("May repeat.")
    if flag.is_required:
        sentences.append("Required.")
    if flag.default:
        sentences.append(f"[default: {flag.default}]")
    return _row(f"{flag.name} {flag.placeholder}".strip(), " ".join(sentences))


def _block(title: str, rows: Iterable[str]) -> str:
    return "\n".join([f"{title}:", *rows])


def _row(name: str, text: str) -> str:
    """Two columns. A name that is too long for the first gets a line of its own."""
    label = f"  {name}  ".ljust(_NAME_COLUMNS)
    lines = _wrapped(text, " " * _NAME_COLUMNS)
    if len(label) > _NAME_COLUMNS:
        return f"{label.rstrip()}\n{lines}"
    return label + lines.lstrip()


def _wrapped(text: str, indent: str = "") -> str:
    width = min(shutil.get_terminal_size().columns, _MOST_COLUMNS)
    # A flag that is broken over two lines could not be searched for or copied.
    return textwrap.fill(
        text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )
