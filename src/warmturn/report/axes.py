"""A chart's axes: their ranges, and round numbers to mark on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_MOST_STEPS = 7
# This share of an axis's length keeps the outermost marks clear of the edges.
_PADDING = 0.05


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    # Labels, by the value at which each stands.
    ticks: dict[float, str]
    title: str = ""
    is_log: bool = False
    has_grid: bool = True

    def share_of(self, value: float) -> float:
        """Returns 0 at the low end of the axis, and 1 at the high end."""
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def linear_axis(low: float, high: float, label: Callable[[float], str], title: str = "", least_step: float = 0) -> Axis:
    if high <= low:
        # There is only one value to show.
        high = low + 1
    step = _round_step(max(least_step, (high - low) / _MOST_STEPS))
    multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(low, high, {multiple * step: label(multiple * step) for multiple in multiples}, title)


def axis_from_zero(highest: float, label: Callable[[float], str], title: str = "", least_step: float = 0) -> Axis:
    return linear_axis(0, highest * (1 + _PADDING), label, title, least_step)


def log_axis(lowest: float, highest: float, label: Callable[[float], str]) -> Axis:
    # The narrowest axis still has two ticks.
    padding = max(1.3, (highest / lowest) ** _PADDING)
    low = lowest / padding
    high = highest * padding
    steps = _steps_in_a_decade(high / low)
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    values = [step * 10.0**decade for decade in decades for step in steps]
    return Axis(low, high, {value: label(value) for value in values if low <= value <= high}, is_log=True)


def time_label(seconds: float) -> str:
    return f"{1000 * seconds:g} ms" if 0 < seconds < 1 else f"{seconds:,g} s"


def number_label(value: float) -> str:
    return f"{value:,.10g}"


def share_label(share: float) -> str:
    return f"{100 * share:g}%"


def _round_step(least: float) -> float:
    """Returns the smallest of ..., 0.5, 1, 2, 5, 10, ... that is at least `least`."""
    decade = 10.0 ** math.floor(math.log10(least))
    return next(step * decade for step in (1, 2, 5, 10) if step * decade >= least)


def _steps_in_a_decade(span: float) -> tuple[float, ...]:
    if span > 300:
        return (1,)
    if span > 8:
        return (1, 2, 5)
    return (1, 1.5, 2, 3, 4, 5, 7)
