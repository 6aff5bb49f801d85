"""Our own TCP: vectored sends from the pages, and receives into them. The source checks every read."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TypeAlias

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.addresses import selected_ranges
from warmturn.transfer.plan.ranges import Copies, Ranges
from warmturn.transfer.plan.tables import BlockTable
from warmturn.transfer.protocol.channel import Channel
from warmturn.transfer.protocol.greeting import Terms, connect
from warmturn.transfer.transports.base import Link, Memory
from warmturn.transfer.transports.shares import in_shares
from warmturn.wire.transfer import PageOffer, RankCard, Read, Receipt

# One end's part in moving the bytes of its ranges.
Carry: TypeAlias = Callable[[Channel, Ranges], None]

# Less is not worth a connection of its own.
_LEAST_SHARE_BYTES = 32 * 2**20


class TcpTransport:
    name = "tcp"

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def handle(self) -> bytes:
        return b""

    def attach(self, peer: RankCard, terms: Terms) -> Link:
        def read(plan: Sequence[Copies], lease_id: str) -> None:
            read_share = partial(ask_for, peer, terms, self.name, self._receive, lease_id=lease_id)
            in_shares(plan, read_share, _LEAST_SHARE_BYTES)

        return read

    def send(self, channel: Channel, ranges: Ranges) -> None:
        with closing(self._memory.outgoing(ranges)) as batches:
            channel.send_bytes(batches)

    def _receive(self, channel: Channel, ranges: Ranges) -> None:
        with closing(self._memory.incoming(ranges)) as batches:
            channel.receive_bytes(batches)


def ask_for(
    peer: RankCard, terms: Terms, transport: str, receive: Carry, plan: Sequence[Copies], lease_id: str
) -> None:
    with connect((peer.host or "", peer.port), terms) as channel:
        for copies in plan:
            channel.ask(Read(lease_id, copies.selection, transport), Receipt)
            receive(channel, copies.target)
            # The bytes have no frame. This shows that they were neither more nor fewer than planned.
            channel.expect(Receipt)


def serve_reads(channel: Channel, read: Read, offer: PageOffer, memory: Memory, senders: Mapping[str, Carry]) -> None:
    memory.select_device()
    tables = {group: BlockTable.unpacked(table) for group, table in offer.tables.items()}
    while True:
        ranges = selected_ranges(memory.layout, tables, read.selection)
        if read.transport not in senders:
            raise TransferError("this rank does not send by that transport")
        channel.send(Receipt())
        senders[read.transport](channel, ranges)
        channel.send(Receipt())
        if channel.has_ended():
            return
        read = channel.expect(Read)
