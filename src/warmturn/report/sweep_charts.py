"""A sweep's goodput and attainment against its load, with error bars."""

from warmturn.measure.sweeps import SeedMean, Sweep, Value, format_value, is_number
from warmturn.report.axes import Axis, axis_from_zero, linear_axis, number_label, share_label
from warmturn.report.charts import HALF_WIDTH, Chart, colour_of, legend_of, shortened
from warmturn.report.svg import MARK_SHAPES, Plot, svg_of
from warmturn.report.sweeps import ATTAINMENT, GOODPUT, Metric

_LOAD_NAMES = {"session_rate": "sessions an hour", "concurrency_limit": "requests in flight"}
_LONGEST_TICK = 24


def sweep_charts(sweep: Sweep) -> list[Chart]:
    legend = legend_of(sweep.curves)
    return [
        Chart("Goodput: good turns a second", _draw(sweep, GOODPUT), legend),
        Chart("Attainment: the share of turns on target", _draw(sweep, ATTAINMENT), legend),
    ]


def _draw(sweep: Sweep, metric: Metric) -> str | None:
    places = list(dict.fromkeys(point.place for points in sweep.curves.values() for point in points))
    are_numbers = all(map(is_number, places))
    curves: list[list[tuple[float, SeedMean]]] = []
    for index, points in enumerate(sweep.curves.values()):
        # Names have no order, so their marks stand side by side and are not joined.
        offset = 0.6 * ((index + 0.5) / len(sweep.curves) - 0.5)
        curves.append([])
        for point in points:
            if seeds := point.mean_of(metric.of):
                x = float(point.place or 0) if are_numbers else places.index(point.place) + offset
                curves[-1].append((x, seeds))
    if not any(curves):
        return None

    if metric is ATTAINMENT:
        y_axis = linear_axis(0, 1.04, share_label)
    else:
        highest = max(seeds.mean + (seeds.deviation or 0) for curve in curves for _, seeds in curve)
        y_axis = axis_from_zero(highest, number_label)
    plot = Plot(HALF_WIDTH, 300, _x_axis(sweep.axis or "", places), y_axis)
    for index, curve in enumerate(curves):
        colour = colour_of(index)
        means = [(x, seeds.mean) for x, seeds in curve]
        # Curves often coincide, and marks of several shapes leave each in sight.
        plot.marks(means, colour, MARK_SHAPES[index % len(MARK_SHAPES)])
        if are_numbers and means:
            plot.line(means, colour)
        for x, seeds in curve:
            if seeds.deviation:
                low = max(y_axis.low, seeds.mean - seeds.deviation)
                high = min(y_axis.high, seeds.mean + seeds.deviation)
                plot.error_bar(x, low, high, colour)
    return svg_of([plot])


def _x_axis(setting: str, places: list[Value]) -> Axis:
    title = _LOAD_NAMES.get(setting, setting.replace("_", "-"))
    if all(map(is_number, places)):
        numbers = [float(place or 0) for place in places]
        padding = (max(numbers) - min(numbers)) / 20
        least_step = 1 if all(number.is_integer() for number in numbers) else 0
        return linear_axis(min(numbers) - padding, max(numbers) + padding, number_label, title, least_step)
    labels = [shortened(format_value(place), _LONGEST_TICK) if setting else "" for place in places]
    return Axis(-0.5, len(places) - 0.5, dict(enumerate(labels)), title)
