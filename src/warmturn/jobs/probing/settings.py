"""Options of `calibrate`, and those that the probes share."""

from dataclasses import dataclass
from pathlib import Path

from warmturn.common.errors import require_positive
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
    """An idle built-in worker, vLLM or SGLang. May repeat, for workers that are alike. Left out, one is started."""
    output: Path | None = None
    """The profile to write, for --hardware. Defaults to calibration.json, or calibration-2.json if that is taken."""
    transfer: Path | None = None
    """A result of `probe transfer` on such workers, for the link's latency and bandwidth."""
    tp_size: int | None = None
    """Of a vLLM that does not report it."""
    max_step_tokens: int | None = None
    """The chunk size of a vLLM that does not report it, or of the worker that is started."""
    quantization: str | None = None
    """What such a vLLM was given as --quantization, if anything. Otherwise --dtype stands for its weights too."""
    longest_s: float = 3.0
    """Prompts grow until a prefill would take about this long."""

    def __post_init__(self) -> None:
        require_positive(self, "tp_size", "max_step_tokens", "longest_s")
        for url in self.url:
            require_url(url)
