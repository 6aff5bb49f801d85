"""The workers that a router knows, and which of them can do what just now."""

from collections.abc import Collection, Iterable

from warmturn.routing.model import Role, State, WorkerSpec
from warmturn.routing.settings import Mechanism


class Answerers(list[WorkerSpec]):
    """Workers that can answer, with what every turn asks about them all. It does not change once it is made."""

    def __init__(self, specs: Iterable[WorkerSpec]) -> None:
        super().__init__(specs)
        self.pulling_names = [spec.name for spec in self if spec.pulls]
        self.all_pull = len(self.pulling_names) == len(self)
        self.all_drop = all(spec.drops for spec in self)
        self.all_serve_alone = all(spec.serves_alone for spec in self)


class Roster:
    def __init__(self, mechanism: Mechanism) -> None:
        self.specs: dict[str, WorkerSpec] = {}
        self.states: dict[str, State] = {}
        self._has_prefill_role = mechanism is not Mechanism.PD_COLO
        # With none to avoid, until something changes.
        self._usable: tuple[list[WorkerSpec], Answerers] | None = None

    def add(self, spec: WorkerSpec) -> None:
        self.specs[spec.name] = spec
        self.set_state(spec.name, self.states.get(spec.name, State.UP))

    def set_state(self, name: str, state: State) -> None:
        self.states[name], self._usable = state, None

    def remove(self, name: str) -> None:
        del self.specs[name], self.states[name]
        self._usable = None

    def only_prefills(self, spec: WorkerSpec) -> bool:
        return self._has_prefill_role and spec.role is Role.PREFILL

    def is_reachable(self, name: str) -> bool:
        """A draining worker takes no turn, but its sessions can still be pulled from it."""
        return self.states[name] is not State.DOWN

    def answering_names(self) -> list[str]:
        """In service or not, so that a client's index means the same worker while another is down."""
        return [name for name, spec in self.specs.items() if not self.only_prefills(spec)]

    def in_service(self, avoid: Collection[str]) -> list[WorkerSpec]:
        states, up = self.states, State.UP
        return [spec for name, spec in self.specs.items() if states[name] is up and name not in avoid]

    def usable(self, avoid: Collection[str] = ()) -> tuple[list[WorkerSpec], Answerers]:
        """Those that can prefill for another, and those that can answer, alone or with one of the first."""
        if self._usable and not avoid:
            return self._usable
        prefillers, others = list[WorkerSpec](), list[WorkerSpec]()
        for spec in self.in_service(avoid):
            (prefillers if self.only_prefills(spec) else others).append(spec)
        answerers = Answerers(spec for spec in others if spec.serves_alone or (prefillers and spec.takes_handoff))
        usable = prefillers, answerers
        self._usable = self._usable if avoid else usable
        return usable

    def why_no_route(self, avoid: Collection[str]) -> str:
        waiting = [spec for spec in self.in_service(avoid) if not self.only_prefills(spec)]
        if waiting and not any(spec.serves_alone for spec in waiting):
            return "no prefill worker is up, and this engine's decode workers cannot prefill"
        return "no worker that could answer is up"
