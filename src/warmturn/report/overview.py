"""What a report shows of its runs, by how many they are."""

from collections.abc import Sequence

from warmturn.measure.records import Run
from warmturn.measure.sweeps import Sweep, sweep_of
from warmturn.report.runs import group_runs, run_section
from warmturn.report.section import Section
from warmturn.report.slow_turns import slow_turns_section
from warmturn.report.sweeps import sweep_section

# A run's own charts take up to half a megabyte, and more lines than this cannot be told apart.
MOST_DETAILED_RUNS = 12


def arrange(runs: Sequence[Run]) -> tuple[Sweep | None, list[list[Run]]]:
    """Returns any sweep, and the groups to set side by side. Many runs of a sweep are shown only as curves."""
    sweep = sweep_of([run.summary for run in runs])
    if sweep and len(runs) > MOST_DETAILED_RUNS:
        swept = set(map(id, sweep.summaries))
        runs = [run for run in runs if id(run.summary) not in swept]
    return sweep, group_runs(runs)


def run_sections(runs: Sequence[Run]) -> list[Section]:
    """Returns what the terminal shows of some runs."""
    sweep, groups = arrange(runs)
    sections = [sweep_section(sweep)] if sweep else []
    for group in groups:
        sections.append(run_section(group))
        sections += [slow_turns_section(run) for run in group if run.records and len(runs) <= MOST_DETAILED_RUNS]
    return sections
