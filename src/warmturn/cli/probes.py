"""Commands that measure one server: the three probes, and `calibrate`."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.cli.groups import Flags
from warmturn.common.errors import EXIT_FAILED
from warmturn.gateway.settings import KEY_VARIABLES
from warmturn.jobs.probing.settings import CalibrateSettings, ProbeSettings
from warmturn.probes.settings import EvictionSettings, InterferenceSettings, TransferSettings
from warmturn.worker.settings import ModelSettings

if TYPE_CHECKING:
    from warmturn.jobs.probing.probes import ProbeOutput

_WorkerKey: TypeAlias = Annotated[
    str | None,
    Parameter(
        env_var=(KEY_VARIABLES["worker_api_key"], KEY_VARIABLES["api_key"]),
        help="The key to send to a worker that asks for one.",
    ),
]


def transfer(
    *,
    settings: Flags[TransferSettings] = TransferSettings(),
    limits: Flags[ProbeSettings] = ProbeSettings(),
    api_key: _WorkerKey = None,
    model: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.jobs.probing.probes import ProbeRunner

    return _run(ProbeRunner(model, limits.timeout_s, api_key).transfer(settings))


def interference(
    *,
    settings: Flags[InterferenceSettings] = InterferenceSettings(),
    limits: Flags[ProbeSettings] = ProbeSettings(),
    api_key: _WorkerKey = None,
    model: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.jobs.probing.probes import ProbeRunner

    return _run(ProbeRunner(model, limits.timeout_s, api_key).interference(settings))


def eviction(
    *,
    settings: Flags[EvictionSettings] = EvictionSettings(),
    limits: Flags[ProbeSettings] = ProbeSettings(),
    api_key: _WorkerKey = None,
    model: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.jobs.probing.probes import ProbeRunner

    return _run(ProbeRunner(model, limits.timeout_s, api_key).eviction(settings))


def calibrate(
    *,
    settings: Flags[CalibrateSettings] = CalibrateSettings(),
    api_key: _WorkerKey = None,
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


def _run(probe: "Coroutine[Any, Any, ProbeOutput]") -> int:
    from warmturn.jobs.lifetime import run_interruptibly
    from warmturn.report.probes import group_probes, probe_section
    from warmturn.report.terminal import print_sections

    output = run_interruptibly(probe)
    print_sections(map(probe_section, group_probes(output.results)))
    print(f"\nResult: {output.path}\nReport: {output.page}")
    return EXIT_FAILED if output.results[-1].failed else 0
