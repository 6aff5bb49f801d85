"""Our own TCP: vectored sends from the pages, and receives into them. The source checks every read."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from warmturn.transfer.plan.addresses import selected_ranges
from warmturn.transfer.plan.ranges import Copies
from warmturn.transfer.plan.tables import BlockTable
from warmturn.transfer.protocol.channel import Channel
from warmturn.transfer.protocol.greeting import Terms, connect
from warmturn.transfer.transports.base import Link, Memory
from warmturn.transfer.transports.shares import in_shares
from warmturn.wire.transfer import Address, Offer, RankCard, Read, Receipt

# Less is not worth a connection of its own.
_LEAST_SHARE_BYTES = 32 * 2**20


class TcpTransport:
    name = "tcp"

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def handle(self) -> bytes:
        return b""

    def attach(self, peer: RankCard, terms: Terms) -> Link:
        return partial(self._read, (peer.host or "", peer.port), terms)

    def _read(self, peer: Address, terms: Terms, plan: Sequence[Copies], lease_id: str) -> None:
        in_shares(plan, partial(self._read_share, peer, terms, lease_id), _LEAST_SHARE_BYTES)

    def _read_share(self, peer: Address, terms: Terms, lease_id: str, plan: Sequence[Copies]) -> None:
        with connect(peer, terms) as channel:
            for copies in plan:
                channel.ask(Read(lease_id, copies.selection), Receipt)
                with closing(self._memory.incoming(copies.target)) as batches:
                    channel.receive_bytes(batches)
                # Raw bytes have no frame. This shows that they were neither more nor fewer than planned.
                channel.expect(Receipt)


def serve_reads(channel: Channel, read: Read, offer: Offer, memory: Memory) -> None:
    memory.select_device()
    tables = {group: BlockTable.unpacked(table) for group, table in offer.tables.items()}
    while True:
        ranges = selected_ranges(memory.layout, tables, read.selection)
        channel.send(Receipt())
        with closing(memory.outgoing(ranges)) as batches:
            channel.send_bytes(batches)
        channel.send(Receipt())
        if channel.has_ended():
            return
        read = channel.expect(Read)
