"""Writing a file whole or not at all."""

import os
from pathlib import Path

import msgspec

from warmturn.common.errors import require


def write_whole(path: Path, content: bytes) -> None:
    require(not path.exists() or path.is_file(), f"{path} is not a regular file: name a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(content)) + b"\n")
