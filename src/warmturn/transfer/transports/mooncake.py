"""Reads through Mooncake's transfer engine, which uses RDMA where it finds a device and otherwise TCP."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from warmturn.common.network import url_of
from warmturn.transfer.errors import Silent
from warmturn.transfer.plan.tables import Integers
from warmturn.transfer.transports.base import Memory
from warmturn.transfer.transports.libraries import Remote, import_library, require_success

log = logging.getLogger(__name__)

# Mooncake reads its timeout from the environment, and takes no shorter one.
_TIMEOUT_S = 5


class MooncakeSession:
    @classmethod
    def opener(cls, memory: Memory, host: str, rdma_devices: str) -> Callable[[bool], "MooncakeSession"]:
        os.environ.setdefault("MC_TRANSFER_TIMEOUT", str(_TIMEOUT_S))
        library = import_library("mooncake.engine", "mooncake")
        log.warning("Mooncake listens on every interface and checks no secret: keep this host behind a firewall")
        return partial(cls, library, memory, host, rdma_devices)

    def __init__(self, mooncake: ModuleType, memory: Memory, host: str, rdma_devices: str, serves: bool) -> None:
        self._engine: Any = mooncake.TransferEngine()
        require_success(self._engine.initialize(host, "P2PHANDSHAKE", "rdma", rdma_devices), "starting Mooncake")
        status = self._engine.batch_register_memory(list(memory.addresses), list(memory.layout.region_bytes))
        require_success(status, "registering memory with Mooncake")
        self.identity = url_of(host, self._engine.get_rpc_port()).removeprefix("http://").encode()

    def read(self, peer: Remote, sources: Integers, targets: Integers, lengths: Integers, timeout_s: float) -> None:
        columns = targets.tolist(), sources.tolist(), lengths.tolist()
        started_s = time.monotonic()
        status = self._engine.batch_transfer_sync_read(peer.identity.decode(), *columns)
        if status and time.monotonic() - started_s >= _TIMEOUT_S:
            raise Silent("no answer from the peer through Mooncake")
        require_success(status, "a read through Mooncake")

    def close(self) -> None:
        self._engine = None
