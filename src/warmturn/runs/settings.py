"""Options of whole jobs."""

from dataclasses import dataclass
from pathlib import Path

from warmturn.common.errors import require, require_not_negative, require_positive
from warmturn.common.network import require_url
from warmturn.routing.settings import DEFAULT_DIRECT_MAX_UNCACHED_TOKENS


@dataclass(frozen=True, kw_only=True)
class LiveSettings:
    trace: Path | None = None
    """A trace in any format that `profile` reads. Defaults to a generated agent trace."""
    use_trace_as_sample: bool = False
    """Replay the whole trace, without sampling."""
    output_root: Path = Path("outputs/live")
    """Each run gets a folder of its own in here."""
    timeout_s: float = 1200.0
    """How long the fleet may take to start."""
    request_timeout_s: float | None = None
    """How long one request may take. Defaults to --timeout-s."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout_s", "request_timeout_s")


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    trace: Path
    """A trace in any format that `profile` reads."""
    output: Path
    """One JSON line for each request. The summary goes to this path plus .summary.json."""
    router_url: str | None = None
    """An OpenAI-compatible server. Left out, our router is started over the running fleet."""
    model: str | None = None
    """The model name to ask for. Defaults to the first that the server lists."""
    label: str | None = None
    """What reports call this run. Defaults to the output's name, or to the mechanism."""
    timeout_s: float = 600.0
    """How long one request may take."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout_s")
        if self.router_url is not None:
            require_url(self.router_url)


@dataclass(frozen=True, kw_only=True)
class SimulateSettings:
    trace: Path | None = None
    """A trace in any format that `profile` reads. Defaults to a generated agent trace."""
    output: Path | None = None
    """One JSON line for each request. The summary goes to this path plus .summary.json."""
    label: str | None = None
    """What reports call this run. Defaults to the mechanism and the policy."""
    cold_start: bool = False
    """Sessions that are under way compute their history in the warm-up, as in `replay`. Otherwise it takes no time."""


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    trace: Path | None = None
    """A trace in any format that `profile` reads. Defaults to a generated agent trace."""
    output: Path | None = None
    """Write the ranking to this JSON file, and a page beside it."""
    write_fleet: Path | None = None
    """Save the winner as a file for --fleet."""
    attainment: float = 0.9
    """The share of turns that must meet the targets."""
    screen_turns: int = 4000
    """Turns in each short run, by which every layout is screened."""
    confirm_turns: int = 12_000
    """Turns in each run by which the leaders are confirmed. The winner's working day has up to 30 times as many."""
    seeds: int = 3
    """On how many seeds the leaders are confirmed, and the winner's rate must hold."""
    jobs: int | None = None
    """Processes to simulate in. Defaults to all cores."""

    def __post_init__(self) -> None:
        require(
            0 < self.attainment < 1, f"--attainment is a share between 0 and 1, such as 0.9, not {self.attainment:g}"
        )
        require_positive(self, "seeds", "jobs")
        require(min(self.screen_turns, self.confirm_turns) >= 50, "--screen-turns and --confirm-turns are at least 50")
        require(
            self.output is None or self.output.suffix != ".html",
            f"{self.output} is where the page goes: name a .json file",
        )

    @property
    def page(self) -> Path | None:
        return self.output and self.output.with_suffix(".html")


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    output_root: Path = Path("outputs/serve")
    """Each start gets a folder in here for its processes' logs."""
    timeout_s: float = 1200.0
    """How long the fleet may take to start."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout_s")


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    timeout_s: float = 600.0
    """How long one request may take."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout_s")


@dataclass(frozen=True, kw_only=True)
class ProfileSettings:
    trace: Path | None = None
    """Bailian, Mooncake, Claude Code (file or folder), Dynamo, TraceLab, Azure, BurstGPT, a request log, or ours.
    Plain or gzipped."""
    output: Path | None = None
    """Also write every figure to this JSON file."""
    direct_max_uncached_tokens: int = DEFAULT_DIRECT_MAX_UNCACHED_TOKENS
    """A follow-up could skip the prefill worker when no more than this is uncached."""
    metrics: Path | None = None
    """A run's records, to set against the ideal."""
    baseline_metrics: Path | None = None
    """One of two runs to compare request by request."""
    candidate_metrics: Path | None = None
    """The other."""

    def __post_init__(self) -> None:
        require_not_negative(self, "direct_max_uncached_tokens")
        require(
            (self.baseline_metrics is None) == (self.candidate_metrics is None),
            "give both --baseline-metrics and --candidate-metrics, or neither",
        )
