"""A sweep in words and figures."""

from collections.abc import Callable
from dataclasses import dataclass, fields

from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.records import Summary
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.sweeps import LOADS, SEED, WARM_UP, SeedMean, Sweep, SweepPoint, describe, varied_settings
from warmturn.report import narrative
from warmturn.report.section import NOT_MEASURED, Cell, Formatter, Row, Section, format_seconds, format_share


@dataclass(frozen=True)
class Metric:
    name: str
    of: Callable[[Summary], float | None]
    formatter: Formatter


GOODPUT = Metric("Good turns a second", lambda summary: summary.goodput_rps, "{:.3f}".format)
ATTAINMENT = Metric("Turns on target", lambda summary: summary.attainment, format_share)
_METRICS = (
    GOODPUT,
    ATTAINMENT,
    Metric("TTFT, p90", lambda summary: summary.ttft_s.p90 if summary.ttft_s else None, format_seconds),
    Metric("TPOT, p90", lambda summary: summary.tpot_s.p90 if summary.tpot_s else None, format_seconds),
)
# Curves that differ in one of these were given other work, or judged by another measure.
_TERMS = {field.name for group in (LoadSettings, TargetSettings) for field in fields(group)} | {"trace"}
_MOST_NAMED_RIVALS = 3


def sweep_section(sweep: Sweep) -> Section:
    summaries = sweep.summaries
    varied = ", ".join(name.replace("_", "-") for name in sweep.varied)
    facts = {"Runs": f"{len(summaries)}, over {varied}"}
    if len(traces := {summary.settings["trace"] for summary in summaries}) == 1:
        facts["Trace"] = traces.pop() or "generated agent trace"
    return Section(
        title=narrative.title(summaries),
        verdict=_verdict(sweep),
        facts=facts | narrative.shared_facts(summaries),
        caveats=_caveats(sweep),
        columns=["", "Seeds", *(metric.name for metric in _METRICS)],
        row_groups={curve: [_row(sweep, curve, point) for point in points] for curve, points in sweep.curves.items()},
    )


def _name(sweep: Sweep, curve: str, point: SweepPoint) -> str:
    if sweep.axis is None:
        return curve
    place = describe({sweep.axis: point.place})
    return f"{curve}, {place}" if len(sweep.curves) > 1 else place


def _row(sweep: Sweep, curve: str, point: SweepPoint) -> Row:
    cells = [Cell(_format_mean(metric, point.mean_of(metric.of))) for metric in _METRICS]
    return Row(_name(sweep, curve, point), [Cell(str(len(point.summaries))), *cells])


def _format_mean(metric: Metric, seeds: SeedMean | None) -> str:
    if seeds is None:
        return NOT_MEASURED
    if seeds.deviation is None:
        return metric.formatter(seeds.mean)
    return f"{metric.formatter(seeds.mean)} ± {metric.formatter(seeds.deviation)}"


def _verdict(sweep: Sweep) -> str | None:
    contenders = _contenders(sweep)
    # One seed cannot tell a lead from luck.
    has_error_bars = all(seeds.deviation is not None for seeds in contenders.values())
    if len(contenders) < 2 or not has_error_bars or not _are_on_equal_terms(sweep):
        return None
    leader, *others = sorted(contenders, key=lambda name: -contenders[name].mean)
    best = contenders[leader]
    rivals = [name for name in others if _is_level(best, contenders[name])]
    lead = f"The highest goodput was {_format_mean(GOODPUT, best)} turns a second, with {leader}."
    if not rivals:
        return lead
    named = rivals[:_MOST_NAMED_RIVALS]
    if len(rivals) > len(named):
        named.append(f"and {len(rivals) - len(named)} more")
    return f"{lead} Within the spread of the seeds, it ties with {'; '.join(named)}."


def _are_on_equal_terms(sweep: Sweep) -> bool:
    """Says whether all runs had the same work and targets, apart from their seeds and their load."""
    may_differ = {SEED}
    if sweep.axis in LOADS:
        may_differ.add(sweep.axis)
    if WARM_UP not in sweep.varied:
        # A warm-up that was left to its default follows the load.
        may_differ.add(WARM_UP)
    return _TERMS.intersection(varied_settings(sweep.summaries)[0]) <= may_differ


def _contenders(sweep: Sweep) -> dict[str, SeedMean]:
    """Returns the goodput of each curve at its best, or of each point if there is only one curve."""
    contenders: dict[str, SeedMean] = {}
    for curve, points in sweep.curves.items():
        goodputs = {}
        for point in points:
            if seeds := point.mean_of(GOODPUT.of):
                goodputs[_name(sweep, curve, point)] = seeds
        best_first = sorted(goodputs.items(), key=lambda named: -named[1].mean)
        contenders.update(best_first[:1] if len(sweep.curves) > 1 else best_first)
    return contenders


def _is_level(best: SeedMean, other: SeedMean) -> bool:
    bars_overlap = best.mean - other.mean <= (best.deviation or 0) + (other.deviation or 0)
    return bars_overlap or best.mean <= other.mean * TIE_RATIO


def _caveats(sweep: Sweep) -> list[str]:
    summaries = sweep.summaries
    found = narrative.origin_caveats(summaries)
    if all(len(point.summaries) == 1 for points in sweep.curves.values() for point in points):
        found.append("Each point has one seed, so there are no error bars.")
    doubts: dict[str, Callable[[Summary], object]] = {
        "did not serve every turn. Those count as missed, and times cover only the others.": (
            lambda summary: summary.turns_not_served
        ),
        "left out sessions that were refused at the start, so their load was lighter than asked.": (
            lambda summary: summary.sessions_left_out
        ),
        "had no turn to measure, and are in no mean.": lambda summary: summary.attainment is None,
        "had a client that fell behind, or lengths that drifted.": (
            lambda summary: summary.client_fell_behind or summary.lengths_drifted
        ),
    }
    for doubt, applies in doubts.items():
        if count := sum(bool(applies(summary)) for summary in summaries):
            found.append(f"{count} of {len(summaries)} runs {doubt}")
    return found
