"""Options for sampling and for generating traces."""

from dataclasses import dataclass
from typing import Literal

from warmturn.common.errors import require, require_not_negative, require_positive

MAX_GENERATED_REQUESTS = 2_000_000


@dataclass(frozen=True, kw_only=True)
class SampleSettings:
    session_sample_rate: float | None = None
    """The share of eligible sessions to take. Defaults to as many as fill the run."""
    target_duration_s: float = 600.0
    """Take sessions that start within this long. In a trace without a common clock, all start at 0."""
    start_time_s: float = 0.0
    """Take sessions that start from this time on."""
    min_turns: int = 1
    """Take sessions with at least this many turns."""
    max_requests: int | None = None
    """Take no more sessions than fit in this many requests."""
    sample_profile: Literal["default", "small-append"] = "default"
    """`small-append` presets the filters below to a long first prompt, short appends and high overlap."""
    min_initial_input_tokens: int | None = None
    """The shortest first prompt."""
    max_initial_input_tokens: int | None = None
    """The longest first prompt."""
    max_append_input_tokens: int | None = None
    """The most that any turn adds beyond the prompt and the answer before it."""
    max_output_tokens: int | None = None
    """The longest answer."""
    min_overlap_ratio: float | None = None
    """The least share of a later turn's prompt that the turn before it covers."""

    def __post_init__(self) -> None:
        require_positive(self, "session_sample_rate", "target_duration_s", "min_turns", "max_requests")
        require_not_negative(self, "start_time_s", "min_initial_input_tokens", "max_initial_input_tokens")
        require_not_negative(self, "max_append_input_tokens", "max_output_tokens", "min_overlap_ratio")
        require((self.session_sample_rate or 0) <= 1, "--session-sample-rate is a share, at most 1")
        require((self.min_overlap_ratio or 0) <= 1, "--min-overlap-ratio is a share, at most 1")


@dataclass(frozen=True, kw_only=True)
class AgentTraceSettings:
    session_count: int = 16
    """Main sessions. Sub-agents come on top."""
    turns_per_session: int = 12
    """The typical number of turns. Single sessions have from about half to twice as many."""
    system_prompt_tokens: int = 15_000
    """Tools and instructions, which every main session starts with."""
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
        require(
            self.session_count * self.turns_per_session <= MAX_GENERATED_REQUESTS,
            f"--session-count times --turns-per-session is over the limit of {MAX_GENERATED_REQUESTS}",
        )
