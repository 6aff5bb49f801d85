"""Goodput and attainment against load, with error bars."""

from matplotlib.ticker import PercentFormatter

from warmturn.measure.sweeps import Sweep, is_number, spell
from warmturn.report.charts import Chart, colour_of, drawing, svg_of
from warmturn.report.sweeps import ATTAINMENT, GOODPUT, Figure

_LOAD_NAMES = {"session_rate": "sessions an hour", "concurrency_limit": "requests in flight"}
# Curves often coincide, and hollow marks of several shapes leave each in sight.
_MARKERS = "os^Dv<>ph"
_LONGEST_TICK = 24


def sweep_charts(sweep: Sweep) -> list[Chart]:
    legend = {curve: colour_of(index) for index, curve in enumerate(sweep.curves)}
    titles = {"Goodput: good turns a second": GOODPUT, "Attainment: the share of turns on target": ATTAINMENT}
    return [Chart(title, _draw(sweep, figure), legend) for title, figure in titles.items()]


def _draw(sweep: Sweep, shown: Figure) -> str | None:
    places = list(dict.fromkeys(point.place for points in sweep.curves.values() for point in points))
    is_scale = all(map(is_number, places))
    with drawing(5.2, 3.6) as figure:
        axes = figure.subplots()
        for index, points in enumerate(sweep.curves.values()):
            measured = [(point.place, spread) for point in points if (spread := point.spread(shown.of))]
            if not measured:
                continue
            # Names have no order, so their marks stand side by side and are not joined.
            aside = 0.6 * ((index + 0.5) / len(sweep.curves) - 0.5)
            axes.errorbar(
                [float(place or 0) if is_scale else places.index(place) + aside for place, _ in measured],
                [spread.mean for _, spread in measured],
                [spread.deviation or 0.0 for _, spread in measured],
                color=colour_of(index),
                marker=_MARKERS[index % len(_MARKERS)],
                markerfacecolor="none",
                linestyle="-" if is_scale else "none",
                linewidth=1.4,
                elinewidth=0.8,
                capsize=3,
            )
        if not axes.lines:
            return None
        if not is_scale:
            ticks = [spell(place)[-_LONGEST_TICK:] if sweep.axis else "" for place in places]
            axes.set_xticks(range(len(places)), ticks, rotation=20 * (len(places) > 3))
            axes.set_xlim(-0.5, len(places) - 0.5)
        axis = sweep.axis or ""
        axes.set_xlabel(_LOAD_NAMES.get(axis, axis.replace("_", "-")))
        axes.set_ylim(0, 1.04 if shown is ATTAINMENT else None)
        if shown is ATTAINMENT:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
        return svg_of(figure)
