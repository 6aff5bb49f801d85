"""The entry point: help, logging, and failures as one line and an exit status."""

import errno
import io
import logging
import sys
import traceback
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any, NoReturn

from cyclopts import CycloptsError

from warmturn.cli.commands import COMMANDS, app
from warmturn.cli.help import asked_topic, command_help, overview
from warmturn.cli.parse_errors import explain
from warmturn.common.errors import EXIT_BAD_USAGE, EXIT_FAILED, EXIT_INTERRUPTED, RunError, UsageError
from warmturn.common.masking import with_keys_masked
from warmturn.common.network import allow_many_connections

log = logging.getLogger("warmturn")

_ADVICE = {
    errno.ENOENT: ": check the path",
    errno.ENOTDIR: ": check the path",
    errno.ENOSPC: ": free some space, or write to another disk",
    errno.EDQUOT: ": free some space, or write to another disk",
    errno.EROFS: ": name a folder that you may write to",
    errno.EACCES: ": change its permissions, or name another",
}


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    try:
        return _help_or_command(arguments)
    except CycloptsError as error:
        return _fail(_one_line(explain(error)), EXIT_BAD_USAGE)
    except UsageError as error:
        return _fail(_one_line(str(error)), EXIT_BAD_USAGE)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        return _fail(cause + _ADVICE.get(error.errno or 0, ""), EXIT_BAD_USAGE)
    except RunError as error:
        return _fail(str(error), EXIT_FAILED)
    except MemoryError as error:
        # What was built goes first, or there is no room to say so.
        traceback.clear_frames(error.__traceback__)
        return _fail("out of memory: give it more, or a smaller trace or load", EXIT_FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted", EXIT_INTERRUPTED)


def _help_or_command(arguments: Sequence[str]) -> int:
    names, _, flags = app.parse_commands(arguments)
    name = " ".join(names)
    topic = asked_topic(arguments)
    if name in COMMANDS and topic is not None:
        print(command_help(name, topic))
        return 0
    if name in ("", "probe") and (topic is not None or not flags):
        print(overview(name))
        return 0
    command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log.setLevel(logging.DEBUG if bound.kwargs.get("verbose") else logging.INFO)
    bound.apply_defaults()
    log.debug("settings: %s", _shown(bound.kwargs))
    allow_many_connections()
    return command(*bound.args, **bound.kwargs) or 0


def _one_line(message: str) -> str:
    return " ".join(line.strip() for line in message.splitlines())


def _shown(options: dict[str, Any]) -> dict[str, Any]:
    return with_keys_masked(
        (name, with_keys_masked(vars(value).items()) if is_dataclass(value) else value)
        for name, value in options.items()
    )


def _fail(message: str, status: int) -> int:
    print(f"warmturn: {message}", file=sys.stderr)
    return status
