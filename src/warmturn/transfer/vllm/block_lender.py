"""Hold, lend and drop on vLLM's own prefix cache, and on our host tier behind it.

Its block pool has no lock, so peers' calls wait in a queue for the scheduler's thread.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count

from warmturn.common.chains import KeyChain, shared_length
from warmturn.engine.holds import HOLD_S, Holds
from warmturn.transfer.plan.tables import Tables, unpack_array
from warmturn.transfer.protocol.lender import Loan
from warmturn.transfer.tiers import tables_in
from warmturn.transfer.vllm.device_blocks import DeviceBlocks, Prefix
from warmturn.transfer.vllm.groups import KEY_DTYPE, CacheGroups
from warmturn.transfer.vllm.host_blocks import HostBlocks
from warmturn.transfer.vllm.sessions import SessionPrefixes
from warmturn.wire.kv import SessionTurn, Tier
from warmturn.wire.transfer import Found


@dataclass(frozen=True)
class _Pinned:
    keys: KeyChain
    tables: Tables
    unpin: Callable[[], None]
    # vLLM names a block when it is scheduled, and not when it has been written.
    is_written: bool

    @property
    def block_count(self) -> int:
        return sum(len(table.pages) for table in self.tables.values())


class BlockLender:
    """`lend` and `find` are for the listener's threads, and the rest for the scheduler's.

    `wake` makes an idle engine step. With `writes_late`, a step may still write to a block that no request has
    any more.
    """

    def __init__(
        self,
        groups: CacheGroups,
        device: DeviceBlocks,
        host: HostBlocks,
        *,
        rank_count: int,
        wake: Callable[[], None],
        writes_late: bool,
        hold_s: float = HOLD_S,
    ) -> None:
        self.pinned_blocks = 0
        self.dropped_blocks = 0
        self.dropped_host_blocks = 0
        most_tokens = max(device.block_count * groups.unit_tokens, host.capacity_tokens)
        self.sessions = SessionPrefixes(most_tokens // groups.key_tokens)
        self._groups = groups
        self._device = device
        self._host = host
        self._rank_count = rank_count
        self._wake = wake
        self._writes_late = writes_late
        self._calls: deque[Callable[[], None]] = deque()
        self._holds: Holds[_Pinned] = Holds(hold_s, self._give_back)
        self._holds_lock = threading.Lock()
        self._unwritten: list[tuple[Future[_Pinned], _Pinned]] = []
        self._behind_barriers: dict[int, list[tuple[Future[_Pinned], _Pinned]]] = {}
        self._passed: Counter[int] = Counter()
        self._barrier_numbers = count()

    @property
    def has_work(self) -> bool:
        return bool(self._calls or self._behind_barriers)

    def lend(self, packed_keys: bytes, hold_id: str | None) -> Loan:
        keys = unpack_array(packed_keys, KEY_DTYPE)
        with self._holds_lock:
            held = self._holds.take(hold_id) if hold_id else None
        # A hand-off has its blocks ready, and so does not wait for the step that is running.
        if held and held.is_written and shared_length(held.keys, keys) == len(held.keys):
            pinned = held
        else:
            match = Future[_Pinned]()
            self._post(partial(self._offer, keys, match))
            if held:
                self._give_back(held)
            pinned = match.result()
        return Loan(self._groups.tokens_of(pinned.keys), pinned.tables, partial(self._give_back, pinned))

    def find(self, session_id: str) -> Found:
        answer = Future[KeyChain]()
        self._post(lambda: answer.set_result(self.sessions.keys_of(session_id)))
        keys = answer.result()
        return Found(keys.tobytes(), [len(keys)] if len(keys) else [])

    def hold(self, hold_id: str, keys: KeyChain, written_ids: Collection[int]) -> None:
        pinned = self._pin_on_device(self._device.match(keys), written_ids)
        with self._holds_lock:
            self._holds.grant(hold_id, pinned, time.monotonic())

    def save(self, keys: KeyChain, session: SessionTurn | None) -> None:
        prefix = self._device.match(keys)
        if len(prefix.keys):
            pinned = self._pin_on_device(prefix)
            self._host.save(prefix, session, lambda is_dropped: self._unpin(pinned, session if is_dropped else None))

    def drop(self, session: SessionTurn) -> None:
        self.dropped_host_blocks += self._host.tier.drop(session)
        # A save that is running has these blocks pinned. It calls `drop` again when it ends.
        if not self._host.tier.is_saving(session.session_id):
            self.dropped_blocks += self._device.evict(self.sessions.drop(session))

    def expire_holds(self) -> None:
        """From any thread."""
        with self._holds_lock:
            self._holds.expire(time.monotonic())

    def answer_calls(self) -> int | None:
        """Returns a barrier, if a match has to wait until the ranks have computed all that is scheduled."""
        for _ in range(len(self._calls)):
            self._calls.popleft()()
        if not self._unwritten:
            return None
        barrier = next(self._barrier_numbers)
        self._behind_barriers[barrier] = self._unwritten
        self._unwritten = []
        return barrier

    def note_barriers(self, passed: Counter[int]) -> None:
        self._passed += passed
        for barrier in [barrier for barrier, ranks in self._passed.items() if ranks == self._rank_count]:
            del self._passed[barrier]
            for match, pinned in self._behind_barriers.pop(barrier):
                match.set_result(pinned)

    def _post(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        self._wake()

    def _give_back(self, pinned: _Pinned, drop: SessionTurn | None = None) -> None:
        self._post(partial(self._unpin, pinned, drop))

    def _offer(self, keys: KeyChain, match: Future[_Pinned]) -> None:
        """From the tier that has more."""
        prefix = self._device.match(keys)
        host_keys = self._host.match(keys)
        pinned = self._pin_on_host(host_keys) if len(host_keys) > len(prefix.keys) else self._pin_on_device(prefix)
        if pinned.is_written:
            match.set_result(pinned)
        else:
            self._unwritten.append((match, pinned))

    def _pin_on_device(self, prefix: Prefix, written_ids: Collection[int] = ()) -> _Pinned:
        is_settled = all(block.ref_cnt == 0 or block.block_id in written_ids for block in prefix.blocks)
        self._device.pin(prefix)
        unpin = partial(self._device.unpin, prefix)
        return self._counted(_Pinned(prefix.keys, prefix.tables, unpin, is_settled and not self._writes_late))

    def _pin_on_host(self, keys: KeyChain) -> _Pinned:
        tables, unpin = self._host.pin(keys)
        return self._counted(_Pinned(keys, tables_in(Tier.HOST, tables), unpin, is_written=True))

    def _counted(self, pinned: _Pinned) -> _Pinned:
        self.pinned_blocks += pinned.block_count
        return pinned

    def _unpin(self, pinned: _Pinned, drop: SessionTurn | None) -> None:
        pinned.unpin()
        self.pinned_blocks -= pinned.block_count
        if drop:
            self.drop(drop)
