"""Writing files without losing any: an earlier file stays until the new one is whole."""

import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from itertools import count
from pathlib import Path
from typing import BinaryIO

import msgspec

from warmturn.common.errors import RunError, require

_PRIVATE_MODE = 0o600
# Before the umask.
_USUAL_MODE = 0o666
_HEAD_BYTES = 4096


class Companion(Enum):
    """Files that are written beside a named output, by how each begins. Every release's must match."""

    SUMMARY = rb'\{\s*"format_version": ?\d+,\s*"label": ?"'
    PAGE = rb"<!doctype html>.*<title>warmturn \xc2\xb7 "
    CSV = rb'\xef\xbb\xbf"kind","label","model","simulated"'
    HEARTBEATS = rb'\{"elapsed_s":[^,]+,"t_unix":'
    POOL_SAMPLES = rb'\{"running_requests":[^,]+,"waiting_requests":'


@dataclass(frozen=True)
class LineDraft:
    # Where the lines are until the job succeeds, and where they stay if it does not.
    path: Path
    write: Callable[[object], None]


def require_other_files(output: Path, *inputs: Path | None) -> None:
    for path in inputs:
        require(
            path is None or not _is_same_file(output, path),
            f"writing {output} would overwrite an input: name another output",
        )


def prepare_to_write(path: Path) -> None:
    """Refuses now what would otherwise fail after a run of many minutes."""
    require(not path.exists() or path.is_file(), f"{path} is not a regular file: name a file to write")
    require(not path.exists() or os.access(path, os.W_OK), f"{path} is read-only: name another file")
    target = _real(path)
    require(not target.is_symlink(), f"{path} is a loop of links: name a file to write")
    target.parent.mkdir(parents=True, exist_ok=True)
    require(
        os.access(target.parent, os.W_OK), f"{target.parent} cannot be written to: name a folder that you may write to"
    )


def prepare_companion(path: Path, kind: Companion) -> None:
    """Like `prepare_to_write`, for a file that the user did not name: it must be absent, empty or ours."""
    prepare_to_write(path)
    if not path.exists():
        return
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    is_ours = not head or re.match(kind.value, head, re.DOTALL) is not None
    require(is_ours, f"{path} would be overwritten, and warmturn did not write it: move it, or name another output")


def fresh_path(path: Path, *companions: Callable[[Path], Path]) -> Path:
    """Returns the first of report.html, report-2.html, ... that is free, and all of whose companions are."""
    candidate = path
    for number in count(2):
        wanted = [candidate, *(companion_of(candidate) for companion_of in companions)]
        if not any(map(os.path.lexists, wanted)):
            break
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


def write_whole(path: Path, content: bytes, is_secret: bool = False) -> None:
    with replacing(path, is_secret) as file:
        file.write(content)


def write_json(path: Path, content: object) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def write_lines(path: Path, rows: Iterable[object]) -> None:
    with replacing(path) as file:
        for row in rows:
            file.write(msgspec.json.encode(row) + b"\n")


@contextmanager
def replacing(path: Path, is_secret: bool = False) -> Iterator[BinaryIO]:
    """Gives a stream whose content becomes that of `path` if the block succeeds. Mode, owner and links stay."""
    prepare_to_write(path)
    target = _real(path)
    draft = target.with_name(f".warmturn-{secrets.token_hex(8)}.draft")
    mode = _PRIVATE_MODE if is_secret or target.exists() else _USUAL_MODE
    try:
        with _create(draft, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _publish(draft, target, is_secret)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def drafted_lines(path: Path, companions: Sequence[Callable[[Path], Path]] = ()) -> Iterator[LineDraft]:
    """Gives a writer of JSON Lines, each of which is on disk as soon as it is written.

    With no earlier file they go straight to `path`. Otherwise they go to a new NAME.partial.jsonl, which replaces
    `path` if the block succeeds. So do the draft's companions, which the caller writes, replace those of `path`.
    """
    prepare_to_write(path)
    if path.exists():
        draft = fresh_path(path.with_stem(f"{path.stem}.partial"), *companions)
        file = _create(draft, stat.S_IMODE(path.stat().st_mode))
    else:
        draft = path
        file = _create(_real(path), _USUAL_MODE)

    def write(row: object) -> None:
        file.write(msgspec.json.encode(row) + b"\n")
        file.flush()

    with file:
        yield LineDraft(draft, write)
    if draft == path:
        return
    moves = {draft: path} | {companion_of(draft): companion_of(path) for companion_of in companions}
    written = list(filter(Path.exists, moves))
    for source in written:
        with source.open("rb") as content, replacing(moves[source]) as output:
            shutil.copyfileobj(content, output)
    for source in written:
        source.unlink()


@contextmanager
def line_writer(path: Path) -> Iterator[Callable[[object], None]]:
    """`drafted_lines`, for a file without companions."""
    with drafted_lines(path) as draft:
        yield draft.write


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_same_file(one: Path, other: Path) -> bool:
    if one.exists() and other.exists():
        return one.samefile(other)
    return _real(one) == _real(other)


def _create(path: Path, mode: int) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def _publish(draft: Path, target: Path, is_secret: bool) -> None:
    if not target.exists():
        draft.replace(target)
        return
    earlier = target.stat()
    # A rename would part the file from its other names, or from an owner to whom we cannot give the draft.
    if earlier.st_nlink > 1 or not _give_to(draft, earlier.st_uid, earlier.st_gid):
        if is_secret:
            target.chmod(_PRIVATE_MODE)
        _copy_in_place(draft, target)
        return
    if not is_secret:
        # Access control lists come with the mode. So does the old time, which the touch puts right.
        shutil.copystat(target, draft)
        draft.touch()
    draft.replace(target)


def _give_to(path: Path, user: int, group: int) -> bool:
    try:
        os.chown(path, user, group)
    except OSError:
        return False
    return True


def _copy_in_place(draft: Path, target: Path) -> None:
    earlier_bytes = target.stat().st_size
    # The tail goes first, so that a full disk is met while the earlier content is still whole.
    try:
        with draft.open("rb") as content, target.open("ab") as file:
            content.seek(earlier_bytes)
            shutil.copyfileobj(content, file)
    except BaseException:
        os.truncate(target, earlier_bytes)
        raise
    try:
        with draft.open("rb") as content, target.open("r+b") as file:
            shutil.copyfileobj(content, file)
            file.truncate()
    except BaseException as error:
        kept = draft.replace(fresh_path(target.with_stem(f"{target.stem}.new")))
        raise RunError(f"{target} was only partly rewritten: its new content is in {kept}") from error
