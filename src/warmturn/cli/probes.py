"""The three probes."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.common.errors import EXIT_FAILED
from warmturn.jobs.probing.settings import ProbeSettings
from warmturn.probes.settings import EvictionSettings, InterferenceSettings, TransferSettings
from warmturn.worker.settings import ModelSettings

if TYPE_CHECKING:
    from warmturn.jobs.probing.probes import ProbeOutput

MeasuredWorkerKey: TypeAlias = Annotated[
    str | None,
    Parameter(env_var=("WARMTURN_WORKER_API_KEY", "WARMTURN_API_KEY"), help="Sent to a worker that asks for a key."),
]


def transfer(
    *,
    settings: groups.Transfer = TransferSettings(),
    limits: groups.Probe = ProbeSettings(),
    api_key: MeasuredWorkerKey = None,
    workers: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.jobs.probing.probes import ProbeRunner

    return _run(ProbeRunner(workers, limits.timeout_s, api_key).transfer(settings))


def interference(
    *,
    settings: groups.Interference = InterferenceSettings(),
    limits: groups.Probe = ProbeSettings(),
    api_key: MeasuredWorkerKey = None,
    workers: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.jobs.probing.probes import ProbeRunner

    return _run(ProbeRunner(workers, limits.timeout_s, api_key).interference(settings))


def eviction(
    *,
    settings: groups.Eviction = EvictionSettings(),
    limits: groups.Probe = ProbeSettings(),
    api_key: MeasuredWorkerKey = None,
    workers: groups.Model = ModelSettings(),
    verbose: groups.Verbose = False,
) -> int:
    from warmturn.jobs.probing.probes import ProbeRunner

    return _run(ProbeRunner(workers, limits.timeout_s, api_key).eviction(settings))


def _run(probe: "Coroutine[Any, Any, ProbeOutput]") -> int:
    from warmturn.jobs.lifetime import run_interruptibly
    from warmturn.report.probes import group_probes, probe_section
    from warmturn.report.terminal import print_sections

    output = run_interruptibly(probe)
    print_sections(map(probe_section, group_probes(output.results)))
    print(f"\nResult: {output.path}\nReport: {output.page}")
    return EXIT_FAILED if output.results[-1].failed else 0
