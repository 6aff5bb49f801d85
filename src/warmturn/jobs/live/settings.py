"""Options of `benchmark-live` and `replay`."""

from dataclasses import dataclass
from pathlib import Path

from warmturn.common.errors import require_positive
from warmturn.common.network import require_url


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
