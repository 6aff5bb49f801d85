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
    maker = _Maker(settings)
    turns = _LogNormal(settings.turns_per_session, 0.35, 4 * settings.turns_per_session)
    for index in range(settings.session_count):
        maker.add_session(f"session-{index}", turns.draw_count(maker.generator), started_by=None)
    return Trace(maker.requests, has_common_clock=False, prefers_think_time=True, origin=Origin("generated"))


class _Maker:
    def __init__(self, settings: AgentTraceSettings) -> None:
        self.generator = random.Random(settings.seed)
        self.requests: list[TraceRequest] = []
        self._settings = settings
        # The first request with each system prompt, by that prompt's length.
        self._system_prompt_owners: dict[int, str] = {}

    def add_session(self, session_id: str, turn_count: int, started_by: TraceRequest | None) -> TraceRequest:
        """Returns the session's last turn."""
        generator, settings = self.generator, self._settings
        system_tokens = round(settings.system_prompt_tokens * (_SUBAGENT_SYSTEM_SHARE if started_by else 1))
        before, busy_s, subagents = started_by, 0.0, 0
        for turn in range(1, turn_count + 1):
            request_id = f"{session_id}#{turn}"
            grown = before.input_length + before.output_length + _APPEND_TOKENS.draw_count(generator) if before else 0
            continues = turn > 1 and grown <= settings.compaction_tokens
            if before and continues:
                input_length, owner, shared_tokens = grown, before.request_id, before.input_length
            else:
                opening = (_TASK_TOKENS if turn == 1 else _SUMMARY_TOKENS).draw_count(generator)
                input_length = min(system_tokens + opening, settings.compaction_tokens)
                owner, shared_tokens = (
                    self._system_prompt_owners.setdefault(system_tokens, request_id),
                    system_tokens,
                )
            think_s = round(busy_s + _THINK_S.draw(generator), 3)
            before = TraceRequest(
                request_id=request_id,
                session_id=session_id,
                turn=turn,
                arrival_s=round(_answered_s(before) + think_s, 3) if before else 0.0,
                input_length=input_length,
                output_length=_OUTPUT_TOKENS.draw_count(generator),
                after=before.request_id if before else None,
                think_s=think_s if before else None,
                continues=continues,
                shares_with=None if owner == request_id else owner,
                shared_tokens=0 if owner == request_id else shared_tokens,
            )
            self.requests.append(before)
            busy_s = 0.0
            if started_by is None and generator.random() < settings.subagent_probability:
                subagents += 1
                last = self.add_session(
                    f"{session_id}/agent-{subagents}", _SUBAGENT_TURNS.draw_count(generator), before
                )
                busy_s = _answered_s(last) - _answered_s(before)
        assert before is not None
        return before


def _answered_s(request: TraceRequest) -> float:
    return request.arrival_s + _FIRST_TOKEN_S + request.output_length / _OUTPUT_TOKENS_PER_S
