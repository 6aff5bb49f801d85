"""Which key each route needs."""

import base64
import hmac

from aiohttp import web

from warmturn import httpd
from warmturn.common.network import is_loopback
from warmturn.gateway.callers import current_caller
from warmturn.gateway.peers.messages import REPORT_PATH
from warmturn.gateway.settings import Keys
from warmturn.gateway.team_directory import TeamDirectory
from warmturn.wire.errors import ApiError

FLUSH_PATHS = ("/reset_prefix_cache", "/flush_cache")
METRICS_PATH = "/metrics"
STATUS_PATH = "/status"

_FORWARDING_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP", "Via", "Origin")
_NO_ADMIN_KEY = "This needs the admin key, and the router has none: start it with --admin-key or WARMTURN_ADMIN_KEY"


def check_access(request: web.Request, keys: Keys, teams: TeamDirectory | None) -> None:
    if request.path == REPORT_PATH:
        # Its handler checks the signature, which covers the body.
        return
    if request.path == STATUS_PATH:
        _require_admin_password(request, keys)
    elif request.path == METRICS_PATH:
        if keys.metrics_key and not may_see_teams(request, keys):
            raise ApiError("The metrics key is missing or wrong", status=401)
    elif request.path.startswith("/workers") or request.path in FLUSH_PATHS:
        _require_admin_key(request, keys, has_client_keys=bool(keys.api_key or teams))
    elif teams:
        _require_team(request, teams)
    elif keys.api_key:
        httpd.require_key(request, keys.api_key)


def may_see_teams(request: web.Request, keys: Keys) -> bool:
    """Whether `/metrics` shows this caller the teams' names and usage. The teams themselves can reach that route."""
    return any(httpd.presents_key(request, key) for key in (keys.metrics_key, keys.admin_key) if key)


def _require_team(request: web.Request, teams: TeamDirectory) -> None:
    if request.path in httpd.OPEN_PATHS:
        return
    caller = teams.caller_with(httpd.offered_keys(request))
    if caller is None:
        raise httpd.wrong_key()
    current_caller.set(caller)


def _require_admin_key(request: web.Request, keys: Keys, has_client_keys: bool) -> None:
    if keys.admin_key:
        if not httpd.presents_key(request, keys.admin_key):
            raise ApiError("The admin key is missing or wrong", status=403)
        return
    # Behind a TCP forwarder everyone looks local, so that is enough only to read the list.
    only_reads = request.method == "GET" and request.path == "/workers"
    if has_client_keys or not (only_reads and _looks_local(request)):
        raise ApiError(_NO_ADMIN_KEY, status=403)


def _require_admin_password(request: web.Request, keys: Keys) -> None:
    """A browser sends a password along with other sites' requests too, so only this read-only route takes one."""
    if not keys.admin_key:
        raise ApiError(_NO_ADMIN_KEY, status=403)
    has_password = hmac.compare_digest(_password_in(request), keys.admin_key.encode())
    if has_password or httpd.presents_key(request, keys.admin_key):
        return
    challenge = {"WWW-Authenticate": 'Basic realm="warmturn: any name, and the admin key"'}
    raise ApiError("The admin key is missing or wrong", status=401).with_headers(challenge)


def _password_in(request: web.Request) -> bytes:
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return b""
    try:
        return base64.b64decode(encoded).partition(b":")[2]
    except ValueError:
        return b""


def _looks_local(request: web.Request) -> bool:
    """A proxy or a web page on this machine speaks for someone who is not."""
    if any(name in request.headers for name in _FORWARDING_HEADERS):
        return False
    return is_loopback(request.remote or "")
