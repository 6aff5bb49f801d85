"""The workers that a router knows, and the filters that leave those which may have a turn."""

from collections.abc import Callable
from enum import Enum

from msgspec import Struct

from warmturn.routing.config import Mechanism
from warmturn.routing.model import KvFormat, Role, State, WorkerSpec

_MAX_CACHED_FILTERINGS = 256


class Exclusion(Enum):
    """The filter that left no worker."""

    DOWN = "no worker that could answer is up"
    TRIED = "every worker that could answer has been tried"
    ADAPTER = "no worker that has this adapter is up"
    STORED_RESPONSE = "the worker that has the previous response is not up"
    TARGET = "the target worker is not up"
    ONE_WORKER = "stored and background responses need a worker that does both phases, and none is up"
    NO_PREFILL_WORKER = "no prefill worker is up that could hand off, and this engine's decode workers cannot prefill"


class NoRoute(Exception):
    def __init__(self, exclusion: Exclusion) -> None:
        super().__init__(exclusion.value)
        self.exclusion = exclusion


class Needs(Struct, frozen=True, kw_only=True, gc=False):
    """What a turn asks of its workers."""

    adapter: str | None = None
    # It refers to a stored response or runs in the background, which no two workers can share.
    needs_one_worker: bool = False
    # Where its stored response is.
    stored_on: str | None = None
    # The worker that the client has chosen to answer.
    target: str | None = None
    is_one_sequence: bool = True


NO_NEEDS = Needs()


class Eligible:
    """The workers that may have a turn, with what every turn asks about them all."""

    def __init__(
        self, prefill_workers: list[WorkerSpec], answering: list[WorkerSpec], sources: list[WorkerSpec]
    ) -> None:
        self.prefill_workers = prefill_workers
        self.answering = answering
        self.all_pull = all(spec.capabilities.pulls for spec in answering)
        self.all_drop = all(spec.capabilities.drops for spec in answering)
        self.all_serve_alone = all(spec.serves_alone for spec in answering)
        # The workers that the turn may pull from, although they may not be allowed to answer it.
        self.sources = sources
        # True in a rollout to other weights. A route must then be made from its answering worker's partners.
        self.has_mixed_kv = len({spec.kv_format for spec in (*prefill_workers, *answering, *sources)}) > 1
        self._partners: dict[KvFormat, Eligible] = {}

    def partners_of(self, worker: WorkerSpec) -> "Eligible":
        """Returns the eligible workers that can exchange KV with this one."""
        if worker.kv_format not in self._partners:
            self._partners[worker.kv_format] = Eligible(
                prefill_workers=list(filter(worker.shares_kv_format, self.prefill_workers)),
                answering=list(filter(worker.shares_kv_format, self.answering)),
                sources=list(filter(worker.shares_kv_format, self.sources)),
            )
        return self._partners[worker.kv_format]


class Workers:
    def __init__(self, mechanism: Mechanism) -> None:
        self.specs: dict[str, WorkerSpec] = {}
        self.states: dict[str, State] = {}
        self.has_prefill_workers = False
        self._has_prefill_role = mechanism is not Mechanism.PD_COLO
        self._filterings: dict[tuple[Needs, frozenset[str], frozenset[str]], Eligible] = {}

    def add(self, spec: WorkerSpec) -> None:
        """Adds a worker, or replaces its spec and keeps its state."""
        self.specs[spec.name] = spec
        self.states.setdefault(spec.name, State.UP)
        self._note_change()

    def remove(self, name: str) -> None:
        del self.specs[name]
        del self.states[name]
        self._note_change()

    def set_state(self, name: str, state: State) -> None:
        if state is not self.states[name]:
            self.states[name] = state
            self._filterings.clear()

    def only_prefills(self, spec: WorkerSpec) -> bool:
        return self._has_prefill_role and spec.role is Role.PREFILL

    def answering_names(self) -> list[str]:
        """Lists them in service or not, so that a client's index means the same worker while another is down."""
        return [name for name, spec in self.specs.items() if not self.only_prefills(spec)]

    def eligible(
        self, needs: Needs, tried: frozenset[str] = frozenset(), suspect: frozenset[str] = frozenset()
    ) -> Eligible:
        """Raises `NoRoute`. A `suspect` worker is left out only where another can stand in for it."""
        key = needs, tried, suspect
        if key not in self._filterings:
            if len(self._filterings) >= _MAX_CACHED_FILTERINGS:
                self._filterings.clear()
            self._filterings[key] = self._filter(needs, tried, suspect)
        return self._filterings[key]

    def _filter(self, needs: Needs, tried: frozenset[str], suspect: frozenset[str]) -> Eligible:
        def is_up(spec: WorkerSpec) -> bool:
            if spec.name == needs.stored_on:
                # No other worker has the stored response, so this one gets the turn even while it drains.
                return self.states[spec.name] is not State.DOWN
            return self.states[spec.name] is State.UP

        def is_untried(spec: WorkerSpec) -> bool:
            return spec.name not in tried

        def has_adapter(spec: WorkerSpec) -> bool:
            return needs.adapter is None or needs.adapter in spec.adapters

        def can_hand_off(spec: WorkerSpec) -> bool:
            if needs.needs_one_worker:
                return False
            return needs.is_one_sequence or not spec.capabilities.hands_off_one_sequence

        prefill_workers = [spec for spec in self.specs.values() if self.only_prefills(spec)]
        for passes in (is_up, is_untried, has_adapter, can_hand_off):
            prefill_workers = list(filter(passes, prefill_workers))

        filters: dict[Exclusion, Callable[[WorkerSpec], bool]] = {
            Exclusion.DOWN: is_up,
            Exclusion.ADAPTER: has_adapter,
            Exclusion.STORED_RESPONSE: lambda spec: needs.stored_on in (None, spec.name),
            Exclusion.TARGET: lambda spec: needs.target in (None, spec.name),
            Exclusion.TRIED: is_untried,
            Exclusion.ONE_WORKER: lambda spec: spec.serves_alone or not needs.needs_one_worker,
            Exclusion.NO_PREFILL_WORKER: lambda spec: _can_serve(spec, prefill_workers),
        }
        answering = [spec for spec in self.specs.values() if not self.only_prefills(spec)]
        sources = [spec for spec in answering if spec.capabilities.pulls and is_up(spec) and spec.name not in suspect]
        for exclusion, condition in filters.items():
            answering = list(filter(condition, answering))
            if not answering:
                raise NoRoute(exclusion)

        answering = [spec for spec in answering if spec.name not in suspect] or answering
        sound_prefill_workers = [spec for spec in prefill_workers if spec.name not in suspect]
        if all(_can_serve(spec, sound_prefill_workers) for spec in answering):
            prefill_workers = sound_prefill_workers
        return Eligible(prefill_workers, answering, sources)

    def _note_change(self) -> None:
        self.has_prefill_workers = any(map(self.only_prefills, self.specs.values()))
        self._filterings.clear()


def _can_serve(worker: WorkerSpec, prefill_workers: list[WorkerSpec]) -> bool:
    return worker.serves_alone or any(map(worker.shares_kv_format, prefill_workers))
