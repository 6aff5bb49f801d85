"""A reader's end of a lease."""

import threading
from contextlib import suppress
from typing import Self

from msgspec import Struct

from warmturn.transfer.errors import TransferError
from warmturn.transfer.protocol.greeting import Terms, connect
from warmturn.wire.kv import SessionTurn
from warmturn.wire.transfer import Address, Ask, Message, PageOffer, Receipt, Release, Renew

_RENEWALS_PER_LEASE = 3


class Ticket(Struct, frozen=True):
    """All that a rank needs to read under a lease. It can be sent to another process."""

    source: Address
    offer: PageOffer

    @property
    def end_token(self) -> int:
        return self.offer.end_token


class Lease:
    """Borrows the longest prefix of `keys` that the source has, and renews itself until it is closed."""

    def __init__(self, terms: Terms, source: Address, keys: bytes, hold_id: str | None = None) -> None:
        self._channel = connect(source, terms)
        try:
            self.ticket = Ticket(source, self._channel.ask(Ask(keys, hold_id), PageOffer))
        except BaseException:
            self._channel.close()
            raise
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        self._failure: TransferError | None = None
        threading.Thread(target=self._renew, name="kv-lease", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(TransferError):
            self.release()

    def release(self, drop: SessionTurn | None = None) -> None:
        """Raises unless the lease held until now. A second call changes nothing."""
        self._tell(Release(drop))
        if self._failure:
            raise self._failure

    def _renew(self) -> None:
        while not self._has_ended.wait(self.ticket.offer.lease_s / _RENEWALS_PER_LEASE):
            self._tell(Renew())

    def _tell(self, message: Message) -> None:
        with self._lock:
            if self._has_ended.is_set():
                return
            try:
                self._channel.ask(message, Receipt)
            except TransferError as error:
                self._failure = TransferError(f"the source did not confirm its lease: {error}")
            if self._failure or isinstance(message, Release):
                self._has_ended.set()
                self._channel.close()
