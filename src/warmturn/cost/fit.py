"""Step times from measurements."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from warmturn.cost.profile import Point
from warmturn.cost.steps import decode_seconds, intake_seconds, prefill_seconds
from warmturn.wire.info import StepTimes

_FITTED = [name for name in StepTimes.__struct_fields__ if name.endswith("_s")]
# Being a factor of e from the estimate costs as much as this relative error in one point. So what the points cannot
# tell apart stays near the estimate.
_PULL_OF_ESTIMATE = 0.02
_ROUNDS, _FOLDS = 60, 5


def predict_s(times: StepTimes, point: Point, step_tokens: int) -> float:
    if point.kind == "decode":
        return decode_seconds(times, point.batch, point.batch * point.cached_tokens)
    prompt_tokens = point.cached_tokens + point.new_tokens
    return intake_seconds(times, prompt_tokens) + prefill_seconds(
        times, point.cached_tokens, point.new_tokens, step_tokens
    )


def fit_step_times(estimate: StepTimes, points: Sequence[Point], step_tokens: int) -> StepTimes:
    """Levenberg-Marquardt on the logarithms, which keeps coefficients positive and errors relative."""
    measured_s = np.array([point.measured_s for point in points])
    scale = np.median(measured_s / [predict_s(estimate, point, step_tokens) for point in points])
    start_s = scale * np.array([getattr(_with_every_term(estimate), name) for name in _FITTED])

    def times_at(logs: NDArray[np.float64]) -> StepTimes:
        return replace(estimate, **dict(zip(_FITTED, (start_s * np.exp(logs)).tolist(), strict=True)))

    def errors(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        times = times_at(logs)
        return np.concatenate(
            [np.log([predict_s(times, each, step_tokens) for each in points] / measured_s), _PULL_OF_ESTIMATE * logs]
        )

    logs, damping, nudges = np.zeros(len(_FITTED)), 1.0, np.eye(len(_FITTED))
    for _ in range(_ROUNDS):
        now = errors(logs)
        slopes = np.stack([(errors(logs + 0.01 * nudge) - now) / 0.01 for nudge in nudges], axis=1)
        tried = logs - np.linalg.solve(slopes.T @ slopes + damping * nudges, slopes.T @ now).clip(-1, 1)
        logs, damping = (tried, damping / 3) if (errors(tried) ** 2).sum() < (now**2).sum() else (logs, damping * 4)
    return times_at(logs)


def cross_validate(estimate: StepTimes, points: Sequence[Point], step_tokens: int) -> list[Point]:
    """Each point with what a fit to the other four fifths makes of it."""
    fits = [
        fit_step_times(estimate, [each for index, each in enumerate(points) if index % _FOLDS != fold], step_tokens)
        for fold in range(_FOLDS)
    ]
    return [
        replace(each, predicted_s=predict_s(fits[index % _FOLDS], each, step_tokens))
        for index, each in enumerate(points)
    ]


def _with_every_term(estimate: StepTimes) -> StepTimes:
    """A term cannot grow from nothing, nor a floor that nothing touches."""
    step_s = decode_seconds(estimate, 1, 0)
    return replace(
        estimate,
        per_sequence_s=estimate.per_sequence_s or step_s / 100,
        least_prefill_s=max(estimate.least_prefill_s, 2 * step_s),
        request_s=estimate.request_s or step_s / 5,
        per_prompt_token_s=estimate.per_prompt_token_s or 3e-7,
    )
