"""What a reader keeps about each source, for as long as that start of it lives."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from warmturn.transfer.errors import Disconnected, Silent, TransferError
from warmturn.transfer.protocol.channel import Channel
from warmturn.transfer.protocol.greeting import Terms, connect
from warmturn.transfer.transports.base import Link, Mapped
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import Address, Check, RankCard, Ranks, Receipt, Watch


class Lane:
    """Reads from one rank, in order and one at a time. That bounds its bytes in flight, and it holds up no other."""

    def __init__(self, card: RankCard) -> None:
        self.card = card
        # With its transport's name. Made by the first read.
        self.link: tuple[str, Link | Mapped] | None = None
        self._thread = ThreadPoolExecutor(1, "kv-reader")
        self._silent_at_s = float("-inf")

    def submit(self, read: Callable[[], None]) -> Future[None]:
        return self._thread.submit(self._run, read, time.monotonic())

    def _run(self, read: Callable[[], None], queued_s: float) -> None:
        # Only those already in the queue share a timeout. The next to come tries the peer afresh.
        if queued_s <= self._silent_at_s:
            raise Silent("no answer from the peer: the read before this one timed out")
        try:
            read()
        except Silent:
            self._silent_at_s = time.monotonic()
            raise


class LeaseChecker:
    """Asks a source whether a lease still holds. It keeps one connection, since a greeting costs more than a check."""

    def __init__(self, source: Address, terms: Terms) -> None:
        self._source = source
        self._terms = terms
        self._kept: Channel | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def check(self, lease_id: str) -> None:
        with self._lock:
            kept = self._kept
            self._kept = None
        if kept:
            # Something on the way may have cut it while it was idle.
            with suppress(Disconnected):
                self._check_on(kept, lease_id)
                return
        self._check_on(connect(self._source, self._terms), lease_id)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._kept:
                self._kept.close()
                self._kept = None

    def _check_on(self, channel: Channel, lease_id: str) -> None:
        with ExitStack() as unless_kept:
            unless_kept.enter_context(channel)
            channel.ask(Check(lease_id), Receipt)
            with self._lock:
                if self._kept is None and not self._is_closed:
                    self._kept = channel
                    unless_kept.pop_all()


@dataclass(frozen=True)
class Peer:
    layouts: tuple[Layout, ...]
    lanes: list[Lane]
    checker: LeaseChecker
    watch: Channel = field(repr=False)
    _ranks_by_groups: dict[frozenset[str], list[int]] = field(default_factory=dict)

    def ranks_with(self, groups: Collection[str]) -> list[int]:
        """Those whose memory some of these block tables point into. The others are another tier."""
        named = frozenset(groups)
        if (ranks := self._ranks_by_groups.get(named)) is None:
            layouts = enumerate(self.layouts)
            ranks = [rank for rank, layout in layouts if any(each.blocks.group in named for each in layout.shards)]
            if not ranks:
                raise TransferError("there is no block table for any of the source's ranks")
            self._ranks_by_groups[named] = ranks
        return ranks


class Peers:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._known: dict[tuple[Address, str], Future[Peer]] = {}

    def get(self, source: Address, epoch: str) -> Peer:
        key = (source, epoch)
        ours = Future[Peer]()
        # Of the threads that meet a source at once, only the first connects.
        connecting = self._known.setdefault(key, ours)
        if connecting is ours:
            threading.Thread(target=self._watch, args=(source, epoch, ours), name="kv-watch", daemon=True).start()
        return connecting.result()

    def close(self) -> None:
        for connecting in self._known.copy().values():
            if connecting.exception() is None:
                connecting.result().watch.hang_up()

    def _watch(self, source: Address, epoch: str, connecting: Future[Peer]) -> None:
        """A mapping would keep a dead peer's whole pool alive, so the peer is forgotten when this connection ends."""
        try:
            with connect(source, self._terms) as channel, closing(LeaseChecker(source, self._terms)) as checker:
                ranks = channel.ask(Watch(), Ranks)
                if ranks.epoch != epoch:
                    raise TransferError("the source has restarted since its offer")
                cards = [replace(card, host=card.host or source[0]) for card in ranks.cards]
                layouts = tuple(card.layout for card in cards)
                connecting.set_result(Peer(layouts, list(map(Lane, cards)), checker, channel))
                channel.wait_for_close()
        except Exception as error:
            del self._known[source, epoch]
            connecting.set_exception(error)
        else:
            del self._known[source, epoch]
