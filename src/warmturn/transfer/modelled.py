"""A timed worker's pool. It has pages but no bytes, and a copy takes the time that a link would."""

import time
from collections.abc import Iterator

from warmturn.transfer.planner import ByteCounts, TransferError
from warmturn.transfer.storage import DirectCopy
from warmturn.wire.transfer import ModelledHandle, Offer, PageLayout, PoolHandle


class ModelledStorage:
    direct_transport = "modelled"

    def __init__(self, layout: PageLayout, page_count: int, link_bytes_per_s: float) -> None:
        self.layout = layout
        self.page_count = page_count
        self.handle: PoolHandle | None = ModelledHandle()
        self._link_bytes_per_s = link_bytes_per_s

    def attach(self, offer: Offer) -> DirectCopy | None:
        return lambda plan: time.sleep(plan.total_bytes / self._link_bytes_per_s)

    def outgoing(self, offsets: ByteCounts, lengths: ByteCounts) -> Iterator[list[memoryview]]:
        raise TransferError("a timed worker has no bytes to send or receive")

    incoming = outgoing
