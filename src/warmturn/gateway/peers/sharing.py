"""Between the routing cores and the reports. Each router has its own names for workers, so reports use an id."""

import time
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from warmturn.gateway.dialects.base import RemoteWorker
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.peers.journal import Journal
from warmturn.gateway.peers.messages import JournalEntry, Question, Report
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.routing.adoption import Standing, adopt
from warmturn.routing.load import total_of
from warmturn.routing.model import Prompt, State
from warmturn.routing.turn import Turn

_KEY_TYPE = np.dtype("<u8")

# This router's name for each worker, by its model and its id.
_NamesById = dict[tuple[str, str], str]


class Sharing:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._journal = Journal()
        registry.join_listeners.append(self._adopt_waiting)

    def note_served(self, pool: ModelPool, turn: Turn, now_s: float) -> None:
        """Once the routing core has finished with it."""
        conversation = turn.conversation
        home = pool.workers.get(conversation.home or "")
        if home is None or conversation.turns != turn.number:
            return
        prefill_worker = pool.workers.get(conversation.prefill_worker or "")
        entry = JournalEntry(
            model=pool.name,
            standing=Standing.after(turn),
            keys=turn.prompt.keys.astype(_KEY_TYPE).tobytes(),
            worker=_id_of(home),
            prefill_worker=_id_of(prefill_worker) if prefill_worker else None,
        )
        self._journal.note(entry, now_s, is_own=True)

    def report(self, question: Question, router_id: str, takes_turns: bool) -> Report:
        now_s = time.monotonic()
        pools = self._registry.pools
        for pool in pools:
            # A router that gets no turns would otherwise report its last live tokens for ever.
            pool.router.conversations.expire(now_s)
            self._note_moves(pool, now_s)
        page = self._journal.page(question.after, question.is_catching_up, now_s)
        loads = {_id_of(worker): pool.router.loads.own(name) for pool in pools for name, worker in pool.workers.items()}
        return Report(
            router_id=router_id,
            takes_turns=takes_turns,
            models=pools.servable(),
            seen_models=pools.expected.ages_s(),
            loads=loads,
            shares={pool.name: pool.gate.own_share(now_s) for pool in pools if pool.gate},
            entries=page.entries,
            through=page.through,
            has_more=page.has_more,
        )

    def take_news(self, report: Report) -> None:
        for model, age_s in report.seen_models.items():
            self._registry.pools.expected.note_seen([model], age_s)
        if not report.entries:
            return
        now_s = time.monotonic()
        names = self._names_by_id()
        for age_s, entry in report.entries:
            # Routers hear of a new worker at different moments, and a report is never sent twice.
            worker_ids = filter(None, (entry.worker, entry.prefill_worker))
            unmet = frozenset(worker_id for worker_id in worker_ids if (entry.model, worker_id) not in names)
            if self._journal.note(entry, now_s - age_s, is_own=False, unmet=unmet):
                self._adopt(entry, now_s - age_s, names)

    def take_loads(self, reports: Sequence[Report]) -> None:
        """Replaces the peers' loads and gate shares that were taken before."""
        now_s = time.monotonic()
        for pool in self._registry.pools:
            router = pool.router
            for name, worker in pool.workers.items():
                # One that is leaving this router waits for this router's turns alone.
                counted = reports if router.workers.states[name] is State.UP else ()
                worker_id = _id_of(worker)
                total = total_of(report.loads[worker_id] for report in counted if worker_id in report.loads)
                router.loads.set_peers_part(name, total, now_s)
            if pool.gate:
                pool.gate.set_peers([report.shares[pool.name] for report in reports if pool.name in report.shares])

    def _note_moves(self, pool: ModelPool, now_s: float) -> None:
        while pool.idle_moves.untold:
            conversation = pool.idle_moves.untold.popleft()
            entry = self._journal.own_entry(pool.name, conversation.name)
            if entry and (home := pool.workers.get(conversation.home or "")):
                self._journal.note(replace(entry, worker=_id_of(home)), now_s, is_own=True)

    def _adopt_waiting(self, worker: RemoteWorker) -> None:
        if waiting := self._journal.note_met(_id_of(worker)):
            names = self._names_by_id()
            for answered_s, entry in waiting:
                self._adopt(entry, answered_s, names)

    def _adopt(self, entry: JournalEntry, answered_s: float, names: _NamesById) -> None:
        pool = self._registry.pools.named(entry.model)
        home = names.get((entry.model, entry.worker))
        if pool is None or home is None:
            return
        prefill_worker = names.get((entry.model, entry.prefill_worker or ""))
        prompt = Prompt(np.frombuffer(entry.keys, _KEY_TYPE), entry.standing.prompt_tokens)
        conversation = adopt(pool.router, entry.standing, prompt, home, prefill_worker, answered_s)
        if conversation and pool.gate:
            pool.gate.note_adopted(conversation)

    def _names_by_id(self) -> _NamesById:
        return {(worker.card.id, _id_of(worker)): name for name, worker in self._registry.workers.items()}


def _id_of(worker: RemoteWorker) -> str:
    """The same at every router."""
    return worker.url if worker.rank is None else f"{worker.url} rank {worker.rank}"
