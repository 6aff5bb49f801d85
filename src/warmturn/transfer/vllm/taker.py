"""Taking a session from a peer between its turns: into the host tier, or else into vLLM's prefix cache.

The order comes with a one-token request, which waits for the outcome and carries that back.
"""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

from warmturn.common.chains import KeyChain
from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.tables import unpack_array
from warmturn.transfer.protocol.finding import find_session
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.protocol.lease import Lease
from warmturn.transfer.vllm.device_blocks import DeviceBlocks
from warmturn.transfer.vllm.groups import KEY_DTYPE, CacheGroups
from warmturn.transfer.vllm.host_blocks import HostBlocks
from warmturn.transfer.vllm.sessions import SessionPrefixes
from warmturn.transfer.vllm.steps import Landing, Progress, SessionLoad
from warmturn.wire.kv import SessionTurn, Taken
from warmturn.wire.transfer import Address

log = logging.getLogger(__name__)

_THREADS = 8


@dataclass(frozen=True)
class _Leased:
    lease: Lease
    # As far as the source has them.
    keys: KeyChain


@dataclass(eq=False)
class _Take:
    request_id: str
    session: SessionTurn
    leased: Future[_Leased]
    # Once it has its blocks.
    end_load: Callable[[bool], None] | None = None


class Taker:
    """Only the scheduler's thread calls it."""

    def __init__(
        self,
        terms: Terms,
        groups: CacheGroups,
        device: DeviceBlocks,
        host: HostBlocks,
        sessions: SessionPrefixes,
        rank_count: int,
    ) -> None:
        self._terms = terms
        self._groups = groups
        self._device = device
        self._host = host
        self._sessions = sessions
        self._rank_count = rank_count
        self._threads = ThreadPoolExecutor(_THREADS, "kv-take")
        self._takes: dict[int, _Take] = {}
        self._numbers = count()
        # By the request that waits for it. None until it is known.
        self._outcomes: dict[str, Taken | None] = {}
        self._progress = Progress()

    @property
    def has_work(self) -> bool:
        return bool(self._takes)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def begin(self, request_id: str, session: SessionTurn, source: Address) -> None:
        self._outcomes[request_id] = None
        leased = self._threads.submit(self._lease, source, session.session_id)
        self._takes[next(self._numbers)] = _Take(request_id, session, leased)

    def holds_back(self, request_id: str) -> bool:
        return request_id in self._outcomes and self._outcomes[request_id] is None

    def outcome_for(self, request_id: str) -> Taken | None:
        """At the request's end. If it was given up, the take still goes on to its own."""
        return self._outcomes.pop(request_id, None)

    def new_loads(self) -> dict[int, SessionLoad]:
        ready = [number for number, take in self._takes.items() if not take.end_load and take.leased.done()]
        return {number: load for number in ready if (load := self._begin_load(number))}

    def note_step(self, progress: Progress) -> None:
        so_far = self._progress.aggregate(Progress(taken=Counter(progress.taken), failed_takes=progress.failed_takes))
        for number in [number for number, ranks in so_far.taken.items() if ranks == self._rank_count]:
            del so_far.taken[number]
            self._end_load(number, so_far.failed_takes.pop(number, None))

    def _lease(self, source: Address, session_id: str) -> _Leased:
        keys = unpack_array(find_session(self._terms, source, session_id).keys, KEY_DTYPE)
        lease = Lease(self._terms, source, keys.tobytes())
        offered_keys = self._groups.keys_within(keys, lease.ticket.end_token)
        if self._groups.tokens_of(offered_keys) != lease.ticket.end_token:
            lease.close()
            raise TransferError(f"the source offers {lease.ticket.end_token} tokens, where no hit could end")
        return _Leased(lease, offered_keys)

    def _begin_load(self, number: int) -> SessionLoad | None:
        take = self._takes[number]
        if error := take.leased.exception():
            log.warning("a session could not be taken from a peer: %s", error)
            self._end(number, Taken(0, error=str(error)))
            return None
        leased = take.leased.result()
        landing = self._set_aside(take.session, leased.keys)
        if landing is None:
            self._end(number, Taken(0, has_room=False))
            return None
        take.end_load = landing.end
        if landing.first_token == leased.lease.ticket.end_token:
            self._end_load(number, error=None)
            return None
        return SessionLoad(leased.lease.ticket, landing.tables, landing.first_token, landing.tier)

    def _set_aside(self, session: SessionTurn, keys: KeyChain) -> Landing | None:
        if self._host.capacity_tokens and self._host.may_restore:
            return self._host.set_aside(session, keys)
        return self._device.set_aside(session, keys)

    def _end_load(self, number: int, error: str | None) -> None:
        take = self._takes[number]
        assert take.end_load is not None
        take.end_load(error is None)
        keys = take.leased.result().keys
        if error is None and len(keys):
            self._sessions.adopt(take.session, keys)
        self._end(number, Taken(0 if error else self._groups.tokens_of(keys), error=error))

    def _end(self, number: int, outcome: Taken) -> None:
        take = self._takes.pop(number)
        if not take.leased.exception():
            self._threads.submit(take.leased.result().lease.close)
        if take.request_id in self._outcomes:
            self._outcomes[take.request_id] = outcome
