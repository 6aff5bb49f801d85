"""Options of `benchmark-live` and `replay`."""

from dataclasses import dataclass
from pathlib import Path

from warmturn.common.errors import require_positive
from warmturn.common.flags import naming_flag
from warmturn.common.network import require_url


@dataclass(frozen=True, kw_only=True)
class LiveSettings:
    trace: Path | None = None
    """A file or folder in any format that `profile` reads. Defaults to generated agent sessions."""
    use_trace_as_sample: bool = False
    """Replay the whole trace, without sampling."""
    output_root: Path = Path("outputs/live")
    """Each run gets a folder in here."""
    timeout_s: float = 1200.0
    """How long the fleet may take to start."""
    request_timeout_s: float | None = None
    """How long one request may take. Defaults to --timeout-s."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout_s", "request_timeout_s")


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    trace: Path
    """A file or folder in any format that `profile` reads."""
    output: Path
    """The file for the records, one JSON line for each request. The summary goes to this path plus .summary.json."""
    router_url: str | None = None
    """Any OpenAI-compatible server. Defaults to our router, started over the running fleet that the other flags
    describe."""
    model: str | None = None
    """The model name to ask for. Defaults to the first that the server lists."""
    label: str | None = None
    """What reports call this run. Defaults to the output's name, or to the mechanism without --router-url."""
    timeout_s: float = 600.0
    """How long one request may take. Each retry has as long again."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout_s")
        if self.router_url is not None:
            with naming_flag("router_url"):
                require_url(self.router_url)
