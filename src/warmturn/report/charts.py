"""Charts as SVG text, to be inlined in one offline page."""

import colorsys
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from warmturn.measure.records import Record, Run
from warmturn.report.timeline import Stretch, worker_timelines

RUN_COLOURS = (
    *("#7b5ea7", "#2a7f9e", "#d9622b", "#4c9141", "#b23a68", "#6b6b6b"),
    *("#e0b000", "#14246e", "#35d0c5", "#f58fc6", "#6b3a10", "#a6d840"),
)
PHASE_COLOURS = {"waiting": "#d5d8dd", "pulling": "#d1225b", "prefill": "#eda63a", "decode": "#3d7cb8"}

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.family": ["sans-serif"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b4b9c1",
    "xtick.color": "#5b6370",
    "ytick.color": "#5b6370",
    "grid.color": "#eceef1",
    "axes.axisbelow": True,
}
_MOST_CURVE_POINTS = 400
# Past this a timeline is drawn as pixels, so that the page does not grow with the run.
_MOST_VECTOR_BARS = 3000


@dataclass(frozen=True)
class Chart:
    title: str
    # None where nothing was measured.
    svg: str | None
    # Colours by name.
    legend: dict[str, str] = field(default_factory=dict)


@contextmanager
def drawing(width_inches: float, height_inches: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        yield Figure((width_inches, height_inches), layout="constrained")


def colour_of(index: int) -> str:
    if index < len(RUN_COLOURS):
        return RUN_COLOURS[index]
    # Steps of the golden ratio never return to a hue.
    return to_hex(colorsys.hls_to_rgb(index * 0.618034 % 1, (0.3, 0.45, 0.6)[index % 3], 0.7))


def time_tick(seconds: float, position: object) -> str:
    return f"{seconds:g} s" if seconds >= 1 else f"{1000 * seconds:g} ms"


def distribution_chart(runs: Sequence[Run], seconds_of: Callable[[Record], float | None]) -> str | None:
    """The share of turns at or under each time. None where nothing was measured."""
    with drawing(5.2, 2.7) as figure:
        axes = figure.subplots()
        for index, run in enumerate(runs):
            measured = np.sort([value for each in run.records if not each.error and (value := seconds_of(each))])
            if len(measured):
                ranks = np.unique(np.linspace(0, len(measured) - 1, _MOST_CURVE_POINTS).round().astype(int))
                shares = np.r_[0, (ranks + 1) / len(measured)]
                colour = colour_of(index)
                axes.step(np.r_[measured[0], measured[ranks]], shares, where="post", color=colour, linewidth=1.8)
        if not axes.lines:
            return None
        _log_time_axis(axes)
        axes.set_ylim(0, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
        return svg_of(figure)


def attainment_chart(curves: dict[str, list[tuple[float, float]]], target: float) -> Chart:
    """From pairs of a load and the share of turns that were good at it."""
    legend = {name: colour_of(index) for index, name in enumerate(curves)}
    with drawing(10.8, 3.4) as figure:
        axes = figure.subplots()
        for name, points in curves.items():
            axes.plot(*zip(*points, strict=True), "o-", color=legend[name], markersize=4)
        axes.axhline(target, color="#5b6370", linewidth=0.8, linestyle="--")
        axes.set(xlim=(0, None), ylim=(max(0, 1 - 3 * (1 - target)), 1 + (1 - target) / 10))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
        return Chart("Good turns against sessions an hour, simulated", svg_of(figure), legend)


def timeline_chart(run: Run, duration_s: float) -> str | None:
    timelines = worker_timelines(run.records)
    if not timelines:
        return None
    workers = [worker.name for worker in run.summary.workers] or sorted(timelines)
    lanes = [max(3, 1 + max((each.lane for each in timelines.get(worker, [])), default=0)) for worker in workers]
    heights = [0.25 + 0.09 * min(count, 20) for count in lanes]
    with drawing(10.8, 0.45 + sum(heights)) as figure:
        panels = figure.subplots(len(workers), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, worker, lane_count in zip(panels, workers, lanes, strict=True):
            _draw_stretches(axes, timelines.get(worker, []))
            axes.set(xlim=(0, duration_s), ylim=(-0.6, lane_count - 0.4), yticks=[])
            axes.set_ylabel(worker, rotation=0, horizontalalignment="right", verticalalignment="center")
            axes.grid(axis="x")
        panels[-1].xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:g} s"))
        return svg_of(figure)


def _draw_stretches(axes: Axes, stretches: list[Stretch]) -> None:
    # A pull often takes less than a pixel, so it gets an outline and goes on top.
    for phase, colour in PHASE_COLOURS.items():
        bars = [
            [(each.start_s + x * each.duration_s, each.lane + y) for x, y in ((0, -0.4), (0, 0.4), (1, 0.4), (1, -0.4))]
            for each in stretches
            if each.phase == phase
        ]
        is_pull = phase == "pulling"
        axes.add_collection(
            PolyCollection(
                bars,
                color=colour,
                linewidth=0.7 * is_pull,
                zorder=2 + is_pull,
                rasterized=len(stretches) > _MOST_VECTOR_BARS,
            )
        )


def _log_time_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 8 else (1, 1.5, 2, 3, 4, 5, 7)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(FuncFormatter(time_tick))
    axes.xaxis.set_minor_formatter(NullFormatter())


def svg_of(figure: Figure) -> str:
    drawn = io.StringIO()
    figure.savefig(drawn, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return drawn.getvalue()[drawn.getvalue().index("<svg") :]
