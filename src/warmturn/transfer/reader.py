"""The side of a pull that lacks the pages."""

import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Self

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.planner import plan_copies, planned_bytes
from warmturn.transfer.plan.ranges import Copies
from warmturn.transfer.plan.tables import BlockTable, Tables
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.protocol.lease import Lease, Ticket
from warmturn.transfer.protocol.peers import Lane, Peers
from warmturn.transfer.rank import Rank
from warmturn.transfer.transports.base import Link, Mapped
from warmturn.wire.kv import SessionTurn
from warmturn.wire.transfer import Address


@dataclass(frozen=True)
class Pulled:
    # The reader now has the prompt up to here.
    end_token: int
    byte_count: int
    # None where nothing had to move.
    transport: str | None


class Reader:
    """Once a call has returned or raised, nothing writes to its pages. Calls may come from many threads."""

    def __init__(self, terms: Terms, rank: Rank) -> None:
        self._terms = terms
        self._rank = rank
        self._peers = Peers(terms)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._peers.close()

    def pull(
        self,
        source: Address,
        keys: bytes,
        tables: Tables,
        first_token: int = 0,
        *,
        hold_id: str | None = None,
        drop: SessionTurn | None = None,
    ) -> Pulled:
        """Borrow, read and release, for a worker of one rank. The tables have room for all of `keys`."""
        with Lease(self._terms, source, keys, hold_id) as lease:
            pulled = self._copy(lease.ticket, tables, first_token)
            lease.release(drop)
        return pulled

    def read(self, ticket: Ticket, tables: Tables, first_token: int = 0) -> Pulled:
        """This rank's part of a ticket's tokens from `first_token` on. It fails unless the lease held throughout."""
        pulled = self._copy(ticket, tables, first_token)
        if pulled.byte_count:
            peer = self._peers.get(ticket.source, ticket.offer.epoch)
            peer.checker.check(ticket.offer.lease_id)
        return pulled

    def _copy(self, ticket: Ticket, tables: Tables, first_token: int) -> Pulled:
        offer = ticket.offer
        rank = self._rank
        if offer.end_token <= first_token:
            return Pulled(first_token, 0, None)
        _require_room(rank, tables, offer.end_token)
        peer = self._peers.get(ticket.source, offer.epoch)
        offered = {group: BlockTable.unpacked(table) for group, table in offer.tables.items()}
        # Leases spread over replicas, and so do the ranks under one lease.
        replica = zlib.crc32(offer.lease_id.encode()) + rank.index
        ranks = peer.ranks_with(offered)
        tokens = range(first_token, offer.end_token)
        plan = plan_copies([peer.layouts[each] for each in ranks], offered, rank.memory.layout, tables, tokens, replica)
        by_lane = {peer.lanes[ranks[index]]: copies for index, copies in plan.items()}
        try:
            transport = self._carry_out(by_lane, offer.lease_id)
        except TransferError:
            raise
        except Exception as error:
            raise TransferError(f"a read failed: {error!r}") from error
        return Pulled(offer.end_token, planned_bytes(plan), transport)

    def _carry_out(self, plan: dict[Lane, list[Copies]], lease_id: str) -> str | None:
        """Returns a transport's name."""
        name = None
        has_failed = threading.Event()
        mapped = []
        reads = []
        try:
            for lane, copies in plan.items():
                if lane.link is None:
                    lane.link = self._rank.attach(lane.card, self._terms)
                name, link = lane.link
                if isinstance(link, Mapped):
                    mapped.append((link, copies))
                else:
                    reads.append(lane.submit(partial(self._read, link, copies, lease_id, has_failed)))
            if mapped:
                self._rank.memory.copy_from(mapped)
        finally:
            # Even after a failure, since the others may still be writing.
            wait(reads)
        for read in reads:
            read.result()
        return name

    def _read(self, link: Link, copies: Sequence[Copies], lease_id: str, has_failed: threading.Event) -> None:
        if has_failed.is_set():
            return
        try:
            self._rank.memory.select_device()
            link(copies, lease_id)
        except Exception:
            has_failed.set()
            raise


def _require_room(rank: Rank, tables: Tables, end_token: int) -> None:
    """Before any work that grows with what the source claims to have."""
    for blocks in {shard.blocks for shard in rank.memory.layout.shards if not shard.blocks.state_slots}:
        table = tables.get(blocks.group)
        if table and end_token > (table.first_entry + len(table.pages)) * blocks.tokens * blocks.cp_size:
            raise TransferError(f"the source offers {end_token} tokens, more than the reader has room for")
