"""What a run leaves behind: one record for each request, and a summary. What was not measured is null."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from warmturn.common.statistics import Distribution
from warmturn.measure.settings import TEXT_FORMATS
from warmturn.wire.info import WorkerEntry
from warmturn.wire.kv import LegReport

FORMAT_VERSION = 1
SUMMARY_SUFFIX = ".summary.json"


class Record(Struct, frozen=True, kw_only=True):
    request_id: str
    session_id: str
    turn: int
    # For a sub-agent, the session at the top of its family.
    parent_session_id: str | None = None
    # It is the very first turn of its family. All others are follow-ups.
    is_newcomer: bool | None = None
    route: str | None = None
    reason: str | None = None
    worker: str | None = None
    prefill_worker: str | None = None
    # The one that it was to pull its prefix from.
    source_worker: str | None = None
    # As sent and as asked for.
    input_length: int
    output_length: int
    # How much of the answer to the turn before this prompt holds. None where the trace gives it none to carry.
    carried_tokens: int | None = None
    # As the server counted.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # What an unbounded cache would have had, with and without generated tokens, and the cost model's time for the rest.
    ideal_cached_tokens: int
    ideal_cached_prompt_tokens: int
    ideal_prefill_s: float | None = None
    # Its first send, from the end of the warm-up. Below 0 for a turn that was still waiting then.
    sent_s: float
    # How long after its scheduled time the request was sent. The other times count from the send.
    lateness_s: float
    # With recorded timing: how far a late answer to the turn before had put that time back.
    slip_s: float | None = None
    # At the gate and between retries. It is a part of the times below.
    waited_s: float | None = None
    retries: int | None = None
    ttft_s: float | None = None
    # Later than the first token where a model reasons first.
    time_to_content_s: float | None = None
    tpot_s: float | None = None
    # Between two chunks, each of which may hold any number of tokens.
    longest_chunk_gap_s: float | None = None
    latency_s: float | None = None
    latency_from_schedule_s: float | None = None
    legs: list[LegReport] | None = None
    error: str | None = None
    # It was refused until its client gave up, which `error` says too.
    gave_up: bool = False

    @property
    def has_waited(self) -> bool:
        return bool(self.waited_s or self.retries or self.gave_up)

    @property
    def root_session_id(self) -> str:
        return self.parent_session_id or self.session_id


class Heartbeat(Struct, frozen=True):
    elapsed_s: float
    t_unix: float
    requests: int
    sent: int
    finished: int
    failed: int
    # The worst among the requests that ended since the last beat.
    recent_lateness_s: float | None


class TokenTotals(Struct, frozen=True):
    # As sent and asked for, and as the server counted.
    input: int
    input_counted: int | None
    output_asked: int
    output: int | None
    ideal_reused: int
    ideal_reused_without_generated: int
    # Prompt tokens that no worker had to compute for their request.
    reused: int | None
    # Prompt tokens put through a model, on all workers.
    computed: int | None
    moved: int | None
    moved_bytes: int | None


class Waits(Struct, frozen=True, kw_only=True):
    newcomers: int
    newcomers_waited: int
    # How long those waited, until they were let in or gave up.
    newcomer_wait_s: Distribution | None
    newcomers_gave_up: int
    # They still waited when one that came later was let in.
    newcomers_passed: int
    follow_ups_waited: int
    follow_ups_gave_up: int
    follow_up_ttft_s: Distribution | None
    # For each admitted session with its sub-agents: the longest from a turn's time to its first token.
    session_worst_wait_s: Distribution | None
    retries: int


class Unsent(Struct, frozen=True):
    """What only the run itself can count, since it leaves no record. The summary has the same fields."""

    pushed_out: int = 0
    abandoned: int = 0
    sessions_left_out: int = 0


class UnloadedSpeed(Struct, frozen=True, kw_only=True):
    """Of workers that each serve one short request at a time. All are medians."""

    # A request's TTFT, for each token of its prompt.
    prefill_token_s: float
    decode_step_s: float
    # A whole request.
    probe_s: float


class Summary(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    label: str
    # True where step times came from a model: timed workers, or a simulation.
    simulated: bool
    # The run ended before all its requests had.
    partial: bool
    # One request in a hundred, or more, went out late.
    client_fell_behind: bool
    # The server counted other lengths than the trace has.
    lengths_drifted: bool
    # The server sent neither usage nor token ids, so output lengths and TPOT are unknown.
    lengths_unchecked: bool
    # Turns that hold filler where the server's answer belongs.
    turns_without_answer: int
    requests: int
    failed: int
    # Answered, but with fewer output tokens than asked for, or from a truncated prompt.
    cut_short: int = 0
    # Turns that a simulation skipped, as longer than the context. They are not among the requests, and count as missed.
    skipped: int = 0
    # Turns that an interrupted run had yet to send or to finish. They count as missed too.
    unfinished: int = 0
    # Turns that late answers put past the end of a steady load.
    pushed_out: int = 0
    # Turns that sessions still owed in the measured time when they were given up. They count as missed.
    abandoned: int = 0
    # Under way when a steady load began, and refused. They would never have begun, so they count for nothing.
    sessions_left_out: int = 0
    # Taken out of the trace beforehand by --leave-out-too-long. They count for nothing.
    left_out: int = 0
    # Pauses that were cut to `max_think_s`. None where the run did not count them.
    pauses_cut: int | None = None
    # Title calls count as side calls. Neither kind is among the requests. One that was cut short has failed.
    side_calls: int = 0
    side_calls_failed: int = 0
    sessions: int
    # The most sessions that were between their first send and their last answer at one time.
    peak_sessions: int
    # To the last answer.
    duration_s: float
    # The time in which a steady load's turns came due. Given, rates are over it and not over the duration.
    measured_s: float | None = None
    waits: Waits | None = None
    ttft_s: Distribution | None
    ttft_first_turn_s: Distribution | None
    ttft_later_turns_s: Distribution | None
    tpot_s: Distribution | None
    latency_s: Distribution | None
    lateness_s: Distribution | None
    slip_s: Distribution | None
    ttft_from_schedule_s: Distribution | None
    latency_from_schedule_s: Distribution | None
    time_to_content_s: Distribution | None
    longest_chunk_gap_s: Distribution | None
    output_tokens_per_s: float | None
    # The share of turns that met both targets, and how many did each second.
    attainment: float | None
    goodput_rps: float | None
    # The mean prompt of those turns.
    good_prompt_tokens: float | None = None
    sustained: bool | None
    routes: dict[str, int]
    tokens: TokenTotals
    failed_pulls: int | None
    preemptions: int | None
    transports: list[str]
    workers: list[WorkerEntry]
    # Where they were timed just before the run.
    unloaded: UnloadedSpeed | None = None
    settings: dict[str, Any]
    versions: dict[str, str]

    @property
    def turns(self) -> int:
        """All that the run owed, whether or not they were sent."""
        return self.requests + self.skipped + self.unfinished + self.pushed_out + self.abandoned

    @property
    def turns_not_served(self) -> int:
        return self.failed + self.cut_short + self.skipped + self.unfinished + self.abandoned

    @property
    def has_text_prompts(self) -> bool:
        """Text does not tokenize to exactly the length that was meant, so its counts are judged with some slack."""
        return self.settings.get("prompt_format") in TEXT_FORMATS

    @property
    def has_waits(self) -> bool:
        waited_count = self.waits.newcomers_waited + self.waits.follow_ups_waited if self.waits else 0
        return bool(waited_count or self.sessions_left_out or self.abandoned)

    @property
    def can_be_ranked(self) -> bool:
        """Any figure can be bettered by doing less, so a run must be known to have done all of its work."""
        left_undone = self.turns_not_served or self.sessions_left_out or self.side_calls_failed or self.partial
        return not (left_undone or self.lengths_drifted or self.lengths_unchecked)


class Run(Struct, frozen=True):
    summary: Summary
    records: list[Record]


def summary_path(records_path: Path) -> Path:
    return records_path.with_name(records_path.name + SUMMARY_SUFFIX)
