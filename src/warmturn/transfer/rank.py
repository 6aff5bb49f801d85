"""One process's part of a KV cache, and the transports that reach it."""

import logging

from warmturn.common.errors import require
from warmturn.common.network import LOOPBACK
from warmturn.transfer.errors import TransferError
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.transports.base import Link, Mapped, Memory, Transport
from warmturn.transfer.transports.libraries import LibraryTransport
from warmturn.transfer.transports.mooncake import MooncakeSession
from warmturn.transfer.transports.nixl import NixlSession
from warmturn.transfer.transports.tcp import Carry, TcpTransport
from warmturn.wire.kv import Backend
from warmturn.wire.transfer import RankCard

log = logging.getLogger(__name__)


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
        offered = [*self._for_host_tiers, *self._transports] if self._maps_peers else self._transports
        self.senders: dict[str, Carry] = {each.name: each.send for each in offered if hasattr(each, "send")}
        require(
            backend == "auto" or any(each.name == backend for each in self._transports),
            f"the transfer backend {backend} is not for KV on this device: use {mapping.name} or tcp",
        )

    @property
    def _maps_peers(self) -> bool:
        return self._backend in ("auto", self._transports[0].name)

    def with_memory(self, memory: Memory) -> "Rank":
        """The same rank with the same transports, over its host tier's memory."""
        backend = "auto" if self._maps_peers else self._backend
        return Rank(memory, backend, index=self.index, host=self._host, rdma_devices=self._rdma_devices)

    def handles(self) -> dict[str, bytes]:
        """TCP shows a peer only what was offered to it. The others show all, so they are named only if wanted."""
        handles = {each.name: handle for each in self._usable() if (handle := each.handle()) is not None}
        mapping = self._transports[0].name
        if self._maps_peers and mapping not in handles:
            require(self._backend == "auto", f"this KV cache cannot be shared by {mapping}: {_why_not(mapping)}")
            log.warning("peers will read this KV over TCP, and not by %s: %s", mapping, _why_not(mapping))
        return handles | {"tcp": b""}

    def attach(self, peer: RankCard, terms: Terms) -> tuple[str, Link | Mapped]:
        """Once for each start of a peer."""
        out_of_reach: list[str] = []
        for each in (each for each in self._usable() if each.name in peer.handles):
            if link := each.attach(peer, terms):
                if out_of_reach:
                    log.warning("%s does not reach %s, so it is read over %s", out_of_reach[0], peer.host, each.name)
                return each.name, link
            out_of_reach.append(each.name)
        raise TransferError(f"the source's pool is out of reach for {self._backend}; use tcp or auto")

    def _usable(self) -> list[Transport]:
        """The fastest first."""
        chosen = [each for each in self._transports if self._backend in ("auto", each.name)]
        return [*self._for_host_tiers, *chosen] if self._maps_peers else chosen


def _why_not(mapping: str) -> str:
    if mapping == "shm":
        return "its engine has allocated it. Use the backend tcp"
    return "the driver cannot export it. Turn PyTorch's expandable_segments off, or use the backend tcp"
