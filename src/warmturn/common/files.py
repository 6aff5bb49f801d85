"""Writing a file whole or not at all, or a whole line at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from warmturn.common.errors import require


def require_other_files(output: Path, *inputs: Path | None) -> None:
    for path in inputs:
        require(path is None or output.resolve() != path.resolve(), f"writing {output} would overwrite an input")


def prepare_to_write(path: Path) -> None:
    require(not path.exists() or path.is_file(), f"{path} is not a regular file: name a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Now, and not after a run of many minutes.
    require(os.access(path.parent, os.W_OK), f"{path.parent} cannot be written to: name a folder that you may write to")


def write_whole(path: Path, content: bytes) -> None:
    prepare_to_write(path)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def write_lines(path: Path, rows: Iterable[object]) -> None:
    write_whole(path, msgspec.json.Encoder().encode_lines(rows))


@contextmanager
def line_writer(path: Path) -> Iterator[Callable[[object], None]]:
    """JSON Lines, each of which is in the file as soon as it is written."""
    prepare_to_write(path)
    with path.open("wb") as file:

        def write_line(content: object) -> None:
            file.write(msgspec.json.encode(content) + b"\n")
            file.flush()

        yield write_line
