"""All that a simulation knows of one kind of worker. `calibrate` writes it to a file."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from warmturn.common.errors import require
from warmturn.common.lines import load_document
from warmturn.cost.dtypes import DataTypes
from warmturn.wire.info import Seconds, StepTimes

FORMAT_VERSION = 1
USUAL_LINK_BYTES_PER_S = 25e9
# For each rank.
USUAL_HOST_BYTES_PER_S = 40e9
USUAL_STEP_TOKENS = 8192

_Count = Annotated[int, Meta(ge=1, le=2**60)]
_Rate = Annotated[float, Meta(ge=1, le=1e18)]


class Point(Struct, frozen=True, kw_only=True):
    """One measurement.

    prefill: the TTFT of a lone request.
    decode: the time between tokens in a batch.
    mixed_prefill: the TTFT of a request beside a batch of decodes.
    mixed_step: the step in which that request is served with them.
    """

    kind: Literal["prefill", "decode", "mixed_prefill", "mixed_step"]
    batch: int = 1
    # The context of the decodes beside a request, in all.
    batch_tokens: int = 0
    cached_tokens: int
    new_tokens: int = 1
    measured_s: float
    # By a fit that had not seen this point.
    predicted_s: float | None = None


class CostProfile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal["warmturn-calibration"] = "warmturn-calibration"
    format_version: int = FORMAT_VERSION
    model: str
    hardware: str
    origin: str
    # Of the worker that was measured. An estimate has neither, and nor has an early file.
    engine: str | None = None
    types: DataTypes | None = None
    # It was a vLLM that reported --enforce-eager.
    is_eager: bool = False
    tp_size: _Count = 1
    step_times: StepTimes
    max_step_tokens: _Count = USUAL_STEP_TOKENS
    # Left out, the simulation chooses.
    block_tokens: _Count | None = None
    context_tokens: _Count
    kv_bytes_per_token: _Count
    # With more ranks than KV heads, each token is kept so many times.
    kv_copies: _Count = 1
    state_bytes: Annotated[int, Meta(ge=0, le=2**60)] = 0
    cache_bytes: _Count
    host_bytes_per_s: _Rate = USUAL_HOST_BYTES_PER_S
    link_latency_s: Seconds = 0.005
    link_bytes_per_s: _Rate = USUAL_LINK_BYTES_PER_S
    is_link_measured: bool = False
    points: list[Point] = []

    def __post_init__(self) -> None:
        if not self.step_times.per_token_s or not self.step_times.weights_s:
            raise ValueError("`per_token_s` and `weights_s` must be above 0")

    @property
    def gpu_count(self) -> int:
        return self.tp_size * self.step_times.dp_size

    @property
    def link_in_words(self) -> str:
        origin = "measured" if self.is_link_measured else "assumed"
        return f"{self.link_bytes_per_s / 1e9:.3g} GB/s after {self.link_latency_s * 1e3:.3g} ms, {origin}"


class _KnownCoefficients(Struct):
    """Workers may tell each other of new coefficients, but in a file an unknown one is a misspelling."""

    step_times: dict[str, float | bool]

    def __post_init__(self) -> None:
        if unknown := self.step_times.keys() - StepTimes.__struct_fields__:
            raise ValueError(f"`step_times` has an unknown field {min(unknown)!r}")


def load_profile(path: Path) -> CostProfile:
    profile = load_document(path, CostProfile, FORMAT_VERSION)
    load_document(path, _KnownCoefficients, FORMAT_VERSION)
    least_bytes = (profile.block_tokens or 64) * profile.kv_bytes_per_token
    require(profile.cache_bytes >= least_bytes, f"{path}: `cache_bytes` cannot hold one block")
    return profile
