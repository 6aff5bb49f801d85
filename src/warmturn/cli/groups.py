"""Each group of settings as flags, with a panel of its own in `--help`."""

from typing import Annotated, TypeAlias

from cyclopts import Group, Parameter

from warmturn.fleet.settings import FleetSettings
from warmturn.gateway.settings import GatewaySettings
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.runs.settings import LiveSettings, ReplaySettings, ServeSettings
from warmturn.trace.settings import AgentTraceSettings, SampleSettings
from warmturn.worker.settings import ModelSettings, WorkerSettings


def _panel(title: str) -> Parameter:
    return Parameter(name="*", group=Group.create_ordered(title))


Live: TypeAlias = Annotated[LiveSettings, _panel("Run")]
Replay: TypeAlias = Annotated[ReplaySettings, _panel("Replay")]
Serve: TypeAlias = Annotated[ServeSettings, _panel("Serve")]
Gateway: TypeAlias = Annotated[GatewaySettings, _panel("Router")]
Worker: TypeAlias = Annotated[WorkerSettings, _panel("Worker")]
AgentTrace: TypeAlias = Annotated[AgentTraceSettings, _panel("Sessions")]
Model: TypeAlias = Annotated[ModelSettings, _panel("Model")]
Fleet: TypeAlias = Annotated[FleetSettings, _panel("Fleet")]
Routing: TypeAlias = Annotated[RoutingSettings, _panel("Routing")]
Sampling: TypeAlias = Annotated[SampleSettings, _panel("Sampling")]
Load: TypeAlias = Annotated[LoadSettings, _panel("Load")]
Targets: TypeAlias = Annotated[TargetSettings, _panel("Targets")]
Verbose: TypeAlias = Annotated[bool, Parameter(name=("--verbose", "-v"), negative="", help="Log in detail.")]
