"""One request's life in the router."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from warmturn.routing.caches import CacheLookup, ExpectedHit
from warmturn.routing.conversation import Conversation
from warmturn.routing.model import Outcome, Prompt, Route
from warmturn.routing.teams import EVERYONE, Team
from warmturn.routing.workers import Needs
from warmturn.wire.apis import Usage


@dataclass(slots=True, eq=False)
class Reservation:
    """One attempt's route, and what is learnt by its end."""

    route: Route
    lookup: CacheLookup
    routed_s: float
    # The first leg met no queue, so the time to its first token says how fast the fleet is.
    is_unqueued: bool
    expected_hit: ExpectedHit | None
    is_prefilled: bool = False
    first_leg_s: float | None = None
    ttft_s: float | None = None


@dataclass(slots=True, eq=False, kw_only=True)
class Turn:
    prompt: Prompt
    needs: Needs
    conversation: Conversation
    # Counted from 1, within its conversation and within its session.
    number: int
    number_in_session: int
    # For a fork: the conversation that it branches off.
    parent: Conversation | None
    # A short fork beside its session's work. It says nothing of how long turns are, and nothing will follow it.
    is_side_call: bool
    team: Team = EVERYONE
    reservation: Reservation | None = None
    has_first_token: bool = False
    # Of the time to its first token, how much went on other turns. None where that is not known.
    queued_s: float | None = None
    # The router believed that no worker had most of its prompt.
    was_believed_cold: bool = False
    usage: Usage = field(default_factory=Usage)
    # The workers that have failed or refused it.
    faults: dict[str, Outcome] = field(default_factory=dict)

    @property
    def route(self) -> Route:
        assert self.reservation is not None
        return self.reservation.route

    @property
    def prompt_id(self) -> Hashable:
        """Equal when a client sends the same prompt again."""
        keys = self.prompt.keys
        return keys.item(-1) if len(keys) else (self.conversation.session.name, self.prompt.tokens)

    @property
    def opening_tokens(self) -> int:
        """For a conversation's first turn: how much of its prompt everyone has."""
        return self.conversation.opening_tokens if self.number == 1 else 0

    @property
    def home(self) -> str | None:
        """Where its history is: its conversation's home, or that of the one that it branches off."""
        return (self.parent or self.conversation).home

    @property
    def familiar_worker(self) -> str | None:
        return self.home or self.conversation.session.worker

    @property
    def familiar_prefill_worker(self) -> str | None:
        return (self.parent or self.conversation).prefill_worker or self.conversation.session.prefill_worker
