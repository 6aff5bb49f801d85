"""One process's part of a KV cache, and the transports that reach it."""

from warmturn.common.errors import require
from warmturn.common.network import LOOPBACK
from warmturn.transfer.errors import TransferError
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.transports.base import Link, Mapped, Memory, Transport
from warmturn.transfer.transports.libraries import LibraryTransport
from warmturn.transfer.transports.mooncake import MooncakeSession
from warmturn.transfer.transports.nixl import NixlSession
from warmturn.transfer.transports.tcp import TcpTransport
from warmturn.wire.kv import Backend
from warmturn.wire.transfer import RankCard


class Rank:
    """`auto` maps a peer's pool where that is in reach, and otherwise reads over TCP.

    `index` is its place among its worker's ranks. `host` is where peers reach NIXL or Mooncake, and `rdma_devices`
    limits Mooncake to those.
    """

    def __init__(
        self, memory: Memory, backend: Backend = "auto", *, index: int = 0, host: str = LOOPBACK, rdma_devices: str = ""
    ) -> None:
        self.memory = memory
        self.index = index
        self._backend: Backend = backend
        self._host = host
        self._rdma_devices = rdma_devices
        mapping, *self._for_host_tiers = memory.mappings()
        self._transports: list[Transport] = [mapping, TcpTransport(memory)]
        if backend == "nixl":
            self._transports.append(LibraryTransport(backend, memory, NixlSession.opener(memory, host)))
        elif backend == "mooncake":
            self._transports.append(
                LibraryTransport(backend, memory, MooncakeSession.opener(memory, host, rdma_devices))
            )
        require(
            backend == "auto" or any(each.name == backend for each in self._transports),
            f"the transfer backend {backend} is not for KV on this device: use {mapping.name} or tcp",
        )

    @property
    def _maps_peers(self) -> bool:
        return self._backend in ("auto", self._transports[0].name)

    def with_memory(self, memory: Memory) -> "Rank":
        """For this rank's host tier."""
        backend = "auto" if self._maps_peers else self._backend
        return Rank(memory, backend, index=self.index, host=self._host, rdma_devices=self._rdma_devices)

    def handles(self) -> dict[str, bytes]:
        """TCP shows a peer only what was offered to it. The others show all, so they are named only if wanted."""
        wanted = [each for each in self._transports if self._backend in ("auto", each.name) or each.name == "tcp"]
        return {each.name: handle for each in wanted if (handle := each.handle()) is not None}

    def attach(self, peer: RankCard, terms: Terms) -> tuple[str, Link | Mapped]:
        usable = [each for each in self._transports if self._backend in ("auto", each.name)]
        for each in [*self._for_host_tiers, *usable] if self._maps_peers else usable:
            if each.name in peer.handles and (link := each.attach(peer, terms)):
                return each.name, link
        raise TransferError(f"the source's pool is out of reach for {self._backend}; use tcp or auto")
