"""Summing up measurements, of which some may be missing."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct


class Distribution(Struct, frozen=True):
    count: int
    mean: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


def distribution(values: Iterable[float | None]) -> Distribution | None:
    measured = np.fromiter((value for value in values if value is not None), float)
    if len(measured) == 0:
        return None
    least, p50, p90, p95, p99, most = np.percentile(measured, [0, 50, 90, 95, 99, 100]).tolist()
    mean = float(measured.mean())
    return Distribution(count=len(measured), mean=mean, min=least, p50=p50, p90=p90, p95=p95, p99=p99, max=most)


def total(values: Iterable[int | None]) -> int | None:
    measured = [value for value in values if value is not None]
    return sum(measured) if measured else None


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
