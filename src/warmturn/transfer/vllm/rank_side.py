"""The plug-in in each of vLLM's ranks: it serves that rank's bytes, and carries out its loads and saves."""

import logging
import socket
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from warmturn.common.errors import require
from warmturn.common.network import listen
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.rank import Rank
from warmturn.transfer.reader import Reader
from warmturn.transfer.source import Source
from warmturn.transfer.tiers import PageCopier, block_bytes, packed_for_host, tables_in
from warmturn.transfer.vllm.borrower import MAX_BORROWINGS
from warmturn.transfer.vllm.steps import Moves, Orders, Progress, RequestLoad, SessionLoad
from warmturn.wire.kv import Tier
from warmturn.wire.transfer import Address, RankCard

log = logging.getLogger(__name__)


class RankSide:
    def __init__(
        self, terms: Terms, rank: Rank, listening: socket.socket, lender: Address, host_bytes: int = 0
    ) -> None:
        self.sources = [Source(terms, listening, rank=rank, lender=lender)]
        self._readers = {Tier.DEVICE: Reader(terms, rank)}
        if host_bytes:
            layout = rank.memory.layout
            require(host_bytes >= block_bytes(layout), "host_cache_bytes cannot hold one block")
            self._copier = PageCopier(rank.memory, packed_for_host(layout, host_bytes // block_bytes(layout)))
            host_rank = rank.with_memory(self._copier.host)
            host = listening.getsockname()[0]
            self.sources.append(Source(terms, listen(host, 0), rank=host_rank, lender=lender))
            self._readers[Tier.HOST] = Reader(terms, host_rank)
        self._move_threads = {tier: ThreadPoolExecutor(1, "kv-move") for tier in Tier}
        self._saves: dict[int, Future[int]] = {}
        self._takes: dict[int, Future[int]] = {}
        self._device_index = rank.memory.device_index
        self._threads = ThreadPoolExecutor(MAX_BORROWINGS, "kv-load")
        # By request: the figure that its bytes count for, and those bytes.
        self._loads: dict[str, tuple[str, Future[int]]] = {}
        self._barriers: deque[tuple[int, Any]] = deque()
        self._progress = Progress()

    @property
    def cards(self) -> list[RankCard]:
        return [source.card for source in self.sources]

    def close(self) -> None:
        for source in self.sources:
            source.close()
        for reader in self._readers.values():
            reader.close()
        for threads in (self._threads, *self._move_threads.values()):
            threads.shutdown(wait=False)

    def start(self, orders: Orders) -> None:
        for load in orders.loads:
            pull = self._threads.submit(self._load, load, Tier.DEVICE, self._mark_work_so_far())
            self._loads[load.request_id] = "pulled_bytes", pull
        for number, take in orders.takes.items():
            self._takes[number] = self._threads.submit(self._load, take, take.tier, self._mark_work_so_far())
        for request_id, moves in orders.restores.items():
            self._loads[request_id] = "restored_bytes", self._start_moves(Tier.DEVICE, moves)

    def finish(self, orders: Orders) -> None:
        """After the step's forward passes, a draft model's included."""
        for number, moves in orders.saves.items():
            self._saves[number] = self._start_moves(Tier.HOST, moves)
        if orders.barrier is not None:
            self._barriers.append((orders.barrier, self._mark_work_so_far()))

    def ended_loads(self) -> tuple[set[str], set[str]]:
        """All that have ended, and those of them that failed. Each is named once, even if its request is gone."""
        ended = {request_id for request_id, (_, load) in self._loads.items() if load.done()}
        failed = set()
        for request_id in ended:
            figure, load = self._loads.pop(request_id)
            try:
                self._progress.loaded_bytes[figure] += load.result()
            except Exception as error:
                log.warning("a pull failed, so its tokens will be computed: %s", error)
                failed.add(request_id)
        self._progress.failed_requests |= failed
        return ended, failed

    def progress(self) -> Progress | None:
        while self._barriers:
            barrier, earlier_work = self._barriers[0]
            if earlier_work is not None and not earlier_work.query():
                break
            self._barriers.popleft()
            self._progress.passed[barrier] += 1
        for number in [number for number, save in self._saves.items() if save.done()]:
            self._progress.saved[number] += 1
            if error := self._saves.pop(number).exception():
                log.warning("a copy to the host tier failed: %s", error)
                self._progress.failed_saves.add(number)
        for number in [number for number, take in self._takes.items() if take.done()]:
            self._note_take(number, self._takes.pop(number))
        progress = self._progress
        self._progress = Progress()
        is_empty = progress == self._progress
        return None if is_empty else progress

    def _note_take(self, number: int, take: Future[int]) -> None:
        self._progress.taken[number] += 1
        if error := take.exception():
            log.warning("a session could not be taken from a peer: %s", error)
            self._progress.failed_takes[number] = str(error) or type(error).__name__
        else:
            self._progress.loaded_bytes["pulled_bytes"] += take.result()

    def _start_moves(self, target: Tier, moves: Moves) -> Future[int]:
        return self._move_threads[target].submit(self._move, moves, self._mark_work_so_far())

    def _move(self, moves: Moves, earlier_work: Any) -> int:
        if earlier_work:
            earlier_work.synchronize()
        return sum(self._copier.carry_out(move, group) for group, move in moves.items())

    def _load(self, load: RequestLoad | SessionLoad, tier: Tier, earlier_work: Any) -> int:
        # A step that is still running may write to the blocks for their last owner.
        if earlier_work:
            earlier_work.synchronize()
        return self._readers[tier].read(load.ticket, tables_in(tier, load.tables), load.first_token).byte_count

    def _mark_work_so_far(self) -> Any:
        return None if self._device_index is None else torch.cuda.current_stream(self._device_index).record_event()
