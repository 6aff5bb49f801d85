"""A timed worker's pool. It has pages but no bytes, and a copy takes the time that a link would."""

import time
from collections.abc import Sequence
from typing import NoReturn

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.ranges import Copies
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.transports.base import Link
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import RankCard


class ModelledMemory:
    name = "modelled"
    addresses: Sequence[int] = ()
    device_index: int | None = None

    def __init__(self, layout: Layout, link_bytes_per_s: float, host_bytes_per_s: float) -> None:
        self.layout = layout
        self._link_bytes_per_s = link_bytes_per_s
        self._host_bytes_per_s = host_bytes_per_s

    def select_device(self) -> None:
        pass

    def mappings(self) -> list["ModelledMemory"]:
        return [self]

    def host_tier(self, layout: Layout) -> "ModelledMemory":
        return ModelledMemory(layout, self._link_bytes_per_s, self._host_bytes_per_s)

    def exchange_with(self, host: object, plan: Sequence[Copies], is_outgoing: bool) -> None:
        _take_time(plan, self._host_bytes_per_s)

    def handle(self) -> bytes:
        return b""

    def attach(self, peer: RankCard, terms: Terms) -> Link:
        return lambda plan, _: _take_time(plan, self._link_bytes_per_s)

    def outgoing(self, *arguments: object, **options: object) -> NoReturn:
        raise TransferError("a timed worker has no bytes to send or receive")

    incoming = outgoing
    copy_from = outgoing


def _take_time(plan: Sequence[Copies], bytes_per_s: float) -> None:
    time.sleep(sum(copies.target.total_bytes for copies in plan) / bytes_per_s)
