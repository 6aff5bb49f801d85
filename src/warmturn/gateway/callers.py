"""Whose request this is, and the names that keep one team's cache, sessions and responses from another's.

Each name follows from the team's own, so that every router gives the same, before and after a restart.
"""

import hashlib
import secrets
from contextvars import ContextVar

from warmturn.gateway.teams_file import ListedTeam
from warmturn.routing.teams import Team


class Caller:
    def __init__(self, listed: ListedTeam, secret: str, shares_every_cache: bool) -> None:
        """With a `secret`, no client can work out another team's salt and aim at the keys that follow from it."""
        self.team = Team(listed.name, listed.share)
        # Then nothing is lost where an engine ignores the salt.
        self.shares_every_cache = shares_every_cache
        # Teams of one cache group get the same salt.
        cache = f"group {listed.cache_group}" if listed.cache_group else f"team {listed.name}"
        self._cache_digest = _digest(f"{secret}\n{cache}".encode(), 32)
        self._usual_salt = _digest(self._cache_digest, 16).hex()
        # Of one length, so that no team's names run on into another's.
        self._tag = _digest(listed.name.encode(), 8).hex()

    def cache_salt(self, own_salt: str | None) -> str:
        """A client's own salt only divides its team's cache further."""
        if not own_salt:
            return self._usual_salt
        return _digest(self._cache_digest + own_salt.encode(), 16).hex()

    def session(self, name: str) -> str:
        return f"{self._tag}/{name}"

    def new_response_id(self) -> str:
        return f"resp_{self._tag}{secrets.token_hex(16)}"

    def owns_response(self, response_id: str) -> bool:
        return response_id.startswith(f"resp_{self._tag}")


# Of the request that this task serves. None where the router has no teams.
current_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def given_session(name: str) -> str:
    """The reverse of `Caller.session`."""
    return name.partition("/")[2]


def current_team_name() -> str | None:
    caller = current_caller.get()
    return caller.team.name if caller else None


def _digest(content: bytes, size: int) -> bytes:
    return hashlib.blake2b(content, digest_size=size).digest()
