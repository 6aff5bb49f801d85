"""One chart for each probe."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from warmturn.probes.results import EvictionResult, InterferenceResult, ProbeResult, TransferResult
from warmturn.report.axes import axis_from_zero, linear_axis, log_axis, number_label, time_label
from warmturn.report.charts import FULL_WIDTH, Chart, colour_of, legend_of
from warmturn.report.svg import Plot, Position, svg_of

_HEIGHT = 250


def probe_chart(group: Sequence[ProbeResult]) -> Chart:
    if isinstance(group[0], TransferResult):
        return _transfer_chart(group[0])
    if isinstance(group[0], InterferenceResult):
        return _interference_chart(group[0])
    return _eviction_chart([result for result in group if isinstance(result, EvictionResult)])


def _transfer_chart(result: TransferResult) -> Chart:
    title = "Hand-off time against prompt tokens"
    handoffs = [(row.input_tokens, row.t_transfer_s) for row in result.raw if row.ok and row.t_transfer_s]
    if not handoffs:
        return Chart(title, None)
    most_tokens = max(tokens for tokens, _ in handoffs)
    fitted = []
    if fit := result.fit:
        fitted = [(tokens, fit.latency_s + tokens / fit.tokens_per_s) for tokens in (0, most_tokens)]
    longest_s = max(seconds for _, seconds in handoffs + fitted)

    token_axis = axis_from_zero(most_tokens, number_label, least_step=1)
    plot = Plot(FULL_WIDTH, _HEIGHT, token_axis, axis_from_zero(longest_s, time_label))
    legend = {"each hand-off": colour_of(1)}
    plot.marks(handoffs, legend["each hand-off"])
    if fitted:
        legend["fitted"] = colour_of(2)
        plot.line(fitted, legend["fitted"])
    return Chart(title, svg_of([plot]), legend)


def _interference_chart(result: InterferenceResult) -> Chart:
    title = "Interference index against injected tokens"
    curves: defaultdict[str, list[Position]] = defaultdict(list)
    for window in result.windows:
        if window.interference_index and window.prefill_size > 0:
            curves[window.variant].append((window.prefill_size, window.interference_index))
    if not curves:
        return Chart(title, None)
    sizes, indices = zip(*(position for curve in curves.values() for position in curve), strict=True)

    size_axis = log_axis(min(sizes), max(sizes), number_label)
    size_axis = replace(size_axis, ticks={size: number_label(size) for size in sizes})
    plot = Plot(FULL_WIDTH, _HEIGHT, size_axis, axis_from_zero(max(1, *indices), number_label))
    # An index of 1 is no interference.
    plot.reference_line(1)
    legend = legend_of(curves)
    for variant, curve in curves.items():
        plot.line(sorted(curve), legend[variant])
        plot.marks(curve, legend[variant])
    return Chart(title, svg_of([plot]), legend)


def _eviction_chart(results: list[EvictionResult]) -> Chart:
    cached_tokens = [[request.cached_tokens or 0 for request in result.probe_requests] for result in results]
    probe_axis = linear_axis(0.5, max(map(len, cached_tokens)) + 0.5, number_label, least_step=1)
    most_tokens = max(max(counts, default=0) for counts in cached_tokens)
    plot = Plot(FULL_WIDTH, _HEIGHT, probe_axis, axis_from_zero(most_tokens, number_label, least_step=1))
    # The results' columns stand side by side, around each probe's number.
    width = 0.8 / len(results)
    for index, counts in enumerate(cached_tokens):
        offset = (index + 0.5) * width - 0.4
        tops = [(number + offset, count) for number, count in enumerate(counts, start=1)]
        plot.columns(tops, width, colour_of(index))
    legend = legend_of(result.label for result in results)
    return Chart("Cached tokens of each probe, in the order sent", svg_of([plot]), legend)
