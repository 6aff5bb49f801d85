"""All that a simulation knows of one kind of worker. `calibrate` writes it to a file."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from warmturn.common.lines import load_document
from warmturn.wire.info import Seconds, StepTimes

FORMAT_VERSION = 1
USUAL_LINK_BYTES_PER_S = 25e9

_Count = Annotated[int, Meta(ge=1, le=2**60)]
_Rate = Annotated[float, Meta(ge=1, le=1e18)]


class Point(Struct, frozen=True, kw_only=True):
    """One measurement: the TTFT of a lone request, or the time between tokens in a batch."""

    kind: Literal["prefill", "decode"]
    batch: int = 1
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
    tp_size: _Count = 1
    step_times: StepTimes
    max_step_tokens: _Count = 8192
    # Left out, the simulation chooses.
    block_tokens: _Count | None = None
    context_tokens: _Count
    kv_bytes_per_token: _Count
    # With more ranks than KV heads, each token is kept so many times.
    kv_copies: _Count = 1
    state_bytes: Annotated[int, Meta(ge=0, le=2**60)] = 0
    cache_bytes: _Count
    host_bytes_per_s: _Rate = 40e9
    link_latency_s: Seconds = 0.005
    link_bytes_per_s: _Rate = USUAL_LINK_BYTES_PER_S
    is_link_measured: bool = False
    points: list[Point] = []


def load_profile(path: Path) -> CostProfile:
    return load_document(path, CostProfile, FORMAT_VERSION)
