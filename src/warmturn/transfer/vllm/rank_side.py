"""The plug-in in each of vLLM's ranks: it serves that rank's bytes, and carries out its loads."""

import logging
import socket
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.rank import Rank
from warmturn.transfer.reader import Pulled, Reader
from warmturn.transfer.source import Source
from warmturn.transfer.vllm.borrower import MAX_BORROWINGS
from warmturn.transfer.vllm.steps import GROUP, Load, Orders, Progress
from warmturn.wire.transfer import Address

log = logging.getLogger(__name__)


class RankSide:
    def __init__(self, terms: Terms, rank: Rank, listening: socket.socket, lender: Address) -> None:
        self.source = Source(terms, listening, rank=rank, lender=lender)
        self._reader = Reader(terms, rank)
        self._device_index = rank.memory.device_index
        self._threads = ThreadPoolExecutor(MAX_BORROWINGS, "kv-load")
        self._loads: dict[str, Future[Pulled]] = {}
        self._barriers: deque[tuple[int, Any]] = deque()
        self._progress = Progress()

    def close(self) -> None:
        self.source.close()
        self._reader.close()
        self._threads.shutdown(wait=False)

    def start(self, orders: Orders) -> None:
        for load in orders.loads:
            self._loads[load.request_id] = self._threads.submit(self._load, load, self._mark_work_so_far())

    def ended_loads(self) -> tuple[set[str], set[str]]:
        """All that have ended, and those of them that failed. Each is named once, even if its request is gone."""
        ended, failed = {request_id for request_id, load in self._loads.items() if load.done()}, set()
        for request_id in ended:
            try:
                self._progress.pulled_bytes += self._loads.pop(request_id).result().byte_count
            except Exception as error:
                log.warning("a pull failed, so its tokens will be computed: %s", error)
                failed.add(request_id)
        self._progress.failed_requests |= failed
        return ended, failed

    def progress(self, orders: Orders) -> Progress | None:
        """After the step's forward pass."""
        if orders.barrier is not None:
            self._barriers.append((orders.barrier, self._mark_work_so_far()))
        while self._barriers and ((mark := self._barriers[0][1]) is None or mark.query()):
            self._progress.passed[self._barriers.popleft()[0]] += 1
        progress, self._progress = self._progress, Progress()
        return None if progress == self._progress else progress

    def _load(self, load: Load, earlier_work: Any) -> Pulled:
        # A step that is still running may write to the blocks for their last owner.
        if earlier_work:
            earlier_work.synchronize()
        return self._reader.read(load.ticket, {GROUP: load.table}, load.first_token)

    def _mark_work_so_far(self) -> Any:
        return None if self._device_index is None else torch.cuda.current_stream(self._device_index).record_event()
