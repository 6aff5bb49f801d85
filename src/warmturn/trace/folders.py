"""Which files under a folder may be parts of a trace."""

import os
import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path, PurePath

# Under a home folder, where the clients keep their sessions.
_USUAL_FOLDERS = (".claude", ".config/claude", ".codex", ".local/share/opencode")
# In a client's own folder, those that hold sessions, by a sign of that client. The others hold plug-ins and caches.
_SESSION_FOLDERS = {
    r"\.claude": ("projects",),
    r"\.codex": ("sessions", "archived_sessions"),
    r"opencode.*\.db": ("storage",),
}
_TRACE_NAME = re.compile(r"[^.].*\.(json|jsonl|ndjson|csv|tsv|jsonl\.record)(\.gz|\.xz|\.bz2|\.zst)?", re.IGNORECASE)
_DATABASE_NAME = re.compile(r"opencode.*\.db")
_NO_TRACE_FOLDERS = ("node_modules", "__MACOSX")


def files_under(folder: Path) -> Iterator[Path]:
    """Hidden files and folders hold editors' copies. Of a home folder, only the clients' folders are looked at."""
    return _walk(folder, set())


def is_home(folder: Path) -> bool:
    return bool(_clients_folders(folder))


def is_wanted_member(name: PurePath) -> bool:
    """Says whether to unpack an archive's file. A database's newest rows are in the log beside it."""
    return _is_trace_name(name.name.removesuffix("-wal"))


def _is_trace_name(name: str) -> bool:
    return bool(_TRACE_NAME.fullmatch(name) or _DATABASE_NAME.fullmatch(name))


def _clients_folders(home: Path) -> list[Path]:
    """A repository has a `.claude` too, with settings and no sessions."""
    found = [home / name for name in _USUAL_FOLDERS]
    signs = ("projects", "sessions", "archived_sessions", "storage", "opencode.db")
    return [folder for folder in found if any(os.path.exists(folder / sign) for sign in signs)]  # noqa: PTH110


def _walk(folder: Path, passed: set[tuple[int, int]]) -> Iterator[Path]:
    """Links are followed, once."""
    status = folder.stat()
    if (status.st_dev, status.st_ino) in passed:
        return
    passed.add((status.st_dev, status.st_ino))
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=attrgetter("name"))
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    if len(visible) < len(entries) and (clients_folders := _clients_folders(folder)):
        for clients_folder in clients_folders:
            yield from _walk(clients_folder, passed)
        return
    databases = [entry.name for entry in visible if entry.name.endswith(".db")]
    only_names = _session_folders([folder.absolute().name, *databases])
    for entry in visible:
        if _is_trace_name(entry.name) and entry.is_file():
            yield folder / entry.name
        elif entry.is_dir() and entry.name not in _NO_TRACE_FOLDERS and (not only_names or entry.name in only_names):
            yield from _walk(folder / entry.name, passed)


def _session_folders(names: list[str]) -> tuple[str, ...]:
    """Returns the folders that hold sessions, if one of the names is a sign of some client's own folder."""
    for sign, session_folders in _SESSION_FOLDERS.items():
        if any(re.fullmatch(sign, name) for name in names):
            return session_folders
    return ()
