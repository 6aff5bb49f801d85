"""Why an engine cannot start, where its user can mend that. Its own account is one line among pages of tracebacks."""

import importlib.util
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from warmturn.common.errors import UsageError, require
from warmturn.common.units import format_bytes
from warmturn.fleet.model import Fleet
from warmturn.routing.model import Role


@dataclass(frozen=True)
class _Library:
    name: str
    package: str
    # Any one of them will do.
    modules: tuple[str, ...]
    # What vLLM and SGLang raise without it. Both also warn of libraries that they then do not need.
    error: str

    @property
    def remedy(self) -> str:
        return f"hand-offs use {self.name}, which the engine cannot import: run `pip install {self.package}` beside it"


# By transfer backend. Neither engine depends on them.
_LIBRARIES = {
    "nixl": _Library(
        "NIXL", "nixl", ("nixl", "nixl_rocm"), "RuntimeError: NIXL is not available|ImportError: Please install NIXL"
    ),
    "mooncake": _Library(
        "Mooncake",
        "mooncake-transfer-engine",
        ("mooncake",),
        "RuntimeError: Mooncake is not available|ImportError: Please install mooncake",
    ),
}
# As a traceback spells it. Inside an engine, only our plug-in raises one.
_OUR_ERROR = re.compile(rf"{re.escape(UsageError.__module__)}\.{UsageError.__name__}: (.+)")
# A traceback's last line, after any prefixes in brackets that an engine gives its processes' lines.
_EXCEPTION = re.compile(r"(?:^|[)\]] )((?:\w+\.)*+\w*(?:Error|Exception|Exit): .+)")
_MAX_ERRORS = 4
_MAX_ERROR_CHARACTERS = 1000


def require_transfer_library(fleet: Fleet, roles: set[Role]) -> None:
    """Before any weights are loaded, but only for an engine that is installed beside us. Another tells by its log."""
    library = _LIBRARIES.get(fleet.transfer_backend)
    if library is None or fleet.has_our_connector or roles <= {Role.DIRECT} or fleet.engine.engine_command:
        return
    if importlib.util.find_spec(fleet.model.engine) and not any(map(importlib.util.find_spec, library.modules)):
        raise UsageError(library.remedy)


def require_room_on_disk(fleet: Fleet, worker_count: int) -> None:
    """For the disk tiers of so many workers on this machine. Each would otherwise find out after loading its model."""
    needed_bytes = worker_count * fleet.engine.disk_bytes
    if not needed_bytes:
        return
    # `Path.expanduser` would raise for an unknown user.
    folder = Path(os.path.expanduser(fleet.engine.disk_cache_path)).absolute()  # noqa: PTH111
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    require(
        existing.is_dir() and os.access(existing, os.W_OK | os.X_OK),
        f"--disk-cache-path: {existing} is no folder that can be written to: name another",
    )
    free_bytes = shutil.disk_usage(existing).free
    require(
        needed_bytes <= free_bytes,
        f"--disk-cache-bytes: {worker_count} worker(s) take {format_bytes(needed_bytes)}, "
        f"and {existing} has {format_bytes(free_bytes)} free: lower it, or give another --disk-cache-path",
    )


def refusal_in(log: str) -> str | None:
    if ours := _OUR_ERROR.search(log):
        return ours[1].strip()
    return next((library.remedy for library in _LIBRARIES.values() if re.search(library.error, log)), None)


def first_errors_in(log: str) -> list[str]:
    """Each once. An engine warns of those that it has got over."""
    found = (_EXCEPTION.search(line) for line in log.splitlines() if "WARNING" not in line)
    errors = dict.fromkeys(each[1][:_MAX_ERROR_CHARACTERS].strip() for each in found if each)
    return list(errors)[:_MAX_ERRORS]
