"""What is noted of waits and attempts: in the metrics, the log, the spans and the record, and for later turns."""

import time
from typing import TYPE_CHECKING

from warmturn.gateway.attempt import Attempt
from warmturn.gateway.metrics import Metrics
from warmturn.gateway.parsing import ParsedRequest
from warmturn.gateway.recorder import Recorder
from warmturn.gateway.stored_responses import StoredResponse, StoredResponses
from warmturn.gateway.turn_log import LogLine, write_line
from warmturn.routing.model import Outcome
from warmturn.routing.turn import Turn
from warmturn.wire.apis import Usage

if TYPE_CHECKING:
    from warmturn.gateway.tracing import Tracing


class Accounts:
    def __init__(
        self, metrics: Metrics, recorder: Recorder | None, stored_responses: StoredResponses, tracing: "Tracing | None"
    ) -> None:
        self._metrics = metrics
        self._recorder = recorder
        self._stored_responses = stored_responses
        self._tracing = tracing

    def note_admitted(self, request: ParsedRequest, waited_s: float) -> None:
        self._metrics.count_wait(request.pool.name, waited_s)
        if self._tracing and waited_s:
            self._tracing.note_wait(waited_s, "admitted")

    def note_unserved(self, request: ParsedRequest, turn: Turn, waited_s: float, retry_after_s: int | None) -> None:
        """For a turn that the gate refused, or with no `retry_after_s` one whose client left it there."""
        outcome = "gate-abandoned" if retry_after_s is None else "gate-refused"
        self._metrics.count_wait(request.pool.name, waited_s)
        if request.caller:
            self._metrics.teams.count(request.caller.team.name, request.pool.name, outcome, Usage())
        if self._tracing:
            self._tracing.note_wait(waited_s, outcome)
        if self._recorder:
            self._recorder.note_unserved(request, turn)
        write_line(
            LogLine(
                path=request.api.path,
                model=request.pool.name,
                team=request.team_name,
                outcome=outcome,
                turn=turn.number_in_session,
                waited_s=round(waited_s, 4),
                retry_after_s=retry_after_s,
            )
        )

    def note_attempt(
        self, request: ParsedRequest, turn: Turn, attempt: Attempt, waited_s: float, pause_s: float
    ) -> None:
        """`waited_s` was spent at the gate, and `pause_s` under the worker's backpressure."""
        route = turn.route
        answer = attempt.answer
        outcome = attempt.outcome
        routed_s = attempt.sent_s - pause_s
        duration_s = time.monotonic() - routed_s
        ttft_s = None
        usage = Usage()
        if attempt.first_token_s is not None:
            ttft_s = attempt.first_token_s - routed_s
            usage = answer.final_usage()
            later_tokens = (usage.output_tokens or 0) - 1
            if outcome is Outcome.OK and answer.stream is not None and later_tokens > 0:
                self._metrics.count_tpot(request.pool.name, (duration_s - ttft_s) / later_tokens)
            self._metrics.count_hit(request.pool.name, turn, usage)
            # A stored response adds tokens that the body does not show.
            if usage.prompt_tokens and not turn.needs.needs_one_worker:
                request.pool.estimator.learn(request.parts, usage.prompt_tokens)
            if request.may_be_stored and answer.response_id:
                self._stored_responses.note(answer.response_id, StoredResponse(route.worker, turn.conversation.name))
            if self._recorder:
                self._recorder.write(request, turn, routed_s, usage, is_counted=answer.usage == usage)
        elif self._recorder:
            self._recorder.note_unserved(request, turn)

        self._metrics.count(request.pool.name, route, outcome, ttft_s, usage)
        if request.caller:
            self._metrics.teams.count(request.caller.team.name, request.pool.name, outcome, usage)

        line = LogLine(
            path=request.api.path,
            model=request.pool.name,
            team=request.team_name,
            outcome=outcome,
            turn=turn.number_in_session,
            route=route.kind,
            reason=route.reason,
            worker=route.worker,
            prefill_worker=route.prefill_worker,
            source_worker=route.source,
            failed_worker=attempt.failed_worker,
            waited_s=round(waited_s, 4),
            pause_s=round(pause_s, 4),
            first_byte_s=ttft_s and round(ttft_s, 4),
            duration_s=round(duration_s, 4),
            usage=usage,
        )
        write_line(line)
        if self._tracing:
            self._tracing.note_attempt(line)
