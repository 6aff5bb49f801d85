"""What transfer needs from the memory behind a page pool."""

from collections.abc import Callable, Iterator
from typing import Protocol

from warmturn.transfer.planner import ByteCounts, CopyPlan
from warmturn.wire.transfer import Offer, PageLayout, PoolHandle

# Carries out a plan from a peer's mapped pool into ours, and returns once the bytes have landed.
DirectCopy = Callable[[CopyPlan], None]


class PageStorage(Protocol):
    layout: PageLayout
    page_count: int
    # The name of the transport behind `handle` and `attach`.
    direct_transport: str
    # How a peer on this machine can map the pool, if it can.
    handle: PoolHandle | None

    def attach(self, offer: Offer) -> DirectCopy | None:
        """Map a peer's pool, until the result is let go. None where it is out of reach."""

    def outgoing(self, offsets: ByteCounts, lengths: ByteCounts) -> Iterator[list[memoryview]]:
        """The bytes of these ranges, in order, as batches of buffers to send."""

    def incoming(self, offsets: ByteCounts, lengths: ByteCounts) -> Iterator[list[memoryview]]:
        """Batches of buffers to fill. Each has reached its ranges once the iterator has moved on."""
