"""One base model's workers, with the routing core and the gate that they share."""

import dataclasses
import logging
from collections import deque
from itertools import combinations, product

from msgspec.structs import replace

from warmturn.common.errors import UsageError
from warmturn.gateway.dialects.base import RemoteWorker
from warmturn.gateway.prompts import TokenEstimator
from warmturn.routing.config import Mechanism, RouterConfig
from warmturn.routing.conversation import Conversation
from warmturn.routing.gate import Gate
from warmturn.routing.idle_moves import IdleMove, IdleMoves
from warmturn.routing.model import KvFormat, Role, State, WorkerSpec, without_decode_prefill
from warmturn.routing.router import Router
from warmturn.routing.workers import Needs, NoRoute
from warmturn.wire.info import ModelCard
from warmturn.wire.kv import Taken

log = logging.getLogger(__name__)

_MAX_UNTOLD_MOVES = 1024


class NotedMoves(IdleMoves):
    """It keeps the conversations that it has moved, for other routers to be told of."""

    def __init__(self, router: Router) -> None:
        super().__init__(router)
        self.untold: deque[Conversation] = deque(maxlen=_MAX_UNTOLD_MOVES)

    def finish(self, move: IdleMove, taken: Taken, now_s: float) -> None:
        super().finish(move, taken, now_s)
        if move.conversation.home == move.target:
            self.untold.append(move.conversation)


class ModelPool:
    def __init__(self, name: str, config: RouterConfig, probe_interval_s: float) -> None:
        self.name = name
        self.router = Router([], config, probe_interval_s)
        self.gate = Gate(self.router) if config.has_gate else None
        self.idle_moves = NotedMoves(self.router)
        self.estimator = TokenEstimator()
        self.workers: dict[str, RemoteWorker] = {}
        # What `refresh` gathers from all its workers, up or not. `names` has other names and adapters too.
        self.names: frozenset[str] = frozenset([name])
        self.adapters: frozenset[str] = frozenset()
        self.shows_billing_line = False
        self.takes_any_name = False
        self.passthrough_count = 0
        # Formats that the user has paired with another, each with that one.
        self._paired_formats: dict[KvFormat, KvFormat] = {}
        self._explained: list[str] = []
        self._has_explained_cold_leaving = False

    @property
    def can_serve(self) -> bool:
        try:
            self.router.workers.eligible(Needs())
        except NoRoute:
            return False
        return True

    def cards(self) -> list[ModelCard]:
        """The base model first, then its other names and every worker's adapters."""
        states = self.router.workers.states
        live = [worker for name, worker in self.workers.items() if states[name] is not State.DOWN]
        workers = live or list(self.workers.values())
        shortest = min(filter(None, (worker.card.max_model_len for worker in workers)), default=None)
        cards: dict[str, ModelCard] = {}
        for worker in workers:
            for card in (worker.card, *worker.other_cards):
                cards.setdefault(card.id, replace(card, max_model_len=shortest, warmturn_last_flush=None))
        return list(cards.values())

    def refresh(self) -> None:
        workers = self.workers.values()
        self.names = frozenset([self.name]).union(*(worker.names for worker in workers))
        self.adapters = frozenset(name for worker in workers for name in worker.spec.adapters)
        self.shows_billing_line = any(worker.dialect.shows_billing_line for worker in workers)
        self.takes_any_name = any(worker.dialect.takes_any_model_name for worker in workers)

    def explain_limits(self) -> None:
        """Logs what these workers cannot do together. Each limit is logged when it begins to hold."""
        limits = self._decode_limits() + self._kv_format_limits()
        for limit in limits:
            if limit not in self._explained:
                log.warning("%s: %s", self.name, limit)
        self._explained = limits

    def routed_spec(self, worker: RemoteWorker) -> WorkerSpec:
        spec = worker.spec
        return dataclasses.replace(spec, kv_format=self._paired_formats.get(spec.kv_format, spec.kv_format))

    def pair_as_named(self) -> None:
        """For a fleet as it is first named. With no pair that looks alike, the difference is no rollout.

        vLLM and SGLang show only stand-ins for their KV, such as a path. So the user may know better.
        """
        for prefill, decode in self._pairs_if_none_fits():
            is_same_engine = prefill.kv_format.engine == decode.kv_format.engine
            is_same_connector = prefill.kv_format.connector == decode.kv_format.connector
            is_new = decode.kv_format not in self._paired_formats
            if is_new and is_same_engine and is_same_connector and prefill.kv_format.engine in ("vllm", "sglang"):
                self._paired_formats[decode.kv_format] = prefill.kv_format
                message = "%s: %s hands off to %s as the flags ask, although they differ in %s"
                log.warning(message, self.name, prefill.name, decode.name, _differences(prefill, decode))
        for worker in self.workers.values():
            if worker.spec.kv_format in self._paired_formats:
                self.router.update_worker(self.routed_spec(worker))

    def require_some_handoff(self) -> None:
        if pairs := self._pairs_if_none_fits():
            raise UsageError(f"no prefill worker of {self.name} can hand off: {_mismatch(*pairs[0])}")

    def explain_cold_leaving(self) -> None:
        """Logs, once, why a worker that leaves cannot hand its sessions over."""
        if self._has_explained_cold_leaving:
            return
        self._has_explained_cold_leaving = True
        if self.router.config.mechanism is Mechanism.PD_COLO:
            cause = "pd-colo moves no KV"
        else:
            cause = "only built-in workers and vLLM with our plug-in can hand sessions over"
        log.warning("%s: a worker that leaves takes its sessions' caches with it, since %s", self.name, cause)

    def _pairs_if_none_fits(self) -> list[tuple[WorkerSpec, WorkerSpec]]:
        """Each prefill worker with each answering one."""
        workers = self.router.workers
        prefill_workers = [spec for spec in workers.specs.values() if workers.only_prefills(spec)]
        answering = [spec for spec in workers.specs.values() if not workers.only_prefills(spec)]
        pairs = list(product(prefill_workers, answering))
        return [] if any(first.shares_kv_format(second) for first, second in pairs) else pairs

    def _kv_format_limits(self) -> list[str]:
        if self.router.config.mechanism is Mechanism.PD_COLO:
            return []
        examples: dict[KvFormat, WorkerSpec] = {}
        for spec in self.router.workers.specs.values():
            if spec.role is not Role.DIRECT or spec.capabilities.pulls:
                examples.setdefault(spec.kv_format, spec)
        pairs = combinations(examples.values(), 2)
        return [_mismatch(first, second) for first, second in pairs if not first.shares_kv_format(second)]

    def _decode_limits(self) -> list[str]:
        specs = [worker.spec for worker in self.workers.values()]
        unable = [spec for spec in specs if spec.role is Role.DECODE and not spec.serves_alone]
        if self.router.config.mechanism is not Mechanism.KVCACHE_CENTRIC or not unable:
            return []
        limits = [f"these {without_decode_prefill(any(spec.serves_alone for spec in specs))}"]
        if any(spec.capacity_tokens == 0 for spec in unable):
            limits.append("without --disaggregation-decode-enable-radix-cache they are sent each whole prompt again")
        return limits


def _differences(first: WorkerSpec, second: WorkerSpec) -> str:
    return " and ".join(first.kv_format.differences(second.kv_format))


def _mismatch(first: WorkerSpec, second: WorkerSpec) -> str:
    return f"{first.name} and {second.name} cannot exchange KV, since they differ in {_differences(first, second)}"
