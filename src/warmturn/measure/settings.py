"""Options for how a workload is sent and judged."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from warmturn.common.errors import given_or, require, require_not_negative, require_positive

UNPACED_CONCURRENCY = 32
USUAL_WARM_UP_S = 900.0
LIVE_MAX_THINK_S = 300.0
# As Claude Code.
USUAL_MAX_RETRIES = 10
MAX_AGENTS = 100_000
TEXT_FORMATS = ("chat", "messages", "responses")

AgentClient: TypeAlias = Literal["claude-code", "codex", "opencode"]
Habit: TypeAlias = Literal["moving-marks", "side-calls", "title-call", "shared-ids"]


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    length_scale: float | None = None
    """Multiply every length by this, with the sharing intact. Defaults to 1, or to what fits the workers in
    `benchmark-live`."""
    time_scale: float | None = None
    """Run the trace's clock so many times faster. Defaults to 1, or to what fits the run in `benchmark-live`."""
    timing: Literal["recorded", "think"] | None = None
    """Send each turn at its recorded time, or after its recorded pause. It always waits for the turn before it.
    Defaults to the one that suits the trace's format."""
    max_think_s: float | None = None
    """Cut longer pauses to this, before --time-scale. Defaults to 300 in `replay` and `benchmark-live`, and to no limit
    in simulations."""
    leave_out_too_long: bool = False
    """Take turns that exceed the context out of the trace beforehand. Otherwise they count as missed."""
    session_rate: float | None = None
    """Start sessions as Poisson arrivals, this many an hour before --time-scale."""
    agents: int | None = None
    """In place of --session-rate: so many agents, each starting a session when its last one ends. Needs --steady-s."""
    steady_s: float | None = None
    """Keep --session-rate or --agents up for this long, drawing sessions again and again, with some under way."""
    warm_up_s: float | None = None
    """Turns that are due in this time are sent first, and not recorded. In simulations, a steady load's warm-up covers
    the pauses that the caches outlast. Defaults to 900 with --steady-s, and to 0 without it."""
    seed: int = 0
    """The seed of the generated trace, the sample and the sessions' arrivals."""
    pace: bool = True
    """Send each turn as soon as the one before it is answered."""
    request_limit: int | None = None
    """Send only so many of the earliest requests."""
    concurrency_limit: int | None = None
    """How many requests may be in flight. One that waits to be sent again keeps its place. Defaults to 32 with
    --no-pace, and to no limit without it."""
    max_retries: int = USUAL_MAX_RETRIES
    """A refused request is sent again after its Retry-After, so many times. Then its session is given up."""

    def __post_init__(self) -> None:
        require_positive(self, "length_scale", "time_scale", "session_rate", "request_limit", "concurrency_limit")
        require_positive(self, "steady_s", "agents")
        require_not_negative(self, "max_think_s", "warm_up_s", "max_retries")
        require(
            self.steady_s is None or bool(self.session_rate or self.agents),
            "--steady-s needs --session-rate or --agents",
        )
        if self.agents:
            require(self.agents <= MAX_AGENTS, f"--agents must be at most {MAX_AGENTS}, not {self.agents}")
            require(self.steady_s is not None, "--agents needs --steady-s")
            require(
                self.pace and self.session_rate is None and self.request_limit is None,
                "--agents excludes --session-rate, --no-pace and --request-limit: leave those out",
            )
        require(self.pace or not self.warm_up_s, "--no-pace excludes --warm-up-s: leave one of them out")
        paced_only = (self.time_scale, self.timing, self.session_rate)
        require(
            self.pace or paced_only == (None, None, None),
            "--no-pace excludes --time-scale, --timing and --session-rate: leave those out",
        )

    @property
    def unrecorded_s(self) -> float:
        return given_or(self.warm_up_s, USUAL_WARM_UP_S if self.steady_s else 0.0)

    @property
    def measured_s(self) -> float | None:
        """The time that rates are over, where the load sets it."""
        if self.steady_s is None or self.request_limit is not None:
            return None
        return self.steady_s / (self.time_scale or 1.0)

    @property
    def most_in_flight(self) -> int | None:
        return self.concurrency_limit or (None if self.pace else UNPACED_CONCURRENCY)


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    prompt_format: Literal["ids", "chat", "messages", "responses"] = "ids"
    """Send token ids of exactly the recorded length, or text to /v1/chat/completions, /v1/messages or /v1/responses."""
    header_mode: Literal["auto", "none", "routing-key", "target-worker", AgentClient] = "auto"
    """Name each session in x-smg-routing-key, or as an agent's client does, or run --policy here and name a worker."""
    habit: tuple[Habit, ...] = ()
    """Also do what agents' clients do beside appending turns."""
    stream: bool = True
    """Take answers whole. TTFT and TPOT are then not measured."""
    stream_idle_timeout_s: float = 900.0
    """Fail a request after this long without a byte."""
    pool_poll_interval_s: float = 0.0
    """Write the answering workers' load and KV use to d-pool-timeseries.jsonl this often. 0 is off."""
    pool_poll_no_sessions: bool = False
    """Leave each session's resident tokens out of d-pool-timeseries.jsonl."""
    progress_interval_s: float = 30.0
    """Write a heartbeat to replay-progress.jsonl this often. 0 is off."""

    def __post_init__(self) -> None:
        require(
            "moving-marks" not in self.habit or self.prompt_format in ("chat", "messages"),
            "--habit moving-marks needs --prompt-format chat or messages, which have cache marks",
        )
        require(
            "shared-ids" not in self.habit or self.header_mode != "none",
            "--header-mode none excludes --habit shared-ids: leave one of them out",
        )
        require_positive(self, "stream_idle_timeout_s")
        require(
            self.stream or self.stream_idle_timeout_s == ClientSettings.stream_idle_timeout_s,
            "--no-stream excludes --stream-idle-timeout-s: leave one of them out",
        )
        require_not_negative(self, "pool_poll_interval_s", "progress_interval_s")
        require(
            self.pool_poll_interval_s > 0 or not self.pool_poll_no_sessions,
            "--pool-poll-no-sessions needs --pool-poll-interval-s",
        )


@dataclass(frozen=True, kw_only=True)
class TargetSettings:
    slo_ttft_s: float = 2.0
    """The fixed part of the TTFT target."""
    slo_ttft_prefill_factor: float = 1.5
    """The TTFT target also allows so many times a turn's ideal prefill time, which follows from --model-path and
    --hardware."""
    slo_tpot_ms: float = 50.0
    """The target for a turn's mean time per output token."""
    max_mean_latency_s: float = 30.0
    """A load counts as sustained only when mean latency is below this."""

    def __post_init__(self) -> None:
        require_not_negative(self, "slo_ttft_s", "slo_ttft_prefill_factor")
        require_positive(self, "slo_tpot_ms", "max_mean_latency_s")

    def ttft_limit_s(self, ideal_prefill_s: float) -> float:
        return self.slo_ttft_s + self.slo_ttft_prefill_factor * ideal_prefill_s
