"""The side of a pull that lacks the pages."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass

from warmturn.common.chains import KeyChain
from warmturn.engine.pages import PageIds
from warmturn.transfer.channel import Channel, unpack_array
from warmturn.transfer.planner import BlockTable, CopyPlan, TransferError, plan_copies
from warmturn.transfer.storage import DirectCopy, PageStorage
from warmturn.wire.kv import SessionTurn
from warmturn.wire.transfer import PROTOCOL_VERSION, Ask, Done, Offer, Read, Receipt, Watch

Address = tuple[str, int]

_SOURCE_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class PullOrder:
    source: Address
    hold_id: str | None = None
    drop: SessionTurn | None = None


@dataclass(frozen=True)
class Pulled:
    block_count: int
    transport: str | None


class Reader:
    """`backend` is `tcp`, the storage's direct transport, or `auto`: direct where the peer is in reach."""

    def __init__(
        self, storage: PageStorage, fingerprint: bytes, backend: str, timeout_s: float = _SOURCE_TIMEOUT_S
    ) -> None:
        self._storage = storage
        self._fingerprint = fingerprint
        self._backend = backend
        self._timeout_s = timeout_s
        self._mappings: dict[Address, tuple[str, DirectCopy | None]] = {}
        self._mapping_lock = threading.Lock()

    def pull(self, order: PullOrder, keys: KeyChain, first_block: int, pages: PageIds) -> Pulled:
        """Fill the leading `pages` with what the source has. Once this ends, nothing writes to them."""
        try:
            with socket.create_connection(order.source, self._timeout_s) as connection:
                channel = Channel(connection, self._timeout_s)
                channel.send(Ask(PROTOCOL_VERSION, self._fingerprint, keys.tobytes(), first_block, order.hold_id))
                pulled = self._fetch(channel, order.source, channel.expect(Offer), pages)
                channel.send(Done(order.drop))
                if not channel.expect(Receipt).lease_held:
                    raise TransferError("the source's lease ran out during the read")
                return pulled
        except (OSError, UnicodeError) as error:
            raise TransferError(f"no answer from the source: {error}") from error

    def _fetch(self, channel: Channel, source: Address, offer: Offer, pages: PageIds) -> Pulled:
        storage, offered = self._storage, unpack_array(offer.pages, "<i4")
        if len(offered) == 0:
            return Pulled(0, None)
        plan = plan_copies(
            BlockTable(offer.layout, offer.page_count, offered),
            BlockTable(storage.layout, storage.page_count, pages[: len(offered)]),
        )
        if direct_copy := self._direct_copy(source, offer):
            direct_copy(plan)
            return Pulled(len(offered), storage.direct_transport)
        self._copy_over_tcp(channel, plan)
        return Pulled(len(offered), "tcp")

    def _direct_copy(self, source: Address, offer: Offer) -> DirectCopy | None:
        if self._backend == "tcp":
            return None
        with self._mapping_lock:
            engine_id, direct_copy = self._mappings.get(source, (None, None))
            if engine_id != offer.engine_id:
                direct_copy = self._storage.attach(offer)
                self._mappings[source] = offer.engine_id, direct_copy
                if direct_copy:
                    threading.Thread(target=self._unmap_when_gone, args=(source, offer.engine_id), daemon=True).start()
        if direct_copy is None and self._backend != "auto":
            raise TransferError(f"the source's pool is out of reach for {self._backend}; use tcp or auto")
        return direct_copy

    def _unmap_when_gone(self, source: Address, engine_id: str) -> None:
        """A mapping would keep a dead peer's whole pool alive, and its successor listens on another port."""
        with suppress(OSError), socket.create_connection(source, self._timeout_s) as connection:
            channel = Channel(connection, self._timeout_s)
            channel.send(Watch())
            channel.wait_for_close()
        with self._mapping_lock:
            if source in self._mappings and self._mappings[source][0] == engine_id:
                del self._mappings[source]

    def _copy_over_tcp(self, channel: Channel, plan: CopyPlan) -> None:
        channel.send(Read(plan.source_offsets.astype("<i8").tobytes(), plan.lengths.astype("<i8").tobytes()))
        channel.receive_bytes(self._storage.incoming(plan.target_offsets, plan.lengths))
