"""Reads through NIXL."""

import os
import secrets
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from warmturn.common.network import is_loopback
from warmturn.transfer.errors import Silent, TransferError
from warmturn.transfer.plan.tables import Integers
from warmturn.transfer.transports.base import Memory
from warmturn.transfer.transports.libraries import Remote, import_library

# A transfer advances only while it is polled. One that takes longer than this is no longer worth a whole core.
_SPIN_S = 0.5
_POLL_PAUSE_S = 0.001


class NixlSession:
    @classmethod
    def opener(cls, memory: Memory, host: str) -> Callable[[bool], "NixlSession"]:
        if is_loopback(host):
            # UCX would otherwise listen on every interface.
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        return partial(cls, import_library("nixl", "nixl"), memory)

    def __init__(self, nixl: ModuleType, memory: Memory, serves: bool) -> None:
        self._device_index = memory.device_index
        config = nixl.nixl_agent_config(serves, sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT)
        self._agent: Any = nixl.nixl_agent(f"warmturn-{secrets.token_hex(16)}", config)
        regions = zip(memory.addresses, memory.layout.region_bytes, strict=True)
        described = [(address, size, memory.device_index or 0, "") for address, size in regions]
        self._agent.register_memory(described, _kind(memory.device_index))
        self._peer_names: dict[bytes, str] = {}
        self._unfinished: set[Any] = set()
        self.identity: bytes = self._agent.get_agent_metadata()

    def read(self, peer: Remote, sources: Integers, targets: Integers, lengths: Integers, timeout_s: float) -> None:
        # No local name for the agent: a traceback would keep it alive past `close`.
        try:
            state = self._poll(self._start(peer, sources, targets, lengths), timeout_s)
        except Exception as error:
            state = f"{type(error).__name__}: {error}"
        if state == "PROC":
            raise Silent("no answer from the peer: NIXL timed out")
        if state != "DONE":
            raise TransferError(f"a read through NIXL failed ({state})")

    def close(self) -> None:
        while self._unfinished:
            self._unfinished.pop().release()
        self._agent = None

    def _start(self, peer: Remote, sources: Integers, targets: Integers, lengths: Integers) -> Any:
        if peer.identity not in self._peer_names:
            self._peer_names[peer.identity] = self._agent.add_remote_agent(peer.identity)
        local = self._described(targets, lengths, self._device_index)
        remote = self._described(sources, lengths, peer.device_index)
        transfer = self._agent.initialize_xfer("READ", local, remote, self._peer_names[peer.identity])
        self._unfinished.add(transfer)
        return transfer

    def _poll(self, transfer: Any, timeout_s: float) -> str:
        started_s = time.monotonic()
        state = str(self._agent.transfer(transfer))
        while state == "PROC" and (waited_s := time.monotonic() - started_s) < timeout_s:
            time.sleep(0 if waited_s < _SPIN_S else _POLL_PAUSE_S)
            state = self._agent.check_xfer_state(transfer)
        if state == "DONE":
            self._unfinished.remove(transfer)
            transfer.release()
        return state

    def _described(self, addresses: Integers, lengths: Integers, device_index: int | None) -> Any:
        rows = np.stack([addresses, lengths, np.full_like(lengths, device_index or 0)], axis=1).astype(np.uint64)
        return self._agent.get_xfer_descs(rows, _kind(device_index))


def _kind(device_index: int | None) -> str:
    return "DRAM" if device_index is None else "VRAM"
