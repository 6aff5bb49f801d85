"""The routing core, with no I/O and no clock. The gateway drives it in real time, and a simulation in virtual time.

A driver reports each turn's life in this order:

    identify → reserve → [admit] → [note_prefilled] → [note_decoding] → note_first_token → release → finish

A turn that is released before its first token may be reserved again. `finish` may come at any point.
"""

from collections.abc import Mapping, Sequence
from math import inf

from msgspec.structs import replace

from warmturn.routing.caches import CacheLookup, Caches
from warmturn.routing.choosing import Options, RouteChooser
from warmturn.routing.config import RouterConfig
from warmturn.routing.conversations import Conversations, Identity
from warmturn.routing.health import STRIKES_TO_SUSPEND, Health
from warmturn.routing.homes import Homes
from warmturn.routing.kv_events import Losses
from warmturn.routing.latency_model import LatencyModel
from warmturn.routing.learning import LEAST_SHARE_FOUND, expected_hit, learn, turn_end_of
from warmturn.routing.load import Charge, Loads, WorkerLoad
from warmturn.routing.model import Outcome, Prompt, Route, WorkerSpec
from warmturn.routing.seeding import Room
from warmturn.routing.turn import Reservation, Turn
from warmturn.routing.workers import NO_NEEDS, Eligible, Needs, NoRoute, Workers
from warmturn.wire.apis import Usage
from warmturn.wire.kv import Admission

# A prompt is indexed as pending only if this share of it is new. Less would draw no sibling, and indexing takes time.
_LEAST_PENDING_SHARE = 0.05
_NO_USAGE = Usage()


class Router:
    def __init__(self, workers: Sequence[WorkerSpec], config: RouterConfig, probe_interval_s: float = 5.0) -> None:
        self.config = config
        self.workers = Workers(config.mechanism)
        self.loads = Loads()
        self.caches = Caches()
        self.conversations = Conversations(self.loads)
        self.homes = Homes(self.workers, self.caches, self.conversations)
        self.health = Health(self.loads, probe_interval_s)
        self.latency = LatencyModel()
        self._chooser = RouteChooser(config, self.workers, self.loads, self.health, self.latency)
        for worker in workers:
            self.add_worker(worker)

    # A turn's life.

    def identify(
        self,
        prompt: Prompt,
        session: str | None,
        now_s: float,
        needs: Needs = NO_NEEDS,
        conversation_name: str | None = None,
    ) -> Turn:
        """Begins a turn in its conversation. `conversation_name` is for one that only refers to its history."""
        named = self.conversations.get(conversation_name) if conversation_name else None
        if named and not named.awaits_first_token:
            identity = Identity(named)
        else:
            identity = self.conversations.identify(prompt, session, now_s)
        conversation = identity.conversation
        if conversation.is_counted and conversation.last and conversation.last.end.is_in(prompt):
            # A worker has counted the tokens of the history, so only those of the rest stay an estimate.
            prompt = prompt.corrected(conversation.last.end.key_count, conversation.prompt_tokens)
        self.conversations.begin_turn(conversation, now_s)
        self.homes.retire_replaced(conversation, now_s)
        return Turn(
            prompt=prompt,
            needs=needs,
            conversation=conversation,
            number=conversation.turns,
            number_in_session=conversation.session.turns,
            parent=identity.parent,
            is_side_call=identity.is_side_call,
        )

    def reserve(self, turn: Turn, now_s: float) -> Route:
        """Chooses a route and charges it at once, so that the next turn does not find the same worker idle.

        Raises `NoRoute`.
        """
        eligible = self._eligible(turn, now_s)
        # After a restart, a side call may be all that there is to go by.
        if not turn.is_side_call or not self.latency.typical_prefill_s:
            self.latency.note_prompt(turn.prompt.tokens)
        # Otherwise the conversation's own tokens would make its home look fuller to it.
        self.conversations.set_live(turn.conversation, None)
        lookup = self.caches.look_up(turn.prompt, turn.conversation)
        turn.was_believed_cold = lookup.is_cold(turn.prompt)
        route = self._chooser.choose(Options(turn, eligible, lookup, now_s))
        if retired := self.homes.take_retired(route.worker, turn.conversation):
            route = replace(route, retired=retired)
        self._charge(turn, route, lookup, now_s)
        return route

    def admit(self, turn: Turn, answer: Admission, now_s: float) -> Route:
        """Returns the route to take instead, now that the answering worker has reported its room and its cache."""
        route = turn.route
        worker = self.workers.specs[route.worker]
        try:
            eligible = self._eligible(turn, now_s).partners_of(worker)
        except NoRoute:
            return route
        if not worker.serves_alone and not eligible.prefill_workers:
            return route
        self._uncharge(turn, now_s)
        self.conversations.set_live(turn.conversation, None)
        lookup = self.caches.look_up(turn.prompt, turn.conversation)
        conversation = turn.conversation
        is_expected_there = conversation.is_kept and conversation.home == worker.name
        resident_tokens = answer.resident_tokens if is_expected_there else None
        if resident_tokens is not None and resident_tokens < LEAST_SHARE_FOUND * conversation.tokens:
            # The worker has evicted what the router believed it to have.
            lookup.ready[worker.name] = min(lookup.ready[worker.name], resident_tokens)
        if chosen := [spec for spec in eligible.prefill_workers if spec.name == route.prefill_worker]:
            # A prefill worker that was chosen stays so.
            eligible = Eligible(chosen, eligible.answering, eligible.sources)
        revised = self._chooser.choose_again(worker, Options(turn, eligible, lookup, now_s), answer)
        self._charge(turn, replace(revised, retired=route.retired), lookup, now_s, answer)
        return turn.route

    def note_prefilled(self, turn: Turn, now_s: float, is_timed: bool = True) -> None:
        """The prefill worker's leg has ended, so the load passes to the answering worker."""
        reservation = turn.reservation
        assert reservation is not None
        route = reservation.route
        if route.prefill_worker is None or reservation.is_prefilled:
            return
        reservation.is_prefilled = True
        if is_timed:
            reservation.first_leg_s = now_s - reservation.routed_s
        self.caches.remove_pending(route.prefill_worker, turn.conversation.name)
        if not route.prefill_evicts_first:
            self.caches.add(route.prefill_worker, turn.prompt)
        self.health.note_success(route.prefill_worker)
        self.loads.charge(turn, [Charge(route.worker, turn.prompt.tokens)], now_s)

    def note_decoding(self, turn: Turn, now_s: float) -> None:
        """A turn that is not streamed has begun to decode. The client has no token, so it can still be retried."""
        self.note_prefilled(turn, now_s, is_timed=False)
        self.loads.charge(turn, [Charge(turn.route.worker, turn.prompt.tokens)], now_s)

    def note_first_token(self, turn: Turn, now_s: float, is_timed: bool = True) -> None:
        """The conversation's home changes now. `is_timed` is False for an answer that is not streamed."""
        self.note_prefilled(turn, now_s, is_timed)
        reservation = turn.reservation
        assert reservation is not None
        route = reservation.route
        turn.has_first_token = True
        if is_timed:
            reservation.ttft_s = now_s - reservation.routed_s
            if route.prefill_worker is None:
                reservation.first_leg_s = reservation.ttft_s
        self.homes.note_first_token(turn)
        self.loads.charge(turn, [Charge(route.worker, turn.prompt.tokens)], now_s)
        self.health.judge_served(turn.faults, now_s)
        turn.faults.clear()

    def release(
        self, turn: Turn, outcome: Outcome, now_s: float, usage: Usage = _NO_USAGE, failed_worker: str | None = None
    ) -> None:
        """Ends an attempt. Unless `failed_worker` names another, a failure is the answering worker's."""
        reservation = turn.reservation
        assert reservation is not None
        turn.usage = usage
        if outcome is Outcome.OK:
            learn(self.latency, turn, reservation, usage)
            self.health.note_success(reservation.route.worker)
            self.health.note_served(turn.prompt_id)
        elif outcome is not Outcome.ABANDONED:
            worker = failed_worker or reservation.route.worker
            turn.faults[worker] = outcome
            self.health.note_failure(worker)
        if not turn.has_first_token and reservation.route.retired:
            self.homes.retire(reservation.route.worker, *reservation.route.retired)
        self._uncharge(turn, now_s)
        self._chooser.tell_policies(turn_end_of(turn, reservation, outcome, now_s))

    def finish(self, turn: Turn, now_s: float) -> None:
        """Ends a turn for good. An attempt that is still open counts as abandoned."""
        try:
            if turn.reservation:
                self.release(turn, Outcome.ABANDONED, now_s)
        finally:
            self.health.judge_unserved(turn.faults, turn.prompt_id, now_s)
            if turn.has_first_token:
                self.homes.end_turn(turn, now_s)
            else:
                self.conversations.take_back_turn(turn.conversation)

    def can_retry(self, turn: Turn, worker: str) -> bool:
        """Whether another route is left, should this worker fail it too."""
        try:
            self.workers.eligible(turn.needs, frozenset([*turn.faults, worker]))
        except NoRoute:
            return False
        return True

    def refuses_too_much(self, worker: str) -> bool:
        """A 400 is the client's fault, unless a worker gives nothing else while a peer serves."""
        return self.has_serving_peer(worker) and self.loads[worker].failures >= STRIKES_TO_SUSPEND

    def has_serving_peer(self, worker: str) -> bool:
        """Says whether another worker does the same phases, and succeeded with its last turn."""
        only_prefills = self.workers.only_prefills
        peers = (self.workers.specs[name] for name in self.health.serving - {worker})
        spec = self.workers.specs.get(worker)
        return spec is not None and any(only_prefills(peer) == only_prefills(spec) for peer in peers)

    # What is learnt of workers.

    def can_be_read(self, worker: str) -> bool:
        return self._chooser.can_be_read(worker)

    def passed_over(self, now_s: float) -> frozenset[str]:
        """The suspended workers that others are standing in for."""
        suspended = self.health.suspended(now_s)
        try:
            eligible = self.workers.eligible(NO_NEEDS, suspect=suspended)
        except NoRoute:
            return frozenset()
        return suspended - {spec.name for spec in (*eligible.prefill_workers, *eligible.answering)}

    def add_worker(self, spec: WorkerSpec) -> None:
        """Adds a worker with an empty cache. One that is added again has restarted."""
        self.workers.add(spec)
        self.loads.setdefault(spec.name, WorkerLoad())
        self.health.forget(spec.name)
        self.caches.reset(spec)
        self.note_emptied(spec.name)

    def update_worker(self, spec: WorkerSpec) -> None:
        """Keeps the worker's cache, and what `spec` leaves out: an engine does not always state its lower tiers."""
        spec = spec.completed_from(self.workers.specs[spec.name])
        self.workers.add(spec)
        self.caches.resize(spec)

    def remove_worker(self, name: str) -> None:
        assert self.loads[name].requests == 0, "its turns end first"
        self.homes.forget(name)
        self.workers.remove(name)
        self.caches.forget(name)
        self.health.forget(name)
        del self.loads[name]

    def note_emptied(self, worker: str, emptied_s: float = inf) -> None:
        """Forgets a worker's cache. A flush may be noticed late, so what it has served since `emptied_s` stays."""
        served_since = []
        for conversation in self.conversations.at_home_on(worker):
            if conversation.heard_s > emptied_s:
                served_since.append(conversation.name)
            else:
                conversation.lost_tokens = conversation.tokens
                if not conversation.running_turns:
                    self.conversations.set_live(conversation, None)
        self.caches.forget_before(worker, served_since)

    def note_losses(self, worker: str, losses: Losses) -> None:
        for name, lost_tokens in losses.items():
            conversation = self.conversations.get(name)
            if conversation and conversation.home == worker:
                conversation.lost_tokens = lost_tokens
                if conversation.is_lost:
                    self.caches.drop(worker, name)

    def recall(self, worker: str, resident_tokens: Mapping[str, int], now_s: float) -> None:
        """Learns the conversations that a worker has from before this router's start."""
        only_prefills = self.workers.only_prefills(self.workers.specs[worker])
        for name, tokens in resident_tokens.items():
            if tokens <= 0 or (conversation := self.conversations.recall(name, now_s)) is None:
                continue
            if only_prefills:
                # Only a home's count is used. But one above 0 marks the conversation as recalled.
                conversation.recalled_tokens = conversation.recalled_tokens or 1
                self.conversations.set_home(conversation, conversation.home, worker)
            elif tokens > conversation.recalled_tokens:
                conversation.recalled_tokens = tokens
                conversation.session.worker = worker
                self.conversations.set_home(conversation, worker, conversation.prefill_worker)

    def _eligible(self, turn: Turn, now_s: float) -> Eligible:
        suspect = self.health.suspended(now_s) | self.health.failed_with(turn.prompt_id)
        if turn.faults:
            # Attempts are few, and a broken worker looks idle.
            suspect |= self.health.failing()
        return self.workers.eligible(turn.needs, frozenset(turn.faults), suspect)

    def _charge(
        self, turn: Turn, route: Route, lookup: CacheLookup, now_s: float, answer: Admission | None = None
    ) -> None:
        prompt = turn.prompt
        first_worker = route.first_worker
        cached_tokens = lookup.reusable(first_worker, route.source)
        new_tokens = prompt.tokens - cached_tokens
        prefill_s = self.latency.prefill_s(cached_tokens, new_tokens)
        charges = [Charge(first_worker, prompt.tokens, new_tokens, prefill_s)]
        if route.prefill_worker:
            charges.append(Charge(route.worker, prompt.tokens, is_awaited=True))
        room = Room.on(self.workers.specs[route.worker], self.loads[route.worker], prompt, answer)
        is_unqueued = room.has_room and not self.loads[first_worker].queued_prefill_tokens
        hit = expected_hit(self.caches, route, lookup, prompt)
        turn.reservation = Reservation(route, lookup, now_s, is_unqueued, hit)

        self.loads.charge(turn, charges, now_s)
        if prompt.tokens - lookup.ready.get(first_worker, 0) > _LEAST_PENDING_SHARE * prompt.tokens:
            self.caches.add_pending(first_worker, prompt, turn.conversation.name)
        self.conversations.set_live(turn.conversation, route.worker, prompt.tokens)
        session = turn.conversation.session
        session.worker = route.worker
        session.prefill_worker = route.prefill_worker or session.prefill_worker
        for charge in charges:
            self.health.note_routed(charge.worker, now_s)

    def _uncharge(self, turn: Turn, now_s: float) -> None:
        if not turn.has_first_token:
            self.caches.remove_pending(turn.route.first_worker, turn.conversation.name)
        self.loads.release(turn, now_s)
        turn.reservation = None
