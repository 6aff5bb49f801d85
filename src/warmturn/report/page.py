"""Runs, probes or a plan as one HTML page that needs no network and no script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from warmturn import __version__
from warmturn.common.files import write_whole
from warmturn.measure.comparison import TIE_RATIO
from warmturn.measure.records import Record, Run
from warmturn.probes.results import ProbeResult
from warmturn.report import charts
from warmturn.report.charts import Chart
from warmturn.report.overview import MOST_DETAILED_RUNS, arrange
from warmturn.report.plans import charted, plan_section
from warmturn.report.probe_charts import probe_chart
from warmturn.report.probes import group_probes, probe_section
from warmturn.report.purchases import purchase_section
from warmturn.report.runs import run_section, were_sent_same_requests
from warmturn.report.section import Section
from warmturn.report.slow_turns import slow_turns_section
from warmturn.report.sweep_charts import sweep_charts
from warmturn.report.sweeps import sweep_section
from warmturn.sim.purchase import Purchase
from warmturn.sim.ranking import Ranking

_DISTRIBUTIONS: dict[str, Callable[[Record], float | None]] = {
    "Time to first token, first turns": lambda record: record.ttft_s if record.turn == 1 else None,
    "Time to first token, later turns": lambda record: record.ttft_s if record.turn > 1 else None,
    "Newcomers' wait to be let in": lambda record: record.waited_s if record.is_newcomer else None,
    "Time per output token": lambda record: record.tpot_s,
    "Latency of the whole turn": lambda record: record.latency_s,
}


@dataclass(frozen=True)
class _RunSection:
    section: Section
    colours: dict[str, str]
    distributions: list[Chart]
    timelines: list[Chart]
    versions: dict[str, str]
    has_same_requests: bool


@dataclass(frozen=True)
class _SweepSection:
    section: Section
    charts: list[Chart]


def write_page(runs: Sequence[Run], probes: Sequence[ProbeResult], path: Path) -> None:
    probe_sections = [(probe_section(group), probe_chart(group)) for group in group_probes(probes)]
    sweep, groups = arrange(runs)
    run_sections = [_run_section(group, has_charts=len(runs) <= MOST_DETAILED_RUNS) for group in groups]
    sweep_sections = [_SweepSection(sweep_section(sweep), sweep_charts(sweep))] if sweep else []
    slow_turns = [slow_turns_section(run) for run in runs if run.records]
    _write(run_sections, probe_sections, path, sweep_sections, slow_turns)


def write_plan_page(ranking: Ranking, path: Path) -> None:
    curves = {
        each.in_words: [(one.sessions_per_hour, one.attainment) for one in each.trials] for each in charted(ranking)
    }
    _write([], [(plan_section(ranking), charts.attainment_chart(curves, ranking.settings["attainment"]))], path)


def write_purchase_page(purchase: Purchase, path: Path) -> None:
    _write([], [], path, purchase=purchase_section(purchase))


def _write(
    run_sections: list[_RunSection],
    probe_sections: list[tuple[Section, Chart]],
    path: Path,
    sweep_sections: Sequence[_SweepSection] = (),
    slow_turns: Sequence[Section] = (),
    purchase: Section | None = None,
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("warmturn.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    titles = [section.section.title for section in sweep_sections]
    titles += [f"{section.section.title} ({', '.join(section.colours)})" for section in run_sections]
    titles += [section.title for section, _ in probe_sections]
    titles += [purchase.title] if purchase else []
    page = environment.get_template("page.html").render(
        titles=titles,
        sweep_sections=sweep_sections,
        run_sections=run_sections,
        slow_turns=slow_turns,
        most_detailed_runs=MOST_DETAILED_RUNS,
        probe_sections=probe_sections,
        purchase=purchase,
        tie_percent=round(100 * (TIE_RATIO - 1)),
        phase_colours=charts.PHASE_COLOURS,
        version=__version__,
    )
    write_whole(path, page.encode(errors="replace"))


def _run_section(runs: list[Run], has_charts: bool) -> _RunSection:
    duration_s = max(run.summary.duration_s for run in runs)
    timelines = [Chart(run.summary.label, charts.timeline_chart(run, duration_s)) for run in runs if has_charts]
    distributions = _DISTRIBUTIONS if has_charts else {}
    return _RunSection(
        section=run_section(runs),
        colours={run.summary.label: charts.colour_of(index) for index, run in enumerate(runs)},
        distributions=[Chart(name, charts.distribution_chart(runs, of)) for name, of in distributions.items()],
        timelines=timelines if any(timeline.svg for timeline in timelines) else [],
        versions={name: version for run in runs for name, version in run.summary.versions.items()},
        has_same_requests=were_sent_same_requests(runs),
    )
