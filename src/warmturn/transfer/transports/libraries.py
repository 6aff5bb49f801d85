"""What NIXL and Mooncake have in common: one-sided reads, which can still land after they have been reported failed.

So reads go through an instance of the library that serves nobody. When one fails, that instance is destroyed before
the failure is passed on, and the next read starts another.
"""

import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Protocol

import msgspec

from warmturn.common.errors import UsageError
from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.ranges import Copies
from warmturn.transfer.plan.tables import Integers
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.transports.base import Link, Memory, handle_in
from warmturn.wire.transfer import RankCard

# Mooncake's queue for a peer takes no more.
MAX_DESCRIPTORS = 1024
MAX_BATCH_BYTES = 64 * 2**20


class Remote(msgspec.Struct, frozen=True):
    # In the library's own terms.
    identity: bytes
    addresses: list[int]
    device_index: int | None


class LibrarySession(Protocol):
    """One instance of a library, with our memory registered."""

    identity: bytes

    def read(self, peer: Remote, sources: Integers, targets: Integers, lengths: Integers, timeout_s: float) -> None: ...

    def close(self) -> None:
        """After this it writes nothing."""


@dataclass(eq=False)
class _SharedSession:
    session: LibrarySession
    users: int = 0
    is_closed: bool = False


class LibraryTransport:
    def __init__(self, name: str, memory: Memory, open_session: Callable[[bool], LibrarySession]) -> None:
        """`open_session` is told whether the session is to serve."""
        self.name = name
        self._memory = memory
        self._open_session = open_session
        self._serving: LibrarySession | None = None
        self._reading: _SharedSession | None = None
        self._changed = threading.Condition()

    def handle(self) -> bytes:
        self._serving = self._serving or self._open_session(True)
        memory = self._memory
        return msgspec.msgpack.encode(Remote(self._serving.identity, list(memory.addresses), memory.device_index))

    def attach(self, peer: RankCard, terms: Terms) -> Link:
        return partial(self._copy, handle_in(peer, self.name, Remote), terms.timeout_s)

    def _copy(self, peer: Remote, timeout_s: float, plan: Sequence[Copies], lease_id: str) -> None:
        for copies in plan:
            there = peer.addresses[copies.source.region]
            here = self._memory.addresses[copies.target.region]
            for sources, targets, lengths in copies.descriptors(MAX_DESCRIPTORS, MAX_BATCH_BYTES):
                with self._session() as session:
                    session.read(peer, sources + there, targets + here, lengths, timeout_s)

    @contextmanager
    def _session(self) -> Iterator[LibrarySession]:
        with self._changed:
            if self._reading is None:
                self._reading = _SharedSession(self._open_session(False))
            shared = self._reading
            shared.users += 1
        has_failed = True
        try:
            yield shared.session
            has_failed = False
        finally:
            with self._changed:
                shared.users -= 1
                self._changed.notify_all()
                if has_failed:
                    self._destroy(shared)

    def _destroy(self, shared: _SharedSession) -> None:
        if self._reading is shared:
            self._reading = None
        # Reads from other peers end their batch first, and go on in the next instance.
        self._changed.wait_for(lambda: shared.users == 0)
        if not shared.is_closed:
            shared.is_closed = True
            shared.session.close()


def import_library(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{extra} does not load ({error}): install warmturn with its `{extra}` extra") from error


def require_success(status: int, what: str) -> None:
    if status != 0:
        raise TransferError(f"{what} failed with status {status}")
