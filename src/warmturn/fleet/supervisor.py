"""Child processes that live exactly as long as we do.

Each child leads a process group. Beside it waits a small shell that reads from a pipe of ours, and kills that
group when the pipe closes. So even a SIGKILL of this process leaves nothing behind, whatever the child is.

An init system may send SIGTERM to all these processes at once. Our own workers run with it blocked, so that they
still outlive the router's last answer.
"""

import asyncio
import math
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import cycle
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

import aiohttp

from warmturn.common.errors import EXIT_BAD_USAGE, RunError, UsageError
from warmturn.common.masking import holds_secret, masked
from warmturn.fleet.keys import UNINHERITED
from warmturn.fleet.launchers.command import PRIVATE_FOLDER, Command
from warmturn.fleet.start_failures import first_errors_in, refusal_in

Result = TypeVar("Result")

# $0 is the child's group, and $1 its private folder. `read` fails only if the pipe closes with no line.
_WATCHDOG = 'trap "" TERM; read -r _ || { kill -s KILL -- "-$0"; [ -z "$1" ] || rm -rf -- "$1"; }'
_POLL_S = 0.1
# SGLang answers a health check by generating a token.
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=2)
_STOP_GRACE_S = 5.0
_LASTING_S = 600.0
_SHORTEST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 60.0
_TAIL_LINES = 20
_TAIL_BYTES = 16_384
# After the cause, each of an engine's processes adds tracebacks of its own.
_SEARCHED_BYTES = 2**22


@contextmanager
def _blocking_sigterm() -> Iterator[None]:
    """A process that is started meanwhile inherits that."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class _Child:
    def __init__(self, command: Command, log_path: Path) -> None:
        self.command = command
        self.log_path = log_path
        self.started_s = time.monotonic()
        self._has_answered = False
        log_path.parent.mkdir(parents=True, exist_ok=True)
        # An engine may log its own arguments.
        self._may_log_secret = holds_secret(shlex.join(command.arguments)) or bool(command.private_files)
        self._private_folder = tempfile.mkdtemp(prefix="warmturn-") if command.needs_private_folder else ""
        try:
            with _blocking_sigterm() if command.blocks_sigterm else nullcontext():
                self.process = self._start()
        except OSError:
            self._remove_private_folder()
            raise
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(self.process.pid), self._private_folder],
            env={},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _start(self) -> subprocess.Popen[bytes]:
        command = self.command
        folder = self._private_folder
        for name, content in command.private_files.items():
            Path(folder, name).touch(0o600)
            Path(folder, name).write_text(content)
        changes = {name: value and value.replace(PRIVATE_FOLDER, folder) for name, value in command.environment.items()}
        environment = os.environ | dict.fromkeys(UNINHERITED) | changes
        self.log_path.touch(0o600 if self._may_log_secret else 0o666)
        with self.log_path.open("ab") as log_file:
            self._log_start = log_file.tell()
            return subprocess.Popen(
                [word.replace(PRIVATE_FOLDER, folder) for word in command.arguments],
                env={name: value for name, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _remove_private_folder(self) -> None:
        if self._private_folder:
            shutil.rmtree(self._private_folder, ignore_errors=True)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def ask_to_end(self) -> None:
        self.signal(signal.SIGINT if self.command.blocks_sigterm else signal.SIGTERM)

    async def until_answering(self, deadline_s: float = math.inf) -> bool:
        self._has_answered = self._has_answered or await any_is_healthy([self.command.url], deadline_s)
        return self._has_answered

    async def until_ended(self) -> None:
        while self.process.poll() is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    def cause_of_end(self) -> str:
        status = self.process.returncode
        return f"signal {-status}" if status < 0 else f"exit status {status}"

    def reap(self, deadline_s: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0, deadline_s - time.monotonic()))
        self.signal(signal.SIGKILL)
        self.process.wait()
        self._remove_private_folder()
        # A line, as opposed to the end of the pipe, dismisses the watchdog.
        self._watchdog.communicate(b"\n")

    def _log_end(self, most_bytes: int) -> str:
        """Of what it has written itself, after any earlier process of its name."""
        with suppress(OSError), self.log_path.open("rb") as log_file:
            size = self.log_path.stat().st_size
            # A log that has been rotated starts again.
            start = self._log_start if self._log_start <= size else 0
            log_file.seek(max(start, size - most_bytes))
            return log_file.read().decode(errors="replace")
        return ""

    def _printable(self, line: str) -> str:
        return masked(line) if self._may_log_secret else line

    def refusal(self) -> UsageError | None:
        """Of an engine that cannot start as it is installed or set."""
        cause = None if self._has_answered else refusal_in(self._log_end(_SEARCHED_BYTES))
        if cause is None:
            return None
        return UsageError(f"{self.command.name} failed to start: {self._printable(cause)} (log: {self.log_path})")

    def failure(self, what: str) -> Exception:
        if refusal := self.refusal():
            return refusal
        name = self.command.name
        tail = list(map(self._printable, self._log_end(_TAIL_BYTES).strip().splitlines()[-_TAIL_LINES:]))
        if self.process.poll() == EXIT_BAD_USAGE and tail:
            return UsageError(f"{name} {what}: {tail[-1].removeprefix('warmturn: ')} (log: {self.log_path})")
        lines = [f"{name} {what}. The end of {self.log_path}:", *(f"  {line}" for line in tail)]
        start_up = "" if self._has_answered else self._log_end(_SEARCHED_BYTES)
        errors = list(map(self._printable, first_errors_in(start_up)))
        if errors and not any(errors[0] in line for line in tail):
            lines += ["Its first errors, further up:", *(f"  {error}" for error in errors)]
        return RunError("\n".join(lines))


class Supervisor:
    def __init__(self, log_folder: Path) -> None:
        self._log_folder = log_folder
        self._children: list[_Child] = []

    def __enter__(self) -> Self:
        # It does nothing, so a SIGTERM that ends it was sent to all our processes.
        self._bystander = subprocess.Popen(
            ["/bin/sh", "-c", "read -r _"], env={}, stdin=subprocess.PIPE, start_new_session=True
        )
        return self

    def __exit__(self, *exception: object) -> None:
        deadline_s = time.monotonic() + _STOP_GRACE_S
        for child in self._children:
            child.ask_to_end()
        for child in self._children:
            child.reap(deadline_s)
        self._bystander.communicate(b"\n")

    async def start(self, commands: Sequence[Command], timeout_s: float) -> None:
        """Start processes side by side, and return when all of them answer."""
        first = len(self._children)
        for command in commands:
            log_path = self._log_folder / f"{command.name}.log"
            log_path.unlink(missing_ok=True)
            self._children.append(_Child(command, log_path))
        deadline_s = time.monotonic() + timeout_s
        for child in self._children[first:]:
            if not await self._while_all_live(child.until_answering(deadline_s), "failed to start"):
                raise child.failure(f"was not ready after {timeout_s:g} s")

    async def watching(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Do the work, unless a child dies first."""
        return await self._while_all_live(work, "stopped")

    async def keep_up(self, tell: Callable[[str], None]) -> NoReturn:
        """Start again each child that dies, waiting longer each time that it does not last. A refusal is final."""
        async with asyncio.TaskGroup() as tasks:
            for index in range(len(self._children)):
                tasks.create_task(self._keep_one_up(index, tell))
        raise RunError("no process is left that can be started")

    async def _keep_one_up(self, index: int, tell: Callable[[str], None]) -> None:
        pause_s = 0.0
        while True:
            child = self._children[index]
            # Whether it ever answered tells a crash from a start that failed.
            answering = asyncio.create_task(child.until_answering())
            try:
                await child.until_ended()
            finally:
                answering.cancel()
                await asyncio.wait([answering])
            # What is left of its group may hold its ports and its GPU.
            child.signal(signal.SIGKILL)
            if refusal := child.refusal():
                tell(f"{refusal}. It is not started again.")
                return
            has_lasted = time.monotonic() - child.started_s > _LASTING_S
            pause_s = _SHORTEST_PAUSE_S if has_lasted else _longer(pause_s)
            failure = child.failure(f"stopped ({child.cause_of_end()})")
            tell(f"{failure}\nIt starts again in {pause_s:g} s.")
            while self._children[index] is child:
                await asyncio.sleep(pause_s)
                try:
                    self._children[index] = _Child(child.command, child.log_path)
                except OSError as error:
                    pause_s = _longer(pause_s)
                    tell(f"{child.command.name} cannot be started: {error}. The next try is in {pause_s:g} s.")
            child.reap(0)

    async def stop(self, name: str) -> None:
        """Ask one child to end, and wait for as long as it takes. The others are to outlive it."""
        for child in self._children:
            if child.command.name == name:
                child.ask_to_end()
                await child.until_ended()
        others = [child.command for child in self._children if child.command.name != name]
        was_sent_to_all = self._bystander.poll() == -signal.SIGTERM
        if was_sent_to_all and not all(command.blocks_sigterm for command in others):
            raise RunError(
                "SIGTERM reached the engines too, which ends their running answers: "
                "send it to this process alone, as systemd does with KillMode=mixed"
            )

    async def _while_all_live(self, work: Coroutine[Any, Any, Result], what: str) -> Result:
        return await first_of(work, self._until_one_dies(what))

    async def _until_one_dies(self, what: str) -> NoReturn:
        while True:
            for child in self._children:
                if (status := child.process.poll()) is not None:
                    raise child.failure(what if status == EXIT_BAD_USAGE else f"{what} ({child.cause_of_end()})")
            await asyncio.sleep(_POLL_S)


def _longer(pause_s: float) -> float:
    return min(max(_SHORTEST_PAUSE_S, 2 * pause_s), _LONGEST_PAUSE_S)


async def first_of(*works: Coroutine[Any, Any, Result]) -> Result:
    """The result of the one that ends first, or of the earlier in a tie. The others are cancelled and waited for."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def any_is_healthy(urls: Sequence[str], deadline_s: float) -> bool:
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(deadline_s - time.monotonic()),
            aiohttp.ClientSession(timeout=_HEALTH_TIMEOUT) as http,
        ):
            for url in cycle(urls):
                # A router's certificate names its public host. Nothing secret is sent here.
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with http.get(f"{url}/health", raise_for_status=True, ssl=False):
                        return True
                await asyncio.sleep(_POLL_S)
    return False
