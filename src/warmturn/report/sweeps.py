"""A sweep in words and figures."""

from collections.abc import Callable
from dataclasses import dataclass, fields

from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.records import Summary
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.sweeps import LOADS, SEED, WARM_UP, SeedMean, Sweep, SweepPoint, describe, varied_settings
from warmturn.report import narrative
from warmturn.report.section import NOT_MEASURED, Cell, Row, Section, format_seconds, format_share


@dataclass(frozen=True)
class Figure:
    name: str
    of: Callable[[Summary], float | None]
    spell: Callable[[float], str]


GOODPUT = Figure("Good turns a second", lambda each: each.goodput_rps, "{:.3f}".format)
ATTAINMENT = Figure("Good turns", lambda each: each.attainment, format_share)
_FIGURES = (
    GOODPUT,
    ATTAINMENT,
    Figure("TTFT, p90", lambda each: each.ttft_s.p90 if each.ttft_s else None, format_seconds),
    Figure("TPOT, p90", lambda each: each.tpot_s.p90 if each.tpot_s else None, format_seconds),
)
# Curves that differ in one of these were given other work, or judged by another measure.
_TERMS = {field.name for group in (LoadSettings, TargetSettings) for field in fields(group)} | {"trace"}
_MOST_NAMED_RIVALS = 3


def sweep_section(sweep: Sweep) -> Section:
    summaries = sweep.summaries
    varied = ", ".join(name.replace("_", "-") for name in sweep.varied)
    facts = {"Runs": f"{len(summaries)}, over {varied}"}
    if len(traces := {each.settings["trace"] for each in summaries}) == 1:
        facts["Trace"] = traces.pop() or "generated agent trace"
    return Section(
        title=narrative.title(summaries),
        verdict=_verdict(sweep),
        facts=facts | narrative.shared_facts(summaries),
        caveats=_caveats(sweep),
        columns=["", "Seeds", *(figure.name for figure in _FIGURES)],
        row_groups={curve: [_row(sweep, curve, point) for point in points] for curve, points in sweep.curves.items()},
    )


def _name(sweep: Sweep, curve: str, point: SweepPoint) -> str:
    if sweep.axis is None:
        return curve
    place = describe({sweep.axis: point.place})
    return f"{curve}, {place}" if len(sweep.curves) > 1 else place


def _row(sweep: Sweep, curve: str, point: SweepPoint) -> Row:
    cells = [Cell(_spell(figure, point.mean_of(figure.of))) for figure in _FIGURES]
    return Row(_name(sweep, curve, point), [Cell(str(len(point.summaries))), *cells])


def _spell(figure: Figure, spread: SeedMean | None) -> str:
    if spread is None:
        return NOT_MEASURED
    return figure.spell(spread.mean) + ("" if spread.deviation is None else f" ± {figure.spell(spread.deviation)}")


def _verdict(sweep: Sweep) -> str | None:
    """Each curve at its best, or each point of a single curve. One seed cannot tell a lead from luck."""
    differing = _TERMS.intersection(varied_settings(sweep.summaries)[0])
    # A warm-up that was left to its default follows the load.
    differing -= {WARM_UP}.difference(sweep.varied)
    if differing - {SEED, sweep.axis if sweep.axis in LOADS else None}:
        return None
    contenders: dict[str, SeedMean] = {}
    for curve, points in sweep.curves.items():
        spreads = {_name(sweep, curve, each): spread for each in points if (spread := each.mean_of(GOODPUT.of))}
        best_first = sorted(spreads.items(), key=lambda each: -each[1].mean)
        contenders |= best_first[:1] if len(sweep.curves) > 1 else best_first
    if len(contenders) < 2 or any(each.deviation is None for each in contenders.values()):
        return None
    leader, *others = sorted(contenders, key=lambda name: -contenders[name].mean)
    best = contenders[leader]
    rivals = [name for name in others if _is_level(best, contenders[name])]
    lead = f"The highest goodput was {_spell(GOODPUT, best)} turns a second, with {leader}."
    if not rivals:
        return lead
    unnamed = len(rivals) - _MOST_NAMED_RIVALS
    named = "; ".join(rivals[:_MOST_NAMED_RIVALS]) + f"; and {unnamed} more" * (unnamed > 0)
    return f"{lead} These seeds do not tell it from: {named}."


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
            lambda each: each.turns_not_served
        ),
        "left out sessions that were refused at the start, so their load was lighter than asked.": (
            lambda each: each.sessions_left_out
        ),
        "had no turn to measure, and are in no mean.": lambda each: each.attainment is None,
        "had a client that fell behind, or lengths that drifted.": (
            lambda each: each.client_fell_behind or each.lengths_drifted
        ),
    }
    for doubt, applies in doubts.items():
        if count := sum(bool(applies(each)) for each in summaries):
            found.append(f"{count} of {len(summaries)} runs {doubt}")
    return found
