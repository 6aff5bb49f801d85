"""Step times from measurements."""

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
_ROUNDS, _FOLDS = 60, 5


@dataclass(frozen=True)
class _Fit:
    """A lone request for one token is launched sooner than any turn, so only the mixed points set a turn's floor.

    Nothing is launched behind it, which its token would wait for, and the one before has left the host's caches warm.
    """

    lone: StepTimes
    served: StepTimes

    def predict_s(self, point: Point, step_tokens: int) -> float:
        return predict_s(self.lone if point.kind == "prefill" else self.served, point, step_tokens)


def predict_s(times: StepTimes, point: Point, step_tokens: int) -> float:
    if point.kind == "decode":
        return decode_seconds(times, point.batch, point.batch * point.cached_tokens)
    prompt_tokens = point.cached_tokens + point.new_tokens
    if point.kind == "prefill":
        prefill_s = prefill_seconds(times, point.cached_tokens, point.new_tokens, step_tokens)
        return intake_seconds(times, prompt_tokens) + prefill_s
    decode_s = decode_seconds(times, point.batch, point.batch_tokens)
    chunks = [(point.batch_tokens // point.batch, 1)] * point.batch + [(point.cached_tokens, point.new_tokens)]
    mixed_s = step_seconds(times, chunks, prompt_tokens, decode_s)
    if point.kind == "mixed_step":
        return mixed_s
    # It comes in the middle of a pass, on average.
    waited_steps = 0.5 + times.has_async_scheduling
    return front_end_seconds(times, prompt_tokens) + waited_steps * decode_s + mixed_s


def fit_step_times(estimate: StepTimes, points: Sequence[Point], step_tokens: int) -> StepTimes:
    """What is not in seconds stays as the estimate has it."""
    fit = _fit(estimate, points, step_tokens)
    return fit.served if any(point.kind == "mixed_step" for point in points) else fit.lone


def cross_validate(estimate: StepTimes, points: Sequence[Point], step_tokens: int) -> list[Point]:
    """Each point with what a fit to the other four fifths makes of it."""
    fits = [
        _fit(estimate, [each for index, each in enumerate(points) if index % _FOLDS != fold], step_tokens)
        for fold in range(_FOLDS)
    ]
    return [
        replace(each, predicted_s=fits[index % _FOLDS].predict_s(each, step_tokens))
        for index, each in enumerate(points)
    ]


def least_squares(errors: Callable[[_Vector], _Vector], count: int, rounds: int) -> _Vector:
    """The `count` unknowns with the least squared errors, by Levenberg-Marquardt from zero."""
    unknowns, damping, nudges = np.zeros(count), 1.0, np.eye(count)
    for _ in range(rounds):
        now = errors(unknowns)
        slopes = np.stack([(errors(unknowns + 0.01 * nudge) - now) / 0.01 for nudge in nudges], axis=1)
        tried = unknowns - np.linalg.solve(slopes.T @ slopes + damping * nudges, slopes.T @ now).clip(-1, 1)
        if (errors(tried) ** 2).sum() < (now**2).sum():
            unknowns, damping = tried, damping / 3
        else:
            damping *= 4
    return unknowns


def _fit(estimate: StepTimes, points: Sequence[Point], step_tokens: int) -> _Fit:
    """On the logarithms, which keeps coefficients positive and errors relative."""
    measured_s = np.array([point.measured_s for point in points])
    scale = np.median(measured_s / [predict_s(estimate, point, step_tokens) for point in points])
    guess = _with_every_term(estimate)
    # The last is what a turn's floor has above a lone request's.
    start_s = scale * np.array([*(getattr(guess, name) for name in _FITTED), guess.least_prefill_s / 10])

    def fit_at(logs: _Vector) -> _Fit:
        *seconds, added_s = (start_s * np.exp(logs)).tolist()
        lone = replace(estimate, **dict(zip(_FITTED, seconds, strict=True)))
        return _Fit(lone, replace(lone, least_prefill_s=lone.least_prefill_s + added_s))

    def errors(logs: _Vector) -> _Vector:
        fit = fit_at(logs)
        return np.concatenate(
            [np.log([fit.predict_s(each, step_tokens) for each in points] / measured_s), _PULL_OF_ESTIMATE * logs]
        )

    return fit_at(least_squares(errors, len(start_s), _ROUNDS))


def _with_every_term(estimate: StepTimes) -> StepTimes:
    """A term cannot grow from nothing, nor a floor that nothing touches."""
    step_s = decode_seconds(estimate, 1, 0)
    return replace(
        estimate,
        per_sequence_s=estimate.per_sequence_s or step_s / 100,
        least_prefill_s=max(estimate.least_prefill_s, 2 * step_s),
        request_s=estimate.request_s or step_s / 5,
        per_prompt_token_s=estimate.per_prompt_token_s or 3e-7,
        per_admitted_token_s=estimate.per_admitted_token_s or 3e-7,
    )
