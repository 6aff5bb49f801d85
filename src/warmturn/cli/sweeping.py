"""The command that runs an experiment."""

from typing import Annotated

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.jobs.simulated.settings import SweepSettings


def sweep(
    *flags: Annotated[str, Parameter(allow_leading_hyphen=True, help="Any flags of `simulate`, for all runs alike.")],
    settings: groups.Sweep = SweepSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.jobs.simulated.scenario import options_in
    from warmturn.jobs.simulated.sweep import PAGE_NAME, TABLE_NAME, SweepRuns, sweep_to_files
    from warmturn.report.overview import run_sections
    from warmturn.report.terminal import print_sections

    planned = SweepRuns(options_in(flags), settings.values(), settings.seeds)
    runs, folder = sweep_to_files(planned, settings.jobs, settings.output_root)
    print_sections(run_sections(runs)[:1])
    print(f"\nReport: {folder / PAGE_NAME}\nFigures: {folder / TABLE_NAME}")
