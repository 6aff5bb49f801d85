"""What transfer needs from a rank's memory, and from a transport."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import msgspec

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.ranges import Copies, Ranges
from warmturn.transfer.protocol.greeting import Terms
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import RankCard

# Carries out copies from one rank, under the named lease. Once it has returned or raised, it writes nothing more.
Link: TypeAlias = Callable[[Sequence[Copies], str], None]
Batches: TypeAlias = Generator[list[memoryview], None, None]
Handle = TypeVar("Handle")


@dataclass(frozen=True)
class Mapped:
    """A rank's regions in our address space, in the form that our `Memory` takes. Reading them needs no peer."""

    regions: Sequence[Any]


class Transport(Protocol):
    name: str

    def handle(self) -> bytes | None:
        """What a peer needs to read our memory this way, if it can."""

    def attach(self, peer: RankCard, terms: Terms) -> Link | Mapped | None:
        """None where the peer is out of reach. What it takes is let go with the link."""


class Memory(Protocol):
    layout: Layout
    # Of each region.
    addresses: Sequence[int]
    # As this process numbers its GPUs. None for host memory.
    device_index: int | None

    def select_device(self) -> None:
        """For the calling thread."""

    def mappings(self) -> Sequence[Transport]:
        """The transports for peers on this machine. The first is for their device, and any other for a host tier."""

    def copy_from(self, parts: Sequence[tuple[Mapped, Sequence[Copies]]]) -> None:
        """Once it has returned or raised, it writes nothing more."""

    def host_tier(self, layout: Layout) -> "Memory":
        """New host memory, ready for `exchange_with`."""

    def exchange_with(self, host: "Memory", plan: Sequence[Copies], is_outgoing: bool) -> None:
        """The plan reads the host tier and writes this memory. An outgoing one is carried out backwards."""

    def outgoing(self, ranges: Ranges) -> Batches:
        """The bytes of these ranges, in order, as batches of buffers to send."""

    def incoming(self, ranges: Ranges) -> Batches:
        """Batches of buffers to fill. Once the iterator has ended or been closed, nothing writes to the ranges."""


def handle_in(peer: RankCard, transport: str, kind: type[Handle]) -> Handle:
    try:
        return msgspec.msgpack.decode(peer.handles[transport], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TransferError(f"a malformed handle for {transport}: {error}") from error
