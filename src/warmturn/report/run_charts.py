"""The charts of single runs: how their times are distributed, and what each worker did when."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from warmturn.measure.records import Record, Run
from warmturn.report.axes import Axis, linear_axis, log_axis, share_label, time_label
from warmturn.report.charts import FULL_WIDTH, HALF_WIDTH, Chart, colour_of, shortened
from warmturn.report.svg import Plot, Position, svg_of
from warmturn.report.timeline import Stretch, worker_timelines

PHASE_COLOURS = {"waiting": "#d5d8dd", "pulling": "#d1225b", "prefill": "#eda63a", "decode": "#3d7cb8"}

_DISTRIBUTIONS: dict[str, Callable[[Record], float | None]] = {
    "Time to first token, first turns": lambda record: record.ttft_s if record.turn == 1 else None,
    "Time to first token, later turns": lambda record: record.ttft_s if record.turn > 1 else None,
    "Newcomers' wait to be let in": lambda record: record.waited_s if record.is_newcomer else None,
    "Time per output token": lambda record: record.tpot_s,
    "Latency of the whole turn": lambda record: record.latency_s,
}
_MOST_CURVE_POINTS = 400

# A timeline's bars are rounded to so many slices of the run. It gets fewer while it has too many bars, so that
# the page does not grow with the run.
_SLICE_COUNTS = (1024, 512, 256, 128, 64)
_MOST_BARS = 30_000
_LANE_HEIGHT = 9
# Past this many lanes, a worker's get thinner.
_MOST_FULL_LANES = 20
# In characters. Names of the usual length all get the same room, so the timelines of several runs line up.
_USUAL_WORKER_NAME = 10
_LONGEST_WORKER_NAME = 32

# The first slice of each bar and the one after its last, by phase and lane.
_Bars = dict[str, dict[int, list[tuple[int, int]]]]


def distribution_charts(runs: Sequence[Run]) -> list[Chart]:
    return [Chart(title, _draw_distribution(runs, seconds_of)) for title, seconds_of in _DISTRIBUTIONS.items()]


def timeline_charts(runs: Sequence[Run]) -> list[Chart]:
    """Returns a chart for each run, all on one time axis. There are none if no worker reported its phases."""
    duration_s = max(run.summary.duration_s for run in runs)
    charts = [Chart(run.summary.label, _draw_timeline(run, duration_s)) for run in runs]
    return charts if any(chart.svg for chart in charts) else []


def _draw_distribution(runs: Sequence[Run], seconds_of: Callable[[Record], float | None]) -> str | None:
    curves = {}
    for index, run in enumerate(runs):
        measured = [seconds_of(record) for record in run.records if not record.error]
        # A logarithmic axis has no place for 0.
        if times_s := sorted(seconds for seconds in measured if seconds and seconds > 0):
            curves[colour_of(index)] = _cumulative_steps(times_s)
    if not curves:
        return None
    shown_s = [seconds for curve in curves.values() for seconds, _ in curve]
    plot = Plot(HALF_WIDTH, 230, log_axis(min(shown_s), max(shown_s), time_label), linear_axis(0, 1.02, share_label))
    for colour, curve in curves.items():
        plot.line(curve, colour)
    return svg_of([plot])


def _cumulative_steps(sorted_times_s: list[float]) -> list[Position]:
    """Returns the corners of a staircase: the share of the times that are at or under each."""
    count = len(sorted_times_s)
    ranks = np.linspace(0, count - 1, min(count, _MOST_CURVE_POINTS)).round().astype(int)
    corners = []
    share = 0.0
    for rank in ranks.tolist():
        corners.append((sorted_times_s[rank], share))
        share = (rank + 1) / count
        corners.append((sorted_times_s[rank], share))
    return corners


def _draw_timeline(run: Run, duration_s: float) -> str | None:
    timelines = worker_timelines(run.records)
    if not timelines:
        return None
    workers = [worker.name for worker in run.summary.workers] or sorted(timelines)
    time_axis = linear_axis(0, duration_s, time_label)
    unlabelled_axis = replace(time_axis, ticks=dict.fromkeys(time_axis.ticks, ""))
    for slice_count in _SLICE_COUNTS:
        slice_s = time_axis.high / slice_count
        bars = {worker: _bars_of(timelines.get(worker, []), slice_s) for worker in workers}
        if sum(map(_bar_count, bars.values())) <= _MOST_BARS:
            break

    name_characters = min(max(_USUAL_WORKER_NAME, *map(len, workers)), _LONGEST_WORKER_NAME)
    plots = []
    for worker in workers:
        lane_count = max([3, *(stretch.lane + 1 for stretch in timelines.get(worker, []))])
        name_tick = {(lane_count - 1) / 2: shortened(worker, name_characters)}
        lane_axis = Axis(-0.6, lane_count - 0.4, name_tick, has_grid=False)
        height = 16 + _LANE_HEIGHT * min(lane_count, _MOST_FULL_LANES)
        x_axis = time_axis if worker == workers[-1] else unlabelled_axis
        plot = Plot(FULL_WIDTH, height, x_axis, lane_axis, name_characters)
        # Pulls go on top, since their bars may be longer than they were.
        for phase in ("waiting", "prefill", "decode", "pulling"):
            plot.spans(bars[worker][phase], slice_s, PHASE_COLOURS[phase])
        plots.append(plot)
    return svg_of(plots)


def _bars_of(stretches: list[Stretch], slice_s: float) -> _Bars:
    """Rounds each stretch to whole slices, and joins those that then touch. A lane's stretches come in order."""
    bars: _Bars = {phase: defaultdict(list) for phase in PHASE_COLOURS}
    for stretch in stretches:
        # A turn may have begun in the warm-up.
        start = max(0, round(stretch.start_s / slice_s))
        end = round((stretch.start_s + stretch.duration_s) / slice_s)
        if stretch.phase == "pulling" and end == start:
            # Most pulls are shorter than a slice, and would never be seen.
            end += 1
        if end <= start:
            continue
        lane = bars[stretch.phase][stretch.lane]
        if lane and start <= lane[-1][1]:
            start = lane.pop()[0]
        lane.append((start, end))
    return bars


def _bar_count(bars: _Bars) -> int:
    return sum(len(lane) for lanes in bars.values() for lane in lanes.values())
