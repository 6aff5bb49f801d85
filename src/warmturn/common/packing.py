"""Compressed files and archives, known by their first bytes."""

import bz2
import gzip
import io
import lzma
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from warmturn.common.errors import UsageError, require

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# What the unpackers raise for a damaged file.
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)
MAX_ARCHIVE_MEMBERS = 500_000

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MAGICS = (b"ustar\x00", b"ustar  \x00")
_TAR_MAGIC_OFFSET = 257
# Long names come as members of their own, which are read whole.
_MOST_TAR_NAME_BYTES = 2**20
_TAR_NAME_TYPES = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)

# A name, a size, and the content unless it is no regular file.
_Member = tuple[str, int, IO[bytes] | None]


def unpacked(file: io.BufferedReader) -> io.BufferedReader:
    """Returns a stream of the file's content, whether it is compressed or not."""
    head = file.peek(max(map(len, _UNPACKERS)))
    for magic, unpack in _UNPACKERS.items():
        if head.startswith(magic):
            return cast(io.BufferedReader, unpack(file))
    return file


def is_archive(path: Path) -> bool:
    """A pipe is none, since it cannot be looked at twice."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        try:
            head = unpacked(file).read(tarfile.BLOCKSIZE)
        except DAMAGE:
            return False
    return head.startswith(_ZIP_MAGIC) or head.startswith(_TAR_MAGICS, _TAR_MAGIC_OFFSET)


def extract(archive: Path, folder: Path, is_wanted: Callable[[PurePosixPath], bool], most_bytes: int) -> None:
    """Only regular files are written, and only inside `folder`."""
    try:
        size_bytes = 0
        for number, (name, member_bytes, content) in enumerate(_members(archive), 1):
            size_bytes += member_bytes
            require(
                size_bytes <= most_bytes and number <= MAX_ARCHIVE_MEMBERS,
                f"{archive} is over the limit of {most_bytes >> 30} GiB or {MAX_ARCHIVE_MEMBERS} files: unpack it",
            )
            inner = PurePosixPath(name.replace("\\", "/").lstrip("/"))
            if content and ".." not in inner.parts and is_wanted(inner):
                (folder / inner).parent.mkdir(parents=True, exist_ok=True)
                with (folder / inner).open("wb") as copy:
                    shutil.copyfileobj(content, copy)
    except (*DAMAGE, ValueError, RuntimeError) as error:
        # A zip file with a password, or of an unknown method, raises the last.
        raise UsageError(f"{archive} cannot be unpacked into {folder.parent}: {str(error)[:200]}") from error


def _members(archive: Path) -> Iterator[_Member]:
    with archive.open("rb") as file:
        if file.peek(len(_ZIP_MAGIC)).startswith(_ZIP_MAGIC):
            yield from _zip_members(file)
        else:
            yield from _tar_members(unpacked(file))


def _zip_members(file: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            with archive.open(member) as content:
                yield member.filename, member.file_size, None if member.is_dir() else content


class _BoundedHeader(tarfile.TarInfo):
    """tarfile has no public way to refuse a huge name before it has read it."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in _TAR_NAME_TYPES and self.size > _MOST_TAR_NAME_BYTES:
            raise ValueError(f"a name is over the limit of {_MOST_TAR_NAME_BYTES >> 20} MiB")
        return cast(tarfile.TarInfo, super()._proc_member(archive))  # type: ignore[misc]


def _tar_members(file: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r|", tarinfo=_BoundedHeader) as archive:
        for member in archive:
            yield member.name, member.size, archive.extractfile(member) if member.isfile() else None
