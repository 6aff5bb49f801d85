"""Options for sampling and for generating traces."""

from dataclasses import dataclass
from typing import Literal

from warmturn.common.errors import require, require_not_negative, require_positive

MAX_GENERATED_REQUESTS = 2_000_000
DEFAULT_SAMPLE_RATE = 0.01
USUAL_WINDOW_S = 600.0

_MAX_GENERATED_S = 366 * 86_400

SampleProfile = Literal["default", "small-append"]


@dataclass(frozen=True, kw_only=True)
class SampleSettings:
    session_sample_rate: float | None = None
    """The share of eligible sessions to take. Defaults to 0.01, or to what fills the run in `benchmark-live`."""
    target_duration_s: float | None = None
    """Take sessions that start within this long. Defaults to 600, or to any time for agents' own sessions."""
    start_time_s: float = 0.0
    """Take sessions that start from this time on. In a trace without a common clock, all start at 0."""
    min_turns: int = 1
    """Take sessions with at least this many turns."""
    max_requests: int | None = None
    """Take no more sessions than fit in this many requests."""
    sample_profile: SampleProfile = "default"
    """`small-append` presets a first prompt of at least 2048 tokens, appends of at most 2048 and an overlap of 0.75."""
    min_initial_input_tokens: int | None = None
    """Take sessions whose first prompt has at least so many tokens."""
    max_initial_input_tokens: int | None = None
    """Take sessions whose first prompt has at most so many tokens."""
    max_append_input_tokens: int | None = None
    """Take sessions in which no turn adds more than this to the prompt and the answer before it."""
    max_output_tokens: int | None = None
    """Take sessions with no longer answer than this."""
    min_overlap_ratio: float | None = None
    """Take sessions in which each turn covers at least this share of the next one's prompt."""

    def __post_init__(self) -> None:
        require_positive(self, "session_sample_rate", "target_duration_s", "min_turns", "max_requests")
        require_not_negative(self, "start_time_s", "min_initial_input_tokens", "max_initial_input_tokens")
        require_not_negative(self, "max_append_input_tokens", "max_output_tokens", "min_overlap_ratio")
        require((self.session_sample_rate or 0) <= 1, "--session-sample-rate takes a share, at most 1")
        require((self.min_overlap_ratio or 0) <= 1, "--min-overlap-ratio takes a share, at most 1")


@dataclass(frozen=True, kw_only=True)
class AgentTraceSettings:
    session_count: int = 16
    """How many main sessions. Sub-agents come on top."""
    turns_per_session: int = 12
    """The typical number of turns. Single sessions have from about half to twice as many."""
    system_prompt_tokens: int = 15_000
    """The length of the tools and instructions that every main session starts with."""
    compaction_tokens: int = 160_000
    """A session whose prompt would pass this starts again from the system prompt and a summary."""
    subagent_probability: float = 0.02
    """The chance that a turn starts a sub-agent."""
    seed: int = 0
    """The same seed gives the same trace."""

    def __post_init__(self) -> None:
        require_positive(self, "session_count", "turns_per_session", "system_prompt_tokens", "compaction_tokens")
        require(0 <= self.subagent_probability <= 1, "--subagent-probability must be from 0 to 1")
        require(
            2 * self.system_prompt_tokens <= self.compaction_tokens <= 5_000_000,
            "--compaction-tokens must be at least twice --system-prompt-tokens, and at most 5000000",
        )
        _require_few_enough(self.session_count * self.turns_per_session)


@dataclass(frozen=True, kw_only=True)
class FixedLengthSettings:
    initial_input_length: int = 10_000
    """The tokens of every first prompt."""
    append_input_length: int = 1000
    """The tokens that each later prompt adds to the one before and its answer."""
    output_length: int = 1000
    """The tokens of every answer."""

    def __post_init__(self) -> None:
        require_positive(self, "initial_input_length", "output_length")
        require_not_negative(self, "append_input_length")


@dataclass(frozen=True, kw_only=True)
class SmallAppendSettings:
    session_count: int = 8
    """How many sessions. They share nothing."""
    turns_per_session: int = 3
    """How many turns each session has."""
    inter_turn_gap_s: float = 1.0
    """The pause between a session's turns."""
    session_stagger_s: float = 0.1
    """The time between the starts of sessions."""

    def __post_init__(self) -> None:
        require_positive(self, "session_count", "turns_per_session")
        require_not_negative(self, "inter_turn_gap_s", "session_stagger_s")
        _require_few_enough(self.session_count * self.turns_per_session)
        span_s = self.session_count * self.session_stagger_s + self.turns_per_session * self.inter_turn_gap_s
        require(
            span_s <= _MAX_GENERATED_S,
            "--inter-turn-gap-s and --session-stagger-s make the trace over a year long: lower them",
        )


def _require_few_enough(request_count: int) -> None:
    require(
        request_count <= MAX_GENERATED_REQUESTS,
        f"--session-count times --turns-per-session is over the limit of {MAX_GENERATED_REQUESTS}: lower one of them",
    )
