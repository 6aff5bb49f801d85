"""The side of a source that owns the cache, and lends its pages under leases.

A lease is a connection. It ends when the reader releases it, hangs up, or is silent for its length, and it never
comes back. So a lease that holds after a read has held throughout.
"""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from warmturn.transfer.errors import Silent, TransferError
from warmturn.transfer.plan.tables import Tables
from warmturn.transfer.protocol.channel import Channel
from warmturn.transfer.protocol.listener import Quota
from warmturn.wire.kv import SessionTurn
from warmturn.wire.transfer import (
    Ask,
    Check,
    Find,
    Found,
    Join,
    Message,
    PageOffer,
    RankCard,
    Ranks,
    Receipt,
    Release,
    Renew,
    Watch,
)

_MAX_LEASES = 1024


@dataclass(frozen=True)
class Loan:
    """Pinned pages that hold a prompt's first `end_token` tokens."""

    end_token: int
    tables: Tables
    # Called exactly once, when they may be unpinned. It is given the session to drop, if the reader has taken it over.
    give_back: Callable[[SessionTurn | None], None]


# From a reader's keys, and the hold that it takes over, to the longest prefix that is here. Called on many threads.
Lend: TypeAlias = Callable[[bytes, str | None], Loan]
# From a session's name to its keys. Called on many threads too.
FindSession: TypeAlias = Callable[[str], Found]


@dataclass
class _GrantedLease:
    loan: Loan
    offer: PageOffer
    # The reader, and each rank that is sending its pages.
    users: int = 1
    drop: SessionTurn | None = None


class Lender:
    def __init__(self, lend: Lend, find: FindSession | None, cards: Sequence[RankCard], lease_s: float) -> None:
        self._lend = lend
        self._find = find
        self._ranks = Ranks(secrets.token_hex(16), list(cards))
        self._lease_s = lease_s
        self._leases: dict[str, _GrantedLease] = {}
        self._lock = threading.Lock()
        self._quota = Quota(_MAX_LEASES, "leases")

    def serve(self, channel: Channel, opening: Message) -> None:
        match opening:
            case Ask():
                with self._quota.taken():
                    self._serve_lease(channel, opening)
            case Find(session_id) if self._find:
                channel.send(self._find(session_id))
            case Check():
                self._serve_checks(channel, opening)
            case Join(lease_id):
                with self.joined(lease_id) as offer:
                    channel.send(offer)
                    channel.wait_for_close()
            case Watch():
                channel.send(self._ranks)
                channel.wait_for_close()
            case _:
                raise TransferError(f"a connection cannot open with {type(opening).__name__} here")

    @contextmanager
    def joined(self, lease_id: str) -> Iterator[PageOffer]:
        """Keeps a lease's pages pinned even if it ends meanwhile, so that a slow read never sees another's KV."""
        with self._lock:
            if (lease := self._leases.get(lease_id)) is None:
                raise TransferError("the lease ran out")
            lease.users += 1
        try:
            yield lease.offer
        finally:
            self._leave(lease)

    def _serve_checks(self, channel: Channel, check: Check) -> None:
        """A reader keeps this connection for its next read."""
        while True:
            with self.joined(check.lease_id):
                channel.send(Receipt())
            if not channel.wait_for_more():
                return
            check = channel.expect(Check)

    def _serve_lease(self, channel: Channel, ask: Ask) -> None:
        loan = self._lend(ask.keys, ask.hold_id)
        lease_id = secrets.token_hex(16)
        tables = {group: table.packed() for group, table in loan.tables.items()}
        offer = PageOffer(lease_id, self._lease_s, self._ranks.epoch, loan.end_token, tables)
        lease = _GrantedLease(loan, offer)
        self._leases[lease_id] = lease
        try:
            channel.send(offer)
            channel.timeout_s = self._lease_s
            while isinstance(message := channel.receive(), Renew):
                channel.send(Receipt())
            if not isinstance(message, Release):
                raise TransferError(f"expected Release, got {type(message).__name__}")
            lease.drop = message.drop
        except Silent as error:
            raise TransferError("the lease ran out") from error
        finally:
            with self._lock:
                del self._leases[lease_id]
            self._leave(lease)
        channel.send(Receipt())

    def _leave(self, lease: _GrantedLease) -> None:
        with self._lock:
            lease.users -= 1
            is_last = lease.users == 0
        if is_last:
            lease.loan.give_back(lease.drop)
