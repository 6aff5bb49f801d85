"""Listening sockets and their addresses."""

import ipaddress
import os
import resource
import socket
import sys
from collections import deque
from contextlib import suppress
from urllib.parse import urlsplit

from warmturn.common.errors import UsageError, flag_name
from warmturn.common.masking import masked

LOOPBACK = "127.0.0.1"
ALL_ADDRESSES = frozenset({"0.0.0.0", "::"})
# vLLM and SGLang close idle connections after 5 s, and a request sent at that moment would be lost.
ENGINE_KEEP_ALIVE_S = 3.0

BACKLOG = 4096
_KEEPALIVE_PROBE_S = 15

_MAX_HELD_PORTS = 256 if sys.platform == "linux" else 0
_held_ports: deque[socket.socket] = deque()


def listen(host: str, port: int, flags: str = "host or port") -> socket.socket:
    """`flags` are what the user set these with."""
    try:
        return socket.create_server((host, port), family=_family_of(host), backlog=BACKLOG)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address"
        raise UsageError(f"cannot listen on {host}:{port} ({cause}): choose another {flags}") from error


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def free_port(host: str = LOOPBACK) -> int:
    """Returns a port for another process to listen on, which may be minutes from now.

    Linux gives a bound port to nobody who asks for any, but lets in a server that names it. So there it stays bound.
    """
    holder = socket.socket(_family_of(host))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = port_of(holder)
    _held_ports.append(holder)
    if len(_held_ports) > _MAX_HELD_PORTS:
        _held_ports.popleft().close()
    return port


def _family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def url_of(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def reachable_host(bound_host: str) -> str:
    """Returns where this machine's own processes find a listener bound to `bound_host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound_host, bound_host)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_this_machine(host: str) -> bool:
    try:
        listen(host, 0).close()
    except UsageError:
        return False
    return True


def require_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        # A resolver encodes the name so, and for one such as 10.0..1 raises an error that no client catches.
        host = (parts.hostname or "").encode("idna")
        is_url = parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url:
        raise UsageError(f"{masked(url)!r} is not a URL such as http://127.0.0.1:8000")
    if "@" in parts.netloc:
        raise UsageError(
            "a URL may not hold a user or password, since it is written to logs and summaries: take it out"
        )


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files would fail requests that the other side could have served."""
    with suppress(ValueError, OSError):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def is_key(key: object) -> bool:
    """Whether it can travel in a header, once the space around it is stripped."""
    stripped = key.strip() if isinstance(key, str) else ""
    return bool(stripped) and stripped.isascii() and stripped.isprintable()


def checked_key(key: str | None, field: str) -> str | None:
    """One that was read from a file often ends in a line break."""
    if key is not None and not is_key(key):
        raise UsageError(f"{flag_name(field)} must be printable ASCII, and not empty")
    return key and key.strip()


def give_up_on_silence(connection: socket.socket, limit_s: int) -> socket.socket:
    """A peer that vanished, or has stopped reading, otherwise holds a connection for ever. Listeners pass this on."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_PROBE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_PROBE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limit_s)
    return connection


def is_ip_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False
