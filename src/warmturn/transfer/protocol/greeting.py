"""The handshake. Each side proves that it knows the secret, which itself never travels."""

import hmac
import os
import secrets
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from warmturn.common.errors import require
from warmturn.common.network import is_loopback
from warmturn.transfer.errors import Disconnected, TransferError
from warmturn.transfer.protocol.channel import MAX_MESSAGE_BYTES, Channel, failure_of
from warmturn.wire.transfer import PROTOCOL_VERSION, Address, Challenge, Hello, Welcome

SECRET_VARIABLE = "WARMTURN_KV_SECRET"

_ATTEMPTS = 3
_RETRY_PAUSE_S = 0.05
_NONCE_BYTES = 16


def secret_in_environment() -> str:
    return os.environ.get(SECRET_VARIABLE, "").strip()


def secret_for(worker_api_key: str | None) -> str:
    """The environment's secret. Without one, workers that share an API key derive the same secret from it."""
    if secret_in_environment() or not worker_api_key:
        return secret_in_environment()
    return hmac.new(worker_api_key.encode(), b"KV secret", "sha256").hexdigest()


def require_secret_off_loopback(host: str, secret: str) -> None:
    require(
        bool(secret) or is_loopback(host),
        f"KV would be served on {host}, beyond loopback: set {SECRET_VARIABLE} to the same secret for every worker",
    )


@dataclass(frozen=True)
class Terms:
    """What the workers of a fleet have in common."""

    # Equal only where the same tokens give the same KV.
    fingerprint: str
    secret: str = field(default_factory=secret_in_environment, repr=False, kw_only=True)
    # For any one answer, or batch of bytes.
    timeout_s: float = field(default=10.0, kw_only=True)
    # How long lent pages stay pinned for a reader that has fallen silent.
    lease_s: float = field(default=30.0, kw_only=True)


def connect(address: Address, terms: Terms) -> Channel:
    """A connection that is refused or broken is tried again. A silent peer has had its time already."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return _connect_once(address, terms)
        except Disconnected:
            time.sleep(_RETRY_PAUSE_S)
    return _connect_once(address, terms)


def greet_caller(channel: Channel, terms: Terms) -> None:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    hello = channel.ask(Challenge(PROTOCOL_VERSION, nonce), Hello)
    _require_our_version(hello.version)
    _require_proof(hello.proof, _proof(terms, b"caller", nonce, hello.nonce))
    if hello.fingerprint != terms.fingerprint:
        both = f"{hello.fingerprint!r} and {terms.fingerprint!r}"
        raise TransferError(f"the two workers have different weights or data types: {both}")
    channel.max_message_bytes = MAX_MESSAGE_BYTES
    channel.send(Welcome(_proof(terms, b"listener", hello.nonce, nonce)))


def _connect_once(address: Address, terms: Terms) -> Channel:
    with ExitStack() as on_failure:
        try:
            connection = on_failure.enter_context(socket.create_connection(address, terms.timeout_s))
            channel = Channel(connection, terms.timeout_s)
        except (OSError, UnicodeError) as error:
            raise failure_of(error) from error
        challenge = channel.expect(Challenge)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        _require_our_version(challenge.version)
        hello = Hello(PROTOCOL_VERSION, terms.fingerprint, nonce, _proof(terms, b"caller", challenge.nonce, nonce))
        welcome = channel.ask(hello, Welcome)
        _require_proof(welcome.proof, _proof(terms, b"listener", nonce, challenge.nonce))
        channel.max_message_bytes = MAX_MESSAGE_BYTES
        on_failure.pop_all()
        return channel


def _proof(terms: Terms, role: bytes, peer_nonce: bytes, own_nonce: bytes) -> bytes:
    return hmac.digest(os.fsencode(terms.secret), role + peer_nonce + own_nonce, "sha256")


def _require_proof(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise TransferError(f"the two workers have different values of {SECRET_VARIABLE}")


def _require_our_version(version: int) -> None:
    if version != PROTOCOL_VERSION:
        raise TransferError(f"protocol version {version} is not {PROTOCOL_VERSION}")
