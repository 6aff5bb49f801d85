"""A family is a session with its sub-agents. These are the states of families and turns while a run sends them."""

from dataclasses import dataclass, field
from enum import Enum, auto

from warmturn.measure.retries import Attempts
from warmturn.trace.model import TraceRequest
from warmturn.trace.steady import name_in_round


@dataclass(frozen=True, eq=False, slots=True)
class FamilyTemplate:
    """Where a family starts in the trace. In a closed loop, many families follow the same template."""

    root_session: str
    # The turns that wait for no other, each with its time from the family's start. The earliest comes first.
    openings: list[tuple[TraceRequest, float]]
    # It began before the run.
    is_under_way: bool = False


class FamilyState(Enum):
    ACTIVE = auto()
    GIVEN_UP = auto()
    # It was under way, and the server had no room for it. So it would never have begun.
    LEFT_OUT = auto()


@dataclass(eq=False, slots=True)
class Family:
    template: FamilyTemplate
    start_s: float = 0.0
    # A closed loop sends the trace again and again, in rounds. Any other load has only round 0.
    round_number: int = 0
    state: FamilyState = FamilyState.ACTIVE
    # The ids of the turns that were sent or skipped.
    played: list[str] = field(default_factory=list)
    # Turns whose time is known, and which have not ended.
    open_turns: int = 0
    requests_in_flight: int = 0
    is_admitted: bool = False
    has_answer: bool = False

    def name(self, name_in_trace: str) -> str:
        return name_in_round(name_in_trace, self.round_number) if self.round_number else name_in_trace


@dataclass(eq=False, slots=True)
class DueTurn:
    request: TraceRequest
    family: Family
    due_s: float
    attempts: Attempts
    # The run has no turn that it follows.
    is_opening: bool = False

    @property
    def request_id(self) -> str:
        return self.family.name(self.request.request_id)

    @property
    def session_id(self) -> str:
        return self.family.name(self.request.session_id)

    @property
    def parent_session_id(self) -> str | None:
        """The session at the top of a sub-agent's family, however deep it is. None for that session itself."""
        root = self.family.template.root_session
        return None if root == self.request.session_id else self.family.name(root)

    @property
    def is_newcomer(self) -> bool:
        template = self.family.template
        first_request, _ = template.openings[0]
        return self.request is first_request and not template.is_under_way

    @property
    def may_wait(self) -> bool:
        """A session from before the run has to be let in at once, or it would never have begun."""
        return self.family.is_admitted or not self.family.template.is_under_way

    @property
    def is_cut_off(self) -> bool:
        """The trace has a turn before it, which this run does not send."""
        return self.is_opening and self.request.after is not None
