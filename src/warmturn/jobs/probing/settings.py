"""Options of `calibrate`, and those that the probes share."""

from dataclasses import dataclass
from pathlib import Path

from warmturn.common.errors import require_positive
from warmturn.common.flags import naming_flag
from warmturn.common.network import require_url


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    timeout_s: float = 600.0
    """How long one request may take."""

    def __post_init__(self) -> None:
        require_positive(self, "timeout_s")


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings:
    url: tuple[str, ...] = ()
    """An idle vLLM, SGLang or built-in worker. Several must be alike. Defaults to a built-in worker that is started for
    it."""
    output: Path | None = None
    """The profile to write, for --hardware. Defaults to calibration.json, or the next free name."""
    transfer: Path | None = None
    """A result of `probe transfer` on such workers, for the link's latency and bandwidth."""
    tp_size: int | None = None
    """The tensor-parallel size, of a vLLM that does not report it."""
    max_step_tokens: int | None = None
    """The tokens in one forward pass, of a vLLM that does not report them, or of the worker that is started."""
    quantization: str | None = None
    """The --quantization of a vLLM that does not report it. Without one, --dtype stands for the weights too."""
    longest_s: float = 3.0
    """Prompts grow until a prefill would take about this long."""

    def __post_init__(self) -> None:
        require_positive(self, "tp_size", "max_step_tokens", "longest_s")
        for url in self.url:
            with naming_flag("url"):
                require_url(url)
