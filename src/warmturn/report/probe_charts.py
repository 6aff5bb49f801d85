"""One chart for each probe."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from warmturn.probes.results import EvictionResult, InterferenceResult, ProbeResult, TransferResult
from warmturn.report.charts import RUN_COLOURS, Chart, colour_of, drawing, svg_of, time_tick


def probe_chart(group: Sequence[ProbeResult]) -> Chart:
    with drawing(10.8, 2.9) as figure:
        axes = figure.subplots()
        if isinstance(group[0], TransferResult):
            title, legend = "Hand-off time against prompt tokens", _draw_transfer(axes, group[0])
        elif isinstance(group[0], InterferenceResult):
            title, legend = "Interference index against injected tokens", _draw_interference(axes, group[0])
        else:
            results = [result for result in group if isinstance(result, EvictionResult)]
            title, legend = "Cached tokens of each probe, in the order sent", _draw_eviction(axes, results)
        axes.set_ylim(bottom=0)
        axes.grid()
        return Chart(title, svg_of(figure) if legend else None, legend)


def _draw_transfer(axes: Axes, result: TransferResult) -> dict[str, str]:
    rows = [row for row in result.raw if row.ok and row.t_transfer_s]
    if not rows:
        return {}
    sizes = [row.input_tokens for row in rows]
    axes.plot(sizes, [row.t_transfer_s or 0 for row in rows], "o", color=RUN_COLOURS[1], alpha=0.6, markersize=5)
    legend = {"each hand-off": RUN_COLOURS[1]}
    if fit := result.fit:
        axes.plot([0, max(sizes)], [fit.latency_s, fit.latency_s + max(sizes) / fit.tokens_per_s], color=RUN_COLOURS[2])
        legend["fitted"] = RUN_COLOURS[2]
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: f"{tokens:,.0f}"))
    axes.yaxis.set_major_formatter(FuncFormatter(time_tick))
    return legend


def _draw_interference(axes: Axes, result: InterferenceResult) -> dict[str, str]:
    measured = [window for window in result.windows if window.interference_index and window.prefill_size > 0]
    legend = {name: colour_of(index) for index, name in enumerate(dict.fromkeys(each.variant for each in measured))}
    for variant, colour in legend.items():
        points = {each.prefill_size: each.interference_index or 0 for each in measured if each.variant == variant}
        axes.plot(list(points), list(points.values()), "o-", color=colour)
    if measured:
        sizes = sorted({window.prefill_size for window in measured})
        axes.axhline(1, color="#5b6370", linewidth=0.8, linestyle="--")
        axes.set_xscale("log")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.xaxis.set_minor_locator(NullLocator())
    return legend


def _draw_eviction(axes: Axes, results: list[EvictionResult]) -> dict[str, str]:
    width = 0.8 / len(results)
    for index, result in enumerate(results):
        cached = [request.cached_tokens or 0 for request in result.probe_requests]
        places = [number + 0.6 + (index + 0.5) * width for number in range(len(cached))]
        axes.bar(places, cached, width, color=colour_of(index))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return {result.label: colour_of(index) for index, result in enumerate(results)}
