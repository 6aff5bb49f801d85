"""The teams that a router knows by their keys, kept in step with their file."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from warmturn.common.errors import UsageError
from warmturn.gateway.callers import Caller
from warmturn.gateway.settings import Keys
from warmturn.gateway.teams_file import ListedTeam, load_teams

log = logging.getLogger(__name__)

# The team of `--api-key`.
DEFAULT_TEAM = "default"

_POLL_S = 1.0


class TeamDirectory:
    def __init__(self, path: Path, keys: Keys, on_shares: Callable[[Mapping[str, float]], None]) -> None:
        self.keeps_caches_apart = False
        self._path = path
        self._keys = keys
        self._on_shares = on_shares
        # By digest, so that the time of a look-up says nothing of a key.
        self._callers: dict[bytes, Caller] = {}
        self._loaded_stamp = self._stamp()
        self._take(teams_of(path, keys))

    def caller_with(self, offered_keys: Iterable[str]) -> Caller | None:
        return next(filter(None, (self._callers.get(_digest(key)) for key in offered_keys if key)), None)

    async def follow_file(self) -> None:
        """A file is read once it has stood still, since half of one that is being written may be valid."""
        last_stamp = self._loaded_stamp
        while True:
            await asyncio.sleep(_POLL_S)
            stamp = await asyncio.to_thread(self._stamp)
            if stamp == last_stamp and stamp != self._loaded_stamp:
                self._loaded_stamp = stamp
                await self._reload()
            last_stamp = stamp

    async def _reload(self) -> None:
        try:
            teams = await asyncio.to_thread(teams_of, self._path, self._keys)
        except UsageError as error:
            log.error("the teams and keys stay as they were: %s", error)
            return
        self._take(teams)

    def _take(self, teams: list[ListedTeam]) -> None:
        groups = {team.cache_group for team in teams}
        are_one_group = len(groups) == 1 and None not in groups
        self.keeps_caches_apart = len(teams) > 1 and not are_one_group
        callers = {}
        for team in teams:
            caller = Caller(team, self._keys.worker_api_key or "", not self.keeps_caches_apart)
            callers.update(dict.fromkeys(map(_digest, team.keys), caller))
        self._callers = callers
        self._on_shares({team.name: team.share for team in teams})
        log.info("read %d team(s) with %d key(s) from %s", len(teams), len(callers), self._path)

    def _stamp(self) -> tuple[int, ...]:
        """Changes with the file that the path leads to. Kubernetes updates a Secret by swapping a symlink."""
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def teams_of(path: Path, keys: Keys) -> list[ListedTeam]:
    """The file's teams. `--api-key` becomes a key of the default team, unless the file gives it to another."""
    listed = load_teams(path, {"the admin key": keys.admin_key, "the metrics key": keys.metrics_key})
    if not keys.api_key or any(keys.api_key in team.keys for team in listed):
        return listed
    teams = {team.name: team for team in listed}
    default = teams.get(DEFAULT_TEAM, ListedTeam(name=DEFAULT_TEAM, keys=()))
    teams[DEFAULT_TEAM] = replace(default, keys=(*default.keys, keys.api_key))
    return list(teams.values())


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=32).digest()
