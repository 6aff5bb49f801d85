"""One server behind the router: its state, and the legs that are open on it."""

import logging
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from warmturn.gateway.dialects.base import RemoteWorker, ServerAddress
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.samples import AnyReply
from warmturn.gateway.streaming import ClientAnswer
from warmturn.gateway.thinking import RefusedThinking
from warmturn.routing.capabilities import VLLM_PLUGIN
from warmturn.routing.conversation import Conversation
from warmturn.routing.model import State
from warmturn.routing.router import Router

log = logging.getLogger(__name__)

# How long sessions go on being moved off a worker that is draining, or onto a new one.
GRACE_S = 240.0


@dataclass(eq=False, slots=True, kw_only=True)
class OpenLeg:
    """One request that the router has open on a worker."""

    worker: str
    prompt_tokens: int
    can_be_retried: Callable[[], bool]
    # It has no token yet, and that is up to this worker: not so for a decode leg whose prefill leg is still running.
    is_waiting: bool = True
    # Until then it may be generating with nothing to show, as a whole answer is.
    may_be_silent_until_s: float = 0.0
    reply: AnyReply | None = None
    # For a leg whose answer goes to the client.
    answer: ClientAnswer | None = None

    @property
    def event_count(self) -> int:
        return self.answer.event_count if self.answer else 0

    def attach(self, reply: AnyReply) -> None:
        self.reply = reply

    def give_up(self) -> None:
        if self.reply:
            self.reply.give_up()


class WorkerServer:
    def __init__(self, name: str, address: ServerAddress, least_stall_s: float) -> None:
        self.name = name
        self.address = address
        # None until the server has said what it serves.
        self.pool: ModelPool | None = None
        self.workers: list[RemoteWorker] = []
        # The names of those, and of any rank that it had only before a restart.
        self.worker_names: set[str] = set()
        self.is_draining = False
        # The server is removed once it has drained.
        self.is_leaving = False
        # DNS or Kubernetes has removed it, and no operator. It stays if it is listed again.
        self.may_stay = False
        # False while Kubernetes says that its pod is not ready.
        self.is_ready = True
        # Why it is down.
        self.trouble: str | None = "it has not answered yet"
        # Turns that have yet to read KV from it.
        self.awaited_reads = 0
        self.answered_legs = 0
        self.refused_thinking = RefusedThinking(name)
        self.least_stall_s = least_stall_s
        self._legs: set[OpenLeg] = set()
        self._ended_events = 0

    @property
    def router(self) -> Router:
        """Only a server with workers has one."""
        assert self.pool is not None
        return self.pool.router

    def standing_of(self, worker: str, passed_over: Container[str]) -> tuple[State, str | None]:
        """A worker's state as operators see it, and why it is down. `passed_over` is `Router.passed_over`."""
        if worker in passed_over:
            return State.DOWN, "it fails turns that its peers serve"
        return self.router.workers.states[worker], self.why_down

    @property
    def why_down(self) -> str | None:
        if self.trouble or self.is_ready:
            return self.trouble
        return "it is not ready"

    @property
    def state(self) -> State:
        if self.why_down:
            return State.DOWN
        return State.DRAINING if self.is_draining else State.UP

    @property
    def requests_in_flight(self) -> int:
        legs = sum(self.router.loads[name].requests for name in self.worker_names)
        return max(legs, self.awaited_reads)

    @property
    def has_drained(self) -> bool:
        return not self.requests_in_flight and not any(any(self.left_to_move(name)) for name in self.worker_names)

    @property
    def progress(self) -> tuple[int, int | None]:
        """It changes whenever the server produces a token: by what it has sent us, and by its own count."""
        open_events = sum(leg.event_count for leg in self._legs)
        return self.answered_legs + self._ended_events + open_events, self._counted_tokens

    @property
    def _counted_tokens(self) -> int | None:
        return self.workers[0].counted_tokens if self.workers else None

    def waiting_legs(self) -> list[OpenLeg]:
        return [leg for leg in self._legs if leg.is_waiting]

    def owes_a_token(self) -> bool:
        """Unless it counts its tokens, it cannot be told from a stalled one while it may be generating unseen."""
        now_s = time.monotonic()
        may_be_busy = self._counted_tokens is None and any(leg.may_be_silent_until_s > now_s for leg in self._legs)
        return not may_be_busy and bool(self.waiting_legs())

    def longest_silence_s(self) -> float:
        """How long the server may produce no token before it counts as stalled."""
        if self.pool is None:
            return self.least_stall_s
        longest_prompt_tokens = max((leg.prompt_tokens for leg in self.waiting_legs()), default=0)
        return max(self.least_stall_s, self.router.latency.longest_prefill_s(longest_prompt_tokens))

    def set_trouble(self, trouble: str | None) -> None:
        if trouble and trouble != self.trouble:
            log.warning("%s is down: %s", self.name, trouble)
        elif self.trouble and not trouble:
            log.info("%s is up, at %s; %s", self.name, self.address.url, _moves_in_words(self.workers[0]))
        self.trouble = trouble
        self._tell_router()

    def set_ready(self, is_ready: bool) -> None:
        if is_ready != self.is_ready:
            log.info("%s is %s", self.name, "ready" if is_ready else "not ready")
            self.is_ready = is_ready
            self._tell_router()

    def drain(self, grace_s: float) -> None:
        """The server takes no new turn, and has `grace_s` to hand its sessions over."""
        self.is_draining = True
        self.may_stay = False
        self._tell_router()
        if (pool := self.pool) is None:
            return
        for name in self.worker_names:
            pool.idle_moves.depart(name, time.monotonic() + grace_s)
            if not pool.idle_moves.can_move_from(name) and pool.router.conversations.at_home_on(name):
                pool.explain_cold_leaving()

    def undrain(self) -> None:
        self.is_draining = False
        self.is_leaving = False
        self.may_stay = False
        self._tell_router()
        for name in self.worker_names:
            self.welcome(name)

    def welcome(self, worker: str) -> None:
        """Lets a worker take its share of the other workers' sessions."""
        if self.pool and not self.is_draining:
            self.pool.idle_moves.welcome(worker, time.monotonic() + GRACE_S)

    def left_to_move(self, worker: str) -> Iterator[Conversation]:
        return self.pool.idle_moves.left_to_move(worker, time.monotonic()) if self.pool else iter(())

    def moved_from(self, worker: str) -> int:
        """How many conversations the worker has handed over since it began to drain."""
        departure = self.pool.idle_moves.departures.get(worker) if self.pool else None
        return departure.moved if departure else 0

    def begin_leg(self, leg: OpenLeg) -> None:
        self._legs.add(leg)

    def end_leg(self, leg: OpenLeg) -> None:
        self._legs.remove(leg)
        self._ended_events += leg.event_count

    def give_up_legs(self) -> None:
        for leg in list(self._legs):
            leg.give_up()

    def give_up_waiting_legs(self) -> None:
        """Only those that can be retried elsewhere."""
        for leg in self.waiting_legs():
            if leg.can_be_retried():
                leg.give_up()

    def _tell_router(self) -> None:
        """A rank that a restart has done away with stays down."""
        present = {worker.spec.name for worker in self.workers}
        for name in self.worker_names:
            self.router.workers.set_state(name, self.state if name in present else State.DOWN)


def _moves_in_words(worker: RemoteWorker) -> str:
    capabilities = worker.spec.capabilities
    if capabilities == VLLM_PLUGIN:
        return "it has our plug-in, so a session can move to it with its KV"
    if capabilities.pulls:
        return "a session can move to it with its KV"
    cause = "our plug-in was not found, so " if worker.card.engine == "vllm" else ""
    return f"{cause}a session cannot move to it with its KV"
