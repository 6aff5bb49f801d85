"""The command that measures what simulations work from."""

from warmturn.cli import groups
from warmturn.cli.probes import MeasuredWorkerKey
from warmturn.jobs.probing.settings import CalibrateSettings
from warmturn.worker.settings import ModelSettings


def calibrate(
    *,
    settings: groups.Calibrate = CalibrateSettings(),
    api_key: MeasuredWorkerKey = None,
    model: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.jobs.lifetime import run_interruptibly
    from warmturn.jobs.probing.calibrate import Calibration
    from warmturn.report.calibration import calibration_section
    from warmturn.report.terminal import print_sections

    profile, path = run_interruptibly(Calibration(settings, model, api_key).run())
    print_sections([calibration_section(profile)])
    print(f"\nProfile: {path}, for --hardware")
