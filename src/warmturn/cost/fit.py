"""Fits a worker's `StepTimes` to the points that `calibrate` measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from warmturn.cost.profile import Point
from warmturn.cost.steps import decode_seconds, front_end_seconds, intake_seconds, prefill_seconds, step_seconds
from warmturn.wire.info import StepTimes

_Vector = NDArray[np.float64]

_FITTED = [name for name in StepTimes.__struct_fields__ if name.endswith("_s")]
# Being a factor of e from the estimate costs as much as this relative error in one point. So what the points cannot
# tell apart stays near the estimate.
_PULL_OF_ESTIMATE = 0.02
_ROUNDS = 60
_FOLDS = 5
# For slopes by finite differences.
_NUDGE = 0.01


@dataclass(frozen=True)
class _Fit:
    """Step times for a lone request, and for turns that are served together. Only `least_prefill_s` differs.

    A lone request for one token ends sooner than any real turn: its token waits for no later launch, and the request
    before it has left the host's caches warm. So only the mixed points set the least time of a turn's prefill.
    """

    lone: StepTimes
    served: StepTimes

    def predict_s(self, point: Point, step_tokens: int) -> float:
        times = self.lone if point.kind == "prefill" else self.served
        return predict_s(times, point, step_tokens)


def predict_s(times: StepTimes, point: Point, step_tokens: int) -> float:
    if point.kind == "decode":
        return decode_seconds(times, point.batch, point.batch * point.cached_tokens)
    prompt_tokens = point.cached_tokens + point.new_tokens
    if point.kind == "prefill":
        prefill_s = prefill_seconds(times, point.cached_tokens, point.new_tokens, step_tokens)
        return intake_seconds(times, prompt_tokens) + prefill_s
    decode_s = decode_seconds(times, point.batch, point.batch_tokens)
    decodes = [(point.batch_tokens // point.batch, 1)] * point.batch
    chunks = [*decodes, (point.cached_tokens, point.new_tokens)]
    mixed_s = step_seconds(times, chunks, prompt_tokens, decode_s)
    if point.kind == "mixed_step":
        return mixed_s
    # On average it comes in the middle of a pass. With async scheduling it is too late for the next one too.
    waited_steps = 1.5 if times.has_async_scheduling else 0.5
    return front_end_seconds(times, prompt_tokens) + waited_steps * decode_s + mixed_s


def fit_step_times(estimate: StepTimes, points: Sequence[Point], step_tokens: int) -> StepTimes:
    """What is not in seconds stays as the estimate has it."""
    fit = _fit(estimate, points, step_tokens)
    return fit.served if any(point.kind == "mixed_step" for point in points) else fit.lone


def cross_validate(estimate: StepTimes, points: Sequence[Point], step_tokens: int) -> list[Point]:
    """Each point with what a fit to the other four fifths makes of it."""
    fits = []
    for fold in range(_FOLDS):
        others = [each for index, each in enumerate(points) if index % _FOLDS != fold]
        fits.append(_fit(estimate, others, step_tokens))
    return [
        replace(each, predicted_s=fits[index % _FOLDS].predict_s(each, step_tokens))
        for index, each in enumerate(points)
    ]


def least_squares(errors: Callable[[_Vector], _Vector], count: int, rounds: int) -> _Vector:
    """The `count` unknowns with the least squared errors, by Levenberg-Marquardt from zero."""
    unknowns = np.zeros(count)
    identity = np.eye(count)
    damping = 1.0
    for _ in range(rounds):
        residuals = errors(unknowns)
        slopes = [(errors(unknowns + _NUDGE * axis) - residuals) / _NUDGE for axis in identity]
        jacobian = np.stack(slopes, axis=1)
        step = np.linalg.solve(jacobian.T @ jacobian + damping * identity, jacobian.T @ residuals)
        tried = unknowns - step.clip(-1, 1)
        if (errors(tried) ** 2).sum() < (residuals**2).sum():
            unknowns = tried
            damping /= 3
        else:
            damping *= 4
    return unknowns


def _fit(estimate: StepTimes, points: Sequence[Point], step_tokens: int) -> _Fit:
    """On the logarithms, which keeps coefficients positive and errors relative."""
    measured_s = np.array([point.measured_s for point in points])
    scale = np.median(measured_s / [predict_s(estimate, point, step_tokens) for point in points])
    guess = _with_every_term(estimate)
    # The last unknown is what a turn's `least_prefill_s` has above a lone request's.
    start_s = scale * np.array([*(getattr(guess, name) for name in _FITTED), guess.least_prefill_s / 10])

    def fit_at(logs: _Vector) -> _Fit:
        *seconds, added_s = (start_s * np.exp(logs)).tolist()
        lone = replace(estimate, **dict(zip(_FITTED, seconds, strict=True)))
        return _Fit(lone, replace(lone, least_prefill_s=lone.least_prefill_s + added_s))

    def errors(logs: _Vector) -> _Vector:
        fit = fit_at(logs)
        predicted_s = np.array([fit.predict_s(each, step_tokens) for each in points])
        return np.concatenate([np.log(predicted_s / measured_s), _PULL_OF_ESTIMATE * logs])

    return fit_at(least_squares(errors, len(start_s), _ROUNDS))


def _with_every_term(estimate: StepTimes) -> StepTimes:
    """The fit multiplies, so it cannot raise a term from 0. Nor can it move a least time that no point is near."""
    step_s = decode_seconds(estimate, 1, 0)
    return replace(
        estimate,
        per_sequence_s=estimate.per_sequence_s or step_s / 100,
        least_prefill_s=max(estimate.least_prefill_s, 2 * step_s),
        request_s=estimate.request_s or step_s / 5,
        per_prompt_token_s=estimate.per_prompt_token_s or 3e-7,
        per_admitted_token_s=estimate.per_admitted_token_s or 3e-7,
    )
