"""Runs, probes or a plan as one HTML page that needs no network and no script."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from warmturn import __version__
from warmturn.common.files import write_whole
from warmturn.measure.records import Run
from warmturn.plan_formats.purchase import Purchase
from warmturn.plan_formats.ranking import Ranking
from warmturn.probes.results import ProbeResult
from warmturn.report.charts import Chart, legend_of
from warmturn.report.overview import MOST_DETAILED_RUNS, arrange
from warmturn.report.plan_charts import attainment_chart
from warmturn.report.plans import plan_section
from warmturn.report.probe_charts import probe_chart
from warmturn.report.probes import group_probes, probe_section
from warmturn.report.purchases import purchase_section
from warmturn.report.run_charts import PHASE_COLOURS, distribution_charts, timeline_charts
from warmturn.report.runs import run_section, were_sent_same_requests
from warmturn.report.section import Section
from warmturn.report.slow_turns import slow_turns_section
from warmturn.report.sweep_charts import sweep_charts
from warmturn.report.sweeps import sweep_section


@dataclass(frozen=True)
class _RunsPart:
    """Runs that stand side by side on the page."""

    section: Section
    colours: dict[str, str]
    distributions: list[Chart]
    timelines: list[Chart]
    versions: dict[str, str]
    has_same_requests: bool


@dataclass(frozen=True)
class _ChartedPart:
    section: Section
    charts: list[Chart]


def write_page(runs: Sequence[Run], probes: Sequence[ProbeResult], path: Path) -> None:
    sweep, groups = arrange(runs)
    _write(
        path,
        sweeps=[_ChartedPart(sweep_section(sweep), sweep_charts(sweep))] if sweep else [],
        run_groups=[_runs_part(group, has_charts=len(runs) <= MOST_DETAILED_RUNS) for group in groups],
        slow_turns=[slow_turns_section(run) for run in runs if run.records],
        experiments=[_ChartedPart(probe_section(group), [probe_chart(group)]) for group in group_probes(probes)],
    )


def write_plan_page(ranking: Ranking, path: Path) -> None:
    _write(path, experiments=[_ChartedPart(plan_section(ranking), [attainment_chart(ranking)])])


def write_purchase_page(purchase: Purchase, path: Path) -> None:
    _write(path, purchase=purchase_section(purchase))


def _write(
    path: Path,
    *,
    sweeps: Sequence[_ChartedPart] = (),
    run_groups: Sequence[_RunsPart] = (),
    slow_turns: Sequence[Section] = (),
    experiments: Sequence[_ChartedPart] = (),
    purchase: Section | None = None,
) -> None:
    """The parts are in the page's order. An experiment is a probe, or a plan's search."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("warmturn.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    titles = [part.section.title for part in sweeps]
    titles += [f"{part.section.title} ({', '.join(part.colours)})" for part in run_groups]
    titles += [part.section.title for part in experiments]
    if purchase:
        titles.append(purchase.title)
    page = environment.get_template("page.html").render(
        titles=titles,
        sweeps=sweeps,
        run_groups=run_groups,
        slow_turns=slow_turns,
        experiments=experiments,
        purchase=purchase,
        most_detailed_runs=MOST_DETAILED_RUNS,
        phase_colours=PHASE_COLOURS,
        version=__version__,
    )
    write_whole(path, page.encode(errors="replace"))


def _runs_part(runs: list[Run], has_charts: bool) -> _RunsPart:
    return _RunsPart(
        section=run_section(runs),
        colours=legend_of(run.summary.label for run in runs),
        distributions=distribution_charts(runs) if has_charts else [],
        timelines=timeline_charts(runs) if has_charts else [],
        versions={name: version for run in runs for name, version in run.summary.versions.items()},
        has_same_requests=were_sent_same_requests(runs),
    )
