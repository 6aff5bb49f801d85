"""What a run leaves behind: one record for each request, and a summary. What was not measured is null."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from warmturn.wire.info import WorkerEntry
from warmturn.wire.kv import LegReport

FORMAT_VERSION = 1


class Record(Struct, frozen=True, kw_only=True):
    request_id: str
    session_id: str
    turn: int
    route: str | None = None
    reason: str | None = None
    worker: str | None = None
    prefill_worker: str | None = None
    # As sent and as asked for.
    input_length: int
    output_length: int
    # As the server counted.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # What an unbounded cache would have had, and the cost model's time for the rest.
    ideal_cached_tokens: int
    ideal_prefill_s: float | None = None
    # From the start of the run.
    sent_s: float
    # How long after its scheduled time the request was sent. The other times count from the send.
    lateness_s: float
    ttft_s: float | None = None
    tpot_s: float | None = None
    latency_s: float | None = None
    legs: list[LegReport] | None = None
    error: str | None = None


class Distribution(Struct, frozen=True):
    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class TokenTotals(Struct, frozen=True):
    input: int
    output: int | None
    ideal_reused: int
    # Prompt tokens that no worker had to compute for their request.
    reused: int | None
    # Prompt tokens put through a model, on all workers.
    computed: int | None
    moved: int | None
    moved_bytes: int | None


class Summary(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    label: str
    # True where step times came from a model: timed workers, or a simulation.
    simulated: bool
    # The run ended before all its requests had.
    partial: bool
    requests: int
    failed: int
    sessions: int
    # The most sessions that were between their first send and their last answer at one time.
    peak_sessions: int
    duration_s: float
    ttft_s: Distribution | None
    ttft_first_turn_s: Distribution | None
    ttft_later_turns_s: Distribution | None
    tpot_s: Distribution | None
    latency_s: Distribution | None
    lateness_s: Distribution | None
    # The share of turns that met both targets, and how many did each second.
    attainment: float | None
    goodput_rps: float | None
    sustained: bool | None
    routes: dict[str, int]
    tokens: TokenTotals
    failed_pulls: int | None
    preemptions: int | None
    transports: list[str]
    workers: list[WorkerEntry]
    settings: dict[str, Any]
    versions: dict[str, str]


class Run(Struct, frozen=True):
    summary: Summary
    records: list[Record]


def summary_path(records_path: Path) -> Path:
    return records_path.with_name(records_path.name + ".summary.json")
