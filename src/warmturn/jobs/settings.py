"""Options of `serve` and `profile`."""

from dataclasses import dataclass
from pathlib import Path

from warmturn.common.errors import require, require_not_negative, require_positive
from warmturn.routing.settings import DEFAULT_DIRECT_MAX_UNCACHED_TOKENS


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    output_root: Path = Path("outputs/serve")
    """Each start gets a folder in here for its processes' logs."""
    timeout_s: float = 1200.0
    """How long the fleet may take to start."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout_s")


@dataclass(frozen=True, kw_only=True)
class ProfileSettings:
    trace: Path | None = None
    """The trace to describe: sessions of Claude Code, Codex or OpenCode, a request log, a public trace, or ours."""
    output: Path | None = None
    """Also write every figure to this JSON file."""
    direct_max_uncached_tokens: int = DEFAULT_DIRECT_MAX_UNCACHED_TOKENS
    """Count a follow-up as able to skip the prefill worker when no more tokens than this are uncached."""
    metrics: Path | None = None
    """A run's records, to set against the ideal."""
    baseline_metrics: Path | None = None
    """A run's records, to compare request by request with --candidate-metrics."""
    candidate_metrics: Path | None = None
    """The records of the other run."""

    def __post_init__(self) -> None:
        require_not_negative(self, "direct_max_uncached_tokens")
        require(
            (self.baseline_metrics is None) == (self.candidate_metrics is None),
            "give both --baseline-metrics and --candidate-metrics, or neither",
        )
