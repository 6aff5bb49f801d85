"""The scheduler's side of a pull. It takes the lease, has the ranks read under it, and releases it when all have."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.cover import cover
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.protocol.lease import Lease, Ticket
from warmturn.transfer.protocol.peers import Peers
from warmturn.transfer.vllm.groups import CacheGroups
from warmturn.transfer.vllm.steps import RequestLoad
from warmturn.wire.kv import SessionTurn
from warmturn.wire.layouts import Layout
from warmturn.wire.transfer import Address

log = logging.getLogger(__name__)

# A borrowing takes two threads. Beyond this many, a request asks its source only when another borrowing has ended.
MAX_BORROWINGS = 256


@dataclass(frozen=True)
class PendingPull:
    source: Address
    keys: bytes
    # What the keys stand for.
    tokens: int
    hold_id: str | None
    drop: SessionTurn | None
    # Two full workers that wait for blocks which each has lent to the other would wait for ever. So a lease that
    # finds no blocks in time is given up. This is how many leases the pull may still take.
    attempts: int = 2


class _Borrowing:
    def __init__(self, terms: Terms, pull: PendingPull, check: Callable[[Ticket], None]) -> None:
        self.pull = pull
        self._check = check
        self.ticket: Ticket | None = None
        self.first_token = 0
        self.is_asking = True
        self.is_loading = False
        self.has_lapsed = False
        self._has_succeeded = False
        self._ended = threading.Event()
        threading.Thread(target=self._keep_lease, args=(terms,), name="kv-borrower", daemon=True).start()

    def end(self, has_succeeded: bool) -> None:
        self._has_succeeded = has_succeeded
        self._ended.set()

    def _keep_lease(self, terms: Terms) -> None:
        try:
            with Lease(terms, self.pull.source, self.pull.keys, self.pull.hold_id) as lease:
                self._check(lease.ticket)
                self.ticket = lease.ticket
                self.is_asking = False
                while not self._ended.wait(terms.lease_s):
                    # If a load begins just now, it finds the lease gone and fails.
                    if not self.is_loading:
                        log.info("a pull found no free blocks in %g s, so its lease is given up", terms.lease_s)
                        self.has_lapsed = True
                        return
                lease.release(self.pull.drop if self._has_succeeded else None)
        except TransferError as error:
            log.warning("a lease on a peer's KV failed: %s", error)
        finally:
            self.is_asking = False


class Borrower:
    """Only the scheduler's thread calls it."""

    def __init__(self, terms: Terms, groups: CacheGroups, layouts: Sequence[Layout]) -> None:
        self.failed_pulls = 0
        self._terms = terms
        self._layouts = layouts
        self._peers = Peers(terms)
        self._groups = groups
        self._unasked: dict[str, PendingPull] = {}
        self._borrowings: dict[str, _Borrowing] = {}
        self._loads: list[RequestLoad] = []
        self._failed_requests: set[str] = set()

    def close(self) -> None:
        self._peers.close()

    def add(self, request_id: str, pull: PendingPull) -> None:
        # Half of the places stay free for requests at the head of the queue.
        if len(self._borrowings) < MAX_BORROWINGS // 2:
            self._borrowings[request_id] = self._borrow(pull)
        else:
            self._unasked[request_id] = pull

    def offered_tokens(self, request_id: str, cached_tokens: int) -> int | None:
        """How many more than are cached here. None until the source has answered."""
        borrowing = self._borrowings.get(request_id)
        if borrowing and borrowing.has_lapsed and borrowing.pull.attempts > 1:
            del self._borrowings[request_id]
            self._unasked[request_id] = replace(borrowing.pull, hold_id=None, attempts=borrowing.pull.attempts - 1)
        if request_id in self._unasked:
            if len(self._borrowings) < MAX_BORROWINGS:
                self._borrowings[request_id] = self._borrow(self._unasked.pop(request_id))
            return None
        if borrowing is None:
            return 0
        if borrowing.is_asking:
            return None
        borrowing.first_token = cached_tokens
        ticket = borrowing.ticket
        sound_ends = range(0, borrowing.pull.tokens + 1, self._groups.unit_tokens)
        if ticket is None or ticket.end_token not in sound_ends or borrowing.has_lapsed:
            self._end(request_id, has_succeeded=False)
            return 0
        return max(0, ticket.end_token - cached_tokens)

    def allocated(self, request_id: str, block_ids: Sequence[Sequence[int]], offered_tokens: int) -> None:
        borrowing = self._borrowings.get(request_id)
        if borrowing is None or borrowing.is_loading:
            return
        if not offered_tokens:
            self._end(request_id, has_succeeded=True)
            return
        assert borrowing.ticket is not None
        borrowing.is_loading = True
        tables = self._groups.tables(block_ids, range(borrowing.first_token, borrowing.ticket.end_token))
        self._loads.append(RequestLoad(request_id, borrowing.ticket, tables, borrowing.first_token))

    def new_loads(self) -> list[RequestLoad]:
        loads = self._loads
        self._loads = []
        return loads

    def note_loads(self, failed_on_a_rank: set[str], ended_on_all: set[str]) -> None:
        self._failed_requests |= failed_on_a_rank
        for request_id in ended_on_all & self._borrowings.keys():
            self._end(request_id, has_succeeded=request_id not in self._failed_requests)
        self._failed_requests -= ended_on_all

    def forget(self, request_id: str) -> None:
        """A load that has begun goes on to its end, and vLLM keeps the blocks until then."""
        if (pull := self._unasked.pop(request_id, None)) and pull.hold_id:
            # Only an ask ends the source's hold.
            self._borrow(replace(pull, keys=b"")).end(has_succeeded=False)
        if (borrowing := self._borrowings.get(request_id)) and borrowing.is_loading:
            # vLLM will not cache what arrives, so the source keeps its copy.
            borrowing.pull = replace(borrowing.pull, drop=None)
        elif borrowing:
            self._borrowings.pop(request_id).end(has_succeeded=False)

    def _borrow(self, pull: PendingPull) -> _Borrowing:
        return _Borrowing(self._terms, pull, self._require_sliceable)

    def _require_sliceable(self, ticket: Ticket) -> None:
        """Before any block is set aside. Each start of a source is asked for its layouts once."""
        peer = self._peers.get(ticket.source, ticket.offer.epoch)
        theirs = tuple(peer.layouts[rank] for rank in peer.ranks_with(ticket.offer.tables))
        for layout in self._layouts:
            cover(theirs, layout, replica=0)

    def _end(self, request_id: str, has_succeeded: bool) -> None:
        self._borrowings.pop(request_id).end(has_succeeded)
        if not has_succeeded:
            self.failed_pulls += 1
