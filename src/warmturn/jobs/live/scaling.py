"""Scaling a sample to the workers at hand, so that a comparison is busy, fits the context and ends soon.

The scales come from the analytic cost model and not from a measurement, so the same command on the same kind
of hardware always sends the same requests.
"""

import math
import random
from collections.abc import Callable
from dataclasses import replace

from warmturn.common.errors import UsageError, require
from warmturn.cost.architecture.reader import known_architecture
from warmturn.cost.configs import find_config
from warmturn.cost.steps import decode_share_seconds, prefill_seconds
from warmturn.measure.settings import LoadSettings
from warmturn.measure.workload import Pacing, pacing_of, prepare_workload
from warmturn.modelling.ideal_prefill import cpu_step_times
from warmturn.trace.model import Trace, TraceRequest
from warmturn.trace.reshape import scale_lengths, start_families_at
from warmturn.wire.info import StepTimes
from warmturn.worker.settings import ModelSettings

# For each mechanism: what the longest session spends in pauses, and at most on an idle fleet.
_PAUSES_S = 25.0
_SERVICE_S = 20.0
# The most work that either phase may bring to its half of the fleet.
_BUSY_S = 25.0
_TYPICAL_DECODE_BATCH = 3
_WITHOUT_PAUSES = Pacing(time_scale=None, uses_think_time=True, max_think_s=0)
_LENGTH_SCALES = (
    1.0,
    *(round(step * decade, 4) for decade in (0.1, 0.01, 0.001) for step in (7, 5, 4, 3, 2.5, 2, 1.5, 1.2, 1)),
)


def sample_size(worker_count: int) -> tuple[int, int]:
    """The fewest sessions and requests that fill a run."""
    sessions = max(8, 4 * worker_count)
    return sessions, 10 * sessions


def engine_step_times(model: ModelSettings) -> StepTimes | None:
    """For vLLM or SGLang on a CPU, where a trace at its own size would never end. On GPUs they get it as it is."""
    config = find_config(model.model_path) if model.device == "cpu" else None
    return cpu_step_times(model) if known_architecture(config) else None


def fit_to_workers(
    sample: Trace, load: LoadSettings, context_tokens: int | None, times: StepTimes | None, worker_count: int
) -> tuple[Trace, LoadSettings]:
    """Fill in the scales that were not given, and give sessions without a clock their starts.

    Without step times, lengths are only made to fit the context. With --leave-out-too-long they need not fit it.
    """
    context_tokens = context_tokens or _longest_tokens(sample)
    most_tokens = math.inf if load.leave_out_too_long else context_tokens
    length_scale = load.length_scale or _largest_length_scale(sample, most_tokens, times, worker_count)
    scaled = scale_lengths(sample, length_scale)
    require(
        _longest_tokens(scaled) <= most_tokens,
        f"at --length-scale {length_scale:g} the longest turn has {_longest_tokens(scaled)} tokens, "
        f"and the workers take {context_tokens}: lower it, drop it, or give --leave-out-too-long",
    )
    load = replace(load, length_scale=length_scale)
    if times is None:
        return sample, load
    if load.pace and load.time_scale is None:
        unscaled = prepare_workload(sample, load, context_tokens)
        pauses_s = max(_ends_s(unscaled.trace, unscaled.pacing, service_s=lambda _: 0))
        load = replace(load, time_scale=max(1, round(pauses_s / _PAUSES_S)))
    if load.time_scale is not None and not sample.has_common_clock and load.session_rate is None:
        lengths_s = _ends_s(scaled, pacing_of(sample, load), _service_time(scaled, times))
        starts_s = _overlapping_starts(lengths_s, load.seed)
        # The sample is on the trace's clock, which the run will divide by the time scale.
        sample = start_families_at(sample, [start_s * load.time_scale for start_s in starts_s])
    return sample, load


def _largest_length_scale(sample: Trace, most_tokens: float, times: StepTimes | None, worker_count: int) -> float:
    budget_s = _BUSY_S * max(1, worker_count / 2)
    for scale in _LENGTH_SCALES:
        trace = scale_lengths(sample, scale)
        if _longest_tokens(trace) > most_tokens:
            continue
        if times is None:
            return scale
        reusable = trace.reusable_tokens()
        prefill_s = sum(_prefill_s(request, reusable, times) for request in trace.requests)
        decode_s = sum(_decode_s(request, times, _TYPICAL_DECODE_BATCH) for request in trace.requests)
        longest_s = max(_ends_s(trace, _WITHOUT_PAUSES, _service_time(trace, times)))
        if max(prefill_s, decode_s) <= budget_s and longest_s <= _SERVICE_S:
            return scale
    raise UsageError("no --length-scale makes this sample fit these workers in a few minutes: sample less, or give one")


def _overlapping_starts(lengths_s: list[float], seed: int) -> list[float]:
    """Random starts, each such that its session is under way at the middle of the longest one."""
    generator = random.Random(seed)
    whole_s = max(lengths_s)
    return [
        generator.uniform(max(0, whole_s / 2 - length_s), min(whole_s / 2, whole_s - length_s))
        for length_s in lengths_s
    ]


def _ends_s(trace: Trace, pacing: Pacing, service_s: Callable[[TraceRequest], float]) -> list[float]:
    """When each family would end."""
    answered_s: dict[str | None, float] = {None: 0.0}
    for request in trace.requests:
        answered_s[request.request_id] = pacing.due_s(request, answered_s[request.after]) + service_s(request)
    return [max(answered_s[request.request_id] for request in family) for family in trace.families()]


def _service_time(trace: Trace, times: StepTimes) -> Callable[[TraceRequest], float]:
    reusable = trace.reusable_tokens()
    return lambda request: _prefill_s(request, reusable, times) + _decode_s(request, times, batch=1)


def _prefill_s(request: TraceRequest, reusable: dict[str, int], times: StepTimes) -> float:
    cached = reusable[request.request_id]
    return prefill_seconds(times, cached, request.input_length - cached)


def _decode_s(request: TraceRequest, times: StepTimes, batch: int) -> float:
    return decode_share_seconds(times, batch, request.input_length, request.output_length)


def _longest_tokens(trace: Trace) -> int:
    return max(request.input_length + request.output_length for request in trace.requests)
