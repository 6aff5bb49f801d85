"""Synthetic sessions shaped like a coding agent's.

Most turns add a short tool result after a short pause. A few add a whole file, or wait for a person. The
medians and tails are of the order of those in public Claude Code traces.
"""

import math
import random
from dataclasses import dataclass

from warmturn.trace.model import Origin, Trace, TraceRequest
from warmturn.trace.settings import AgentTraceSettings


@dataclass(frozen=True)
class _LogNormal:
    """A log-normal distribution, whose tail is cut at `most`."""

    median: float
    sigma: float
    most: float

    def draw(self, generator: random.Random) -> float:
        return min(generator.lognormvariate(math.log(self.median), self.sigma), self.most)

    def draw_count(self, generator: random.Random) -> int:
        return max(1, round(self.draw(generator)))


_TASK_TOKENS = _LogNormal(8000, 1.0, 100_000)
_APPEND_TOKENS = _LogNormal(800, 1.7, 40_000)
_OUTPUT_TOKENS = _LogNormal(300, 0.9, 8000)
_SUMMARY_TOKENS = _LogNormal(4000, 0.4, 16_000)
_THINK_S = _LogNormal(10, 1.3, 1800)
_SUBAGENT_TURNS = _LogNormal(5, 0.5, 30)
_SUBAGENT_SYSTEM_SHARE = 0.6
_OUTPUT_TOKENS_PER_S = 50
_FIRST_TOKEN_S = 2.0


def make_agent_trace(settings: AgentTraceSettings) -> Trace:
    sessions = _SessionGenerator(settings)
    turns = _LogNormal(settings.turns_per_session, 0.35, 4 * settings.turns_per_session)
    for index in range(settings.session_count):
        sessions.add_session(f"session-{index}", turns.draw_count(sessions.generator), started_by=None)
    return Trace(sessions.requests, has_common_clock=False, prefers_think_time=True, origin=Origin("generated"))


class _SessionGenerator:
    def __init__(self, settings: AgentTraceSettings) -> None:
        self.generator = random.Random(settings.seed)
        self.requests: list[TraceRequest] = []
        self._settings = settings
        # The first request with each system prompt, by that prompt's length.
        self._system_prompt_owners: dict[int, str] = {}

    def add_session(self, session_id: str, turn_count: int, started_by: TraceRequest | None) -> TraceRequest:
        """Adds a session with its sub-agents, and returns its last turn."""
        before = started_by
        busy_s = 0.0
        subagent_count = 0
        for turn in range(1, turn_count + 1):
            before = self._add_turn(session_id, turn, before, busy_s, is_subagent=started_by is not None)
            busy_s = 0.0
            if started_by is None and self.generator.random() < self._settings.subagent_probability:
                subagent_count += 1
                subagent_turns = _SUBAGENT_TURNS.draw_count(self.generator)
                last = self.add_session(f"{session_id}/agent-{subagent_count}", subagent_turns, started_by=before)
                # The main agent waits for it.
                busy_s = _answered_s(last) - _answered_s(before)
        assert before is not None
        return before

    def _add_turn(
        self, session_id: str, turn: int, before: TraceRequest | None, busy_s: float, is_subagent: bool
    ) -> TraceRequest:
        """A seed gives the same trace in every release, so the order of the draws must stay as it is."""
        request_id = f"{session_id}#{turn}"
        most_tokens = self._settings.compaction_tokens
        grown_tokens = 0
        if before:
            grown_tokens = before.input_length + before.output_length + _APPEND_TOKENS.draw_count(self.generator)
        continues = turn > 1 and grown_tokens <= most_tokens
        if before and continues:
            input_length = grown_tokens
            owner = before.request_id
            shared_tokens = before.input_length
        else:
            # It starts from the system prompt, with a task or with a summary of its history.
            shared_tokens = self._settings.system_prompt_tokens
            if is_subagent:
                shared_tokens = round(shared_tokens * _SUBAGENT_SYSTEM_SHARE)
            opening = _TASK_TOKENS if turn == 1 else _SUMMARY_TOKENS
            input_length = min(shared_tokens + opening.draw_count(self.generator), most_tokens)
            owner = self._system_prompt_owners.setdefault(shared_tokens, request_id)
        think_s = round(busy_s + _THINK_S.draw(self.generator), 3)
        request = TraceRequest(
            request_id=request_id,
            session_id=session_id,
            turn=turn,
            arrival_s=round(_answered_s(before) + think_s, 3) if before else 0.0,
            input_length=input_length,
            output_length=_OUTPUT_TOKENS.draw_count(self.generator),
            after=before.request_id if before else None,
            think_s=think_s if before else None,
            continues=continues,
            shares_with=None if owner == request_id else owner,
            shared_tokens=0 if owner == request_id else shared_tokens,
        )
        self.requests.append(request)
        return request


def _answered_s(request: TraceRequest) -> float:
    return request.arrival_s + _FIRST_TOKEN_S + request.output_length / _OUTPUT_TOKENS_PER_S
