"""The side of a pull that has the pages."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from warmturn.common.network import ALL_ADDRESSES, port_of
from warmturn.transfer.errors import TransferError
from warmturn.transfer.protocol.channel import Channel
from warmturn.transfer.protocol.greeting import Terms, connect, require_secret_off_loopback
from warmturn.transfer.protocol.lender import FindSession, Lend, Lender
from warmturn.transfer.protocol.listener import Listener, Quota
from warmturn.transfer.rank import Rank
from warmturn.transfer.transports.tcp import serve_reads
from warmturn.wire.transfer import Address, Join, Message, PageOffer, RankCard, Read

# Counted in connections, of which a large read takes several.
_MAX_READS = 1024


class Source:
    """Serves KV on a listening socket, which it takes over.

    A worker of one process gives `lend` and `rank`. With several, each rank gives `rank` and the address of the
    `lender`, and that gives `lend` and the ranks' `cards`. With `find`, peers can take a session by its name.
    """

    def __init__(
        self,
        terms: Terms,
        listening: socket.socket,
        *,
        lend: Lend | None = None,
        rank: Rank | None = None,
        lender: Address | None = None,
        cards: Sequence[RankCard] = (),
        find: FindSession | None = None,
    ) -> None:
        if (lend is None) == (lender is None) or not (rank or (lend and cards)):
            raise ValueError("give `lend` with `rank` or `cards`, or give `rank` with `lender`")
        host = listening.getsockname()[0]
        require_secret_off_loopback(host, terms.secret)
        self.address: Address = host, port_of(listening)
        self._terms = terms
        self._rank = rank
        self._lender_address = lender
        self._own_cards = []
        if rank:
            # A reader takes None for the host that it reached the lender at.
            named_host = None if lend or host in ALL_ADDRESSES else host
            self._own_cards.append(RankCard(named_host, self.address[1], rank.memory.layout, rank.handles()))
        self._lender = Lender(lend, find, [*self._own_cards, *cards], terms.lease_s) if lend else None
        self._reads = Quota(_MAX_READS, "reads")
        self._listener = Listener(listening, terms, self._serve)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def card(self) -> RankCard:
        """What this rank's lender is to be given."""
        return self._own_cards[0]

    def close(self) -> None:
        self._listener.close()

    def _serve(self, channel: Channel, opening: Message) -> None:
        if isinstance(opening, Read) and self._rank:
            with self._reads.taken(), self._joined(opening.lease_id) as offer:
                serve_reads(channel, opening, offer, self._rank.memory, self._rank.senders)
        elif self._lender:
            self._lender.serve(channel, opening)
        else:
            raise TransferError("this is one rank of a source: ask its lender")

    @contextmanager
    def _joined(self, lease_id: str) -> Iterator[PageOffer]:
        if self._lender:
            with self._lender.joined(lease_id) as offer:
                yield offer
        else:
            assert self._lender_address is not None
            with connect(self._lender_address, self._terms) as channel:
                yield channel.ask(Join(lease_id), PageOffer)
