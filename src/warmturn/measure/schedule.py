"""Which turn is due when, and what comes of a refusal. `replay` and `simulate` both drive it, and it has no clock."""

import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial

from warmturn.cost.steps import prefill_seconds
from warmturn.measure.families import DueTurn, Family, FamilyState, FamilyTemplate
from warmturn.measure.records import Record, Unsent
from warmturn.measure.retries import Attempts
from warmturn.measure.settings import TargetSettings
from warmturn.measure.workload import ClosedLoop, Workload
from warmturn.trace.model import TraceRequest
from warmturn.trace.steady import SessionMix
from warmturn.wire.info import StepTimes

# After a session that got no answer at all. A server that fails at once would otherwise have its agents spin.
_LEAST_RESTART_S = 1.0


class Schedule:
    """A turn is made only once its time is known, so a session that never begins costs one."""

    def __init__(self, workload: Workload, ideal_times: StepTimes) -> None:
        self.given_up: list[Family] = []
        self.sessions_left_out = 0
        self._workload = workload
        self._pacing = workload.pacing
        self._ideal_times = ideal_times
        self._reusable_tokens = workload.trace.reusable_tokens()
        self._successors: defaultdict[str | None, list[TraceRequest]] = defaultdict(list)
        for request in workload.trace.requests:
            self._successors[request.after].append(request)
        self.templates = [self._template_of(family) for family in workload.trace.families()]
        # The families that have a turn which came due past the end.
        self._pushed_out: set[Family] = set()
        # In a closed loop, the sessions to come: each is a round and the index of a template.
        self._draws: Iterator[tuple[int, int]] | None = None

    def start(self) -> list[DueTurn]:
        """Returns the turns that wait for no other, earliest first."""
        loop = self._workload.loop
        families = self._first_of_agents(loop) if loop else map(Family, self.templates)
        turns = [turn for family in families for turn in self._open(family)]
        return sorted(turns, key=lambda turn: (turn.due_s, turn.request.arrival_s))

    def is_wanted(self, turn: DueTurn) -> bool:
        """Ask before each send. A turn whose family is over is ended without one."""
        return turn.family.state is FamilyState.ACTIVE

    def note_sent(self, turn: DueTurn) -> None:
        """Call it as a send begins. The send's time goes to the turn's `attempts`, before the outcome is noted."""
        if not turn.attempts.is_sent:
            turn.family.played.append(turn.request.request_id)
        turn.family.requests_in_flight += 1

    def note_refused(self, turn: DueTurn, retry_after_s: float, now_s: float) -> bool:
        """Returns whether it is to be sent again after that time. If not, end it."""
        family = turn.family
        family.requests_in_flight -= 1
        # While another of its requests is out, that one may have been let in.
        if turn.may_wait or family.requests_in_flight:
            return turn.attempts.note_refused(retry_after_s, now_s)
        turn.attempts.give_up(now_s)
        return False

    def note_answered(self, turn: DueTurn, held_s: float, has_failed: bool = False) -> None:
        """Notes a send that was not refused, after the server had held it for `held_s`."""
        turn.attempts.note_let_in(held_s)
        turn.family.requests_in_flight -= 1
        turn.family.is_admitted = True
        if not has_failed:
            turn.family.has_answer = True

    def note_skipped(self, turn: DueTurn) -> None:
        turn.family.played.append(turn.request.request_id)

    def end(self, turn: DueTurn, now_s: float) -> list[DueTurn]:
        """Call it once for every turn. Returns the turns now due: its successors, or its agent's next session."""
        family = turn.family
        family.open_turns -= 1
        if family.state is not FamilyState.ACTIVE:
            return []
        if turn.attempts.has_given_up and not turn.may_wait:
            family.state = FamilyState.LEFT_OUT
            self.sessions_left_out += 1
            return self._next_session(now_s)
        if turn.attempts.has_given_up:
            family.state = FamilyState.GIVEN_UP
            self.given_up.append(family)
            return self._session_after(family, now_s)
        successors = self._successors.get(turn.request.request_id, ())
        times_s = [(request, self._pacing.due_s(request, now_s - family.start_s)) for request in successors]
        turns = self._due_turns(family, times_s, now_s, are_openings=False)
        if family.open_turns or family in self._pushed_out:
            return turns
        return self._session_after(family, now_s)

    def is_continued(self, request: TraceRequest) -> bool:
        return any(successor.continues for successor in self._successors.get(request.request_id, ()))

    def is_recorded(self, turn: DueTurn) -> bool:
        """Ask once a turn has ended. One from the warm-up is recorded if it still waited when that was over."""
        attempts = turn.attempts
        if not attempts.is_sent or turn.family.state is FamilyState.LEFT_OUT:
            return False
        if turn.due_s >= self._pacing.recorded_from_s:
            return True
        return attempts.waited_s > 0 and attempts.first_sent_s + attempts.waited_s > self._pacing.recorded_from_s

    def record_of(self, turn: DueTurn) -> Record:
        """Returns what is known of a turn without its answer."""
        request = turn.request
        attempts = turn.attempts
        cached_tokens = 0 if turn.is_cut_off else self._ideal_cached_tokens(request)
        return Record(
            request_id=turn.request_id,
            session_id=turn.session_id,
            turn=request.turn,
            parent_session_id=turn.parent_session_id,
            is_newcomer=turn.is_newcomer,
            input_length=request.input_length,
            output_length=request.output_length,
            ideal_cached_tokens=cached_tokens,
            ideal_cached_prompt_tokens=min(request.shared_tokens, cached_tokens),
            ideal_prefill_s=self._ideal_prefill_s(request, cached_tokens),
            sent_s=attempts.first_sent_s - self._pacing.recorded_from_s,
            lateness_s=max(0.0, attempts.first_sent_s - turn.due_s),
            slip_s=self._slip_s(turn),
            waited_s=attempts.waited_s,
            retries=attempts.retries,
            gave_up=attempts.has_given_up,
        )

    def unsent(self, targets: TargetSettings) -> Unsent:
        """Counts the turns that would have been sent in time, if every answer had just met the targets.

        Left uncounted, a fleet could stall or refuse a long session, and miss one turn in place of all of them.
        """
        times_of = cache(partial(self._times_on_target_s, targets))
        sorted_times_of = cache(lambda template: sorted(times_of(template).values()))

        def count_owed(family: Family, from_s: float) -> int:
            times_s = times_of(family.template)
            sorted_s = sorted_times_of(family.template)
            since_s = from_s - family.start_s
            until_s = self._pacing.end_s - family.start_s
            due_count = bisect_left(sorted_s, until_s) - bisect_left(sorted_s, since_s)
            played_count = sum(since_s <= times_s[request_id] < until_s for request_id in family.played)
            return due_count - played_count

        pushed_out = [family for family in self._pushed_out if family.state is FamilyState.ACTIVE]
        return Unsent(
            pushed_out=sum(count_owed(family, 0.0) for family in pushed_out),
            abandoned=sum(count_owed(family, self._pacing.recorded_from_s) for family in self.given_up),
            sessions_left_out=self.sessions_left_out,
        )

    def _times_on_target_s(self, targets: TargetSettings, template: FamilyTemplate) -> dict[str, float]:
        """Returns when each turn would be due, from its family's start, if every answer just met the targets."""
        times_s = {}
        pending = list(template.openings)
        while pending:
            request, due_s = pending.pop()
            times_s[request.request_id] = due_s
            ideal_prefill_s = self._ideal_prefill_s(request, self._ideal_cached_tokens(request))
            first_token_s = targets.ttft_limit_s(ideal_prefill_s)
            decoding_s = (request.output_length - 1) * targets.slo_tpot_ms / 1000
            for successor in self._successors.get(request.request_id, ()):
                pending.append((successor, self._pacing.due_s(successor, due_s + first_token_s + decoding_s)))
        return times_s

    def _ideal_cached_tokens(self, request: TraceRequest) -> int:
        # The last token is always computed, for its logits.
        return min(self._reusable_tokens[request.request_id], request.input_length - 1)

    def _ideal_prefill_s(self, request: TraceRequest, cached_tokens: int) -> float:
        return prefill_seconds(self._ideal_times, cached_tokens, request.input_length - cached_tokens)

    def _slip_s(self, turn: DueTurn) -> float | None:
        return None if turn.is_cut_off else self._pacing.slip_s(turn.request, turn.due_s - turn.family.start_s)

    def _template_of(self, family: list[TraceRequest]) -> FamilyTemplate:
        under_way = self._workload.trace.under_way
        openings = [(request, self._pacing.due_s(request, 0.0)) for request in family if request.after is None]
        openings.sort(key=lambda opening: opening[1])
        first = family[0]
        root_session = under_way.get(first.request_id, first.session_id)
        return FamilyTemplate(root_session, openings, is_under_way=first.request_id in under_way)

    def _first_of_agents(self, loop: ClosedLoop) -> Iterator[Family]:
        """Yields each agent's first family. With a warm-up, agents are found in the middle of a session."""
        mix = SessionMix(self._workload.trace, self._pacing.due_s)
        self._draws = mix.shuffled_rounds(loop.seed)
        if not self._pacing.recorded_from_s:
            yield from (self._draw(0.0) for _ in range(loop.agents))
            return
        generator = random.Random(loop.seed)
        for session in mix.under_way(loop.agents, loop.seed):
            # Their caches are cold, so they join one by one.
            start_s = generator.uniform(0, self._pacing.recorded_from_s / 2) - session.reached_s
            if session.openings:
                template = FamilyTemplate(
                    self.templates[session.index].root_session, session.openings, is_under_way=True
                )
                yield Family(template, start_s, session.round_number)
            else:
                yield self._draw(start_s + session.length_s)

    def _draw(self, start_s: float) -> Family:
        assert self._draws is not None
        round_number, index = next(self._draws)
        return Family(self.templates[index], start_s, round_number)

    def _session_after(self, family: Family, now_s: float) -> list[DueTurn]:
        if family.has_answer:
            return self._next_session(now_s)
        return self._next_session(max(now_s, family.start_s + _LEAST_RESTART_S))

    def _next_session(self, start_s: float) -> list[DueTurn]:
        if self._draws is None or start_s >= self._pacing.end_s:
            return []
        return self._open(self._draw(start_s))

    def _open(self, family: Family) -> list[DueTurn]:
        return self._due_turns(family, family.template.openings, max(0.0, family.start_s), are_openings=True)

    def _due_turns(
        self, family: Family, times_s: list[tuple[TraceRequest, float]], earliest_s: float, are_openings: bool
    ) -> list[DueTurn]:
        turns = []
        for request, time_s in times_s:
            # Rounding must not put it in the past.
            due_s = max(earliest_s, family.start_s + time_s)
            if due_s < self._pacing.end_s:
                turns.append(DueTurn(request, family, due_s, Attempts(self._workload.max_retries), are_openings))
            else:
                self._pushed_out.add(family)
        family.open_turns += len(turns)
        return turns
