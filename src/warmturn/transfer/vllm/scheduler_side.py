"""The plug-in in vLLM's scheduler: what each request asks of it, and what it tells the ranks."""

import logging
import socket
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import msgspec

from warmturn.common.chains import KeyChain
from warmturn.common.network import ALL_ADDRESSES
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.source import Source
from warmturn.transfer.tiers import block_bytes
from warmturn.transfer.vllm.block_lender import BlockLender
from warmturn.transfer.vllm.borrower import Borrower, PendingPull
from warmturn.transfer.vllm.device_blocks import CacheBlock, DeviceBlocks
from warmturn.transfer.vllm.groups import CacheGroups, keys_of
from warmturn.transfer.vllm.host_blocks import HostBlocks
from warmturn.transfer.vllm.steps import Orders, Progress
from warmturn.transfer.vllm.taker import Taker
from warmturn.wire.kv import KvTransferParams, SessionTurn
from warmturn.wire.transfer import RankCard

log = logging.getLogger(__name__)

_EXPIRY_INTERVAL_S = 1.0


@dataclass(frozen=True)
class SchedulerParts:
    """What the plug-in takes from vLLM's scheduler."""

    groups: CacheGroups
    pool: Any
    wake: Callable[[], None]
    skips_cache: Callable[[Any], bool]
    # A step may still write to a block that no request has any more.
    writes_late: bool
    cache_block: CacheBlock
    # The address at which other machines reach this one.
    get_ip: Callable[[], str]


class SchedulerSide:
    def __init__(
        self,
        terms: Terms,
        listening: socket.socket,
        rank_cards: Sequence[Sequence[RankCard]],
        scheduler: SchedulerParts,
    ) -> None:
        """Each rank has a card for its device, and then one for its host tier if there is one."""
        cards = [each[0] for each in rank_cards]
        host_cards = [card for each in rank_cards for card in each[1:]]
        host_pages = min((card.layout.region_bytes[0] // block_bytes(card.layout) for card in host_cards), default=0)
        groups = scheduler.groups
        self._groups = groups
        self.device = DeviceBlocks(scheduler.pool, groups, scheduler.cache_block)
        self.host = HostBlocks(groups, host_pages, len(cards))
        self.borrower = Borrower(terms, groups, [card.layout for card in cards])
        self.lender = BlockLender(
            groups,
            self.device,
            self.host,
            rank_count=len(cards),
            wake=scheduler.wake,
            writes_late=scheduler.writes_late,
            hold_s=terms.lease_s,
        )
        self.taker = Taker(terms, groups, self.device, self.host, self.lender.sessions, len(cards))
        # The request that was last offered tokens from the host: its keys up to there, and its first missing token.
        self._host_offer: tuple[str, KeyChain, int] | None = None
        self._skips_cache = scheduler.skips_cache
        self._loaded_bytes: Counter[str] = Counter()
        self._source = Source(
            terms, listening, lend=self.lender.lend, cards=[*cards, *host_cards], find=self.lender.find
        )
        bound_host = self._source.address[0]
        # Our router fills in the host itself, but other proxies relay a ticket as it is.
        self._named_host = scheduler.get_ip() if bound_host in ALL_ADDRESSES else bound_host
        self._closed = threading.Event()
        threading.Thread(target=self._expire_holds, name="kv-holds", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.borrower.close()
        self.taker.close()
        self._source.close()

    def figures(self) -> dict[str, int]:
        return {
            "pulled_bytes": self._loaded_bytes["pulled_bytes"],
            "restored_bytes": self._loaded_bytes["restored_bytes"],
            "failed_pulls": self.borrower.failed_pulls,
            "dropped_blocks": self.lender.dropped_blocks,
            "restored_blocks": self.host.restored_blocks,
            "dropped_host_blocks": self.lender.dropped_host_blocks,
            "host_capacity_tokens": self.host.capacity_tokens,
            "pinned_blocks": self.lender.pinned_blocks,
        }

    def note_arrival(self, request: Any) -> None:
        params = _params_of(request)
        self.device.note_hashes(request.block_hashes)
        if session := _session_of(request, params):
            self.lender.sessions.note_arrival(session)
            self.host.tier.sessions.note_arrival(session)
        if params.take and params.remote_host and params.remote_port:
            self.taker.begin(request.request_id, params.take, (params.remote_host, params.remote_port))
        elif params.remote_host and params.remote_port:
            keys = self._reusable_keys(request)
            pull = PendingPull(
                source=(params.remote_host, params.remote_port),
                keys=keys.tobytes(),
                tokens=self._groups.tokens_of(keys),
                hold_id=params.remote_request_id if params.do_remote_prefill else None,
                drop=session if params.drop_source else None,
            )
            self.borrower.add(request.request_id, pull)

    def offered_tokens(self, request: Any, cached_tokens: int) -> int | None:
        """Beyond those on the device, from a peer or the host tier, whichever has more. None until that is known."""
        if self.taker.holds_back(request.request_id):
            return None
        pulled_tokens = self.borrower.offered_tokens(request.request_id, cached_tokens)
        self._host_offer = None
        if pulled_tokens is None or not self.host.capacity_tokens or not self.host.may_restore:
            return pulled_tokens
        keys = self.host.match(self._reusable_keys(request))
        restored_tokens = self._groups.tokens_of(keys) - cached_tokens
        if restored_tokens < max(pulled_tokens, 1):
            return pulled_tokens
        self._host_offer = request.request_id, keys, cached_tokens
        return restored_tokens

    def allocated(self, request_id: str, block_ids: Sequence[Sequence[int]], offered_tokens: int) -> None:
        if offered_tokens and self._host_offer and self._host_offer[0] == request_id:
            _, keys, first_token = self._host_offer
            wanted = self._groups.tables(block_ids, range(first_token, self._groups.tokens_of(keys)))
            self.host.restore(request_id, keys, wanted)
            offered_tokens = 0
        self.borrower.allocated(request_id, block_ids, offered_tokens)

    def note_end(self, request: Any, block_ids: Sequence[Sequence[int]], has_answered: bool) -> dict[str, Any] | None:
        """Returns the ticket, if the request's blocks are now held for a reader, or else the outcome of its take."""
        params = _params_of(request)
        session = _session_of(request, params)
        self.borrower.forget(request.request_id)
        self.device.note_hashes(request.block_hashes)
        computed_tokens = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
        keys = keys_of(request.block_hashes[: computed_tokens // self._groups.key_tokens])
        self.lender.sessions.note_end(session, keys)
        ticket = None
        # A request that was aborted may count tokens as computed that had yet to arrive.
        if params.do_remote_decode and has_answered:
            ticket = self._hold(params.transfer_id or uuid.uuid4().hex, keys, block_ids, request.num_prompt_tokens)
        if self.host.capacity_tokens and has_answered:
            self.lender.save(keys, session)
        for retired in params.retire:
            self.lender.drop(retired)
        taken = self.taker.outcome_for(request.request_id)
        return ticket or (dict(msgspec.to_builtins(taken)) if taken else None)

    def orders(self) -> Orders:
        return replace(
            self.host.new_orders(),
            loads=self.borrower.new_loads(),
            takes=self.taker.new_loads(),
            barrier=self.lender.answer_calls(),
        )

    def note_step(self, progress: Progress, loaded_requests: set[str]) -> None:
        self._loaded_bytes += progress.loaded_bytes
        self.lender.note_barriers(progress.passed)
        self.borrower.note_loads(progress.failed_requests, loaded_requests)
        self.host.note_step(progress, loaded_requests)
        self.taker.note_step(progress)

    def _hold(
        self, hold_id: str, keys: KeyChain, block_ids: Sequence[Sequence[int]], prompt_tokens: int
    ) -> dict[str, Any]:
        self.lender.hold(hold_id, self._groups.keys_within(keys, prompt_tokens - 1), set(chain(*block_ids)))
        ticket = KvTransferParams(
            do_remote_prefill=True,
            remote_request_id=hold_id,
            remote_host=self._named_host,
            remote_port=self._source.address[1],
            remote_num_tokens=prompt_tokens,
        )
        return dict(msgspec.to_builtins(ticket))

    def _reusable_keys(self, request: Any) -> KeyChain:
        # The last token is always computed, for its logits.
        tokens = 0 if self._skips_cache(request) else request.num_tokens - 1
        return self._groups.keys_within(keys_of(request.block_hashes), tokens)

    def _expire_holds(self) -> None:
        while not self._closed.wait(_EXPIRY_INTERVAL_S):
            self.lender.expire_holds()


def _params_of(request: Any) -> KvTransferParams:
    try:
        return msgspec.convert(request.kv_transfer_params or {}, KvTransferParams)
    except msgspec.ValidationError as error:
        # An exception here would end the engine.
        log.warning("a request's kv_transfer_params are ignored: %s", error)
        return KvTransferParams()


def _session_of(request: Any, params: KvTransferParams) -> SessionTurn | None:
    return params.session or (SessionTurn(request.session_id, 0) if request.session_id else None)
