"""Each group of settings as flags, with a panel of its own in `--help`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeAlias

from cyclopts import Group, Parameter

from warmturn.fleet.settings import EngineSettings, FleetSettings, PrintSettings
from warmturn.gateway.settings import KEY_VARIABLES, GatewaySettings, ServingSettings
from warmturn.jobs.live.settings import LiveSettings, ReplaySettings
from warmturn.jobs.probing.settings import CalibrateSettings, ProbeSettings
from warmturn.jobs.settings import ProfileSettings, ServeSettings
from warmturn.jobs.simulated.settings import SimulateSettings, SweepSettings
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.planner.settings import PlanFleetSettings, PlanModelSettings, PlanSettings, PurchaseSettings
from warmturn.probes.settings import EvictionSettings, InterferenceSettings, TransferSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.trace.settings import (
    AgentTraceSettings,
    FixedLengthSettings,
    SampleProfile,
    SampleSettings,
    SmallAppendSettings,
)
from warmturn.worker.settings import ModelSettings, SimulatedModelSettings, WorkerSettings


@dataclass(frozen=True, kw_only=True)
class SessionSampleSettings(SampleSettings):
    sample_profile: Annotated[SampleProfile, Parameter(name="--profile")] = "default"


def _panel(title: str) -> Parameter:
    return Parameter(name="*", group=Group.create_ordered(title))


Live: TypeAlias = Annotated[LiveSettings, _panel("Run")]
Replay: TypeAlias = Annotated[ReplaySettings, _panel("Replay")]
Simulate: TypeAlias = Annotated[SimulateSettings, _panel("Simulate")]
Sweep: TypeAlias = Annotated[SweepSettings, _panel("Sweep")]
Plan: TypeAlias = Annotated[PlanSettings, _panel("Plan")]
Purchase: TypeAlias = Annotated[PurchaseSettings, _panel("Purchase")]
Calibrate: TypeAlias = Annotated[CalibrateSettings, _panel("Calibrate")]
Serve: TypeAlias = Annotated[ServeSettings, _panel("Serve")]
Gateway: TypeAlias = Annotated[GatewaySettings, _panel("Router")]
Serving: TypeAlias = Annotated[ServingSettings, _panel("Serving")]
Print: TypeAlias = Annotated[PrintSettings, _panel("Router")]
Worker: TypeAlias = Annotated[WorkerSettings, _panel("Worker")]
AgentTrace: TypeAlias = Annotated[AgentTraceSettings, _panel("Sessions")]
SmallAppendTrace: TypeAlias = Annotated[SmallAppendSettings, _panel("Sessions")]
Profile: TypeAlias = Annotated[ProfileSettings, _panel("Profile")]
Transfer: TypeAlias = Annotated[TransferSettings, _panel("Transfer")]
Interference: TypeAlias = Annotated[InterferenceSettings, _panel("Interference")]
Eviction: TypeAlias = Annotated[EvictionSettings, _panel("Eviction")]
Probe: TypeAlias = Annotated[ProbeSettings, _panel("Limits")]
Lengths: TypeAlias = Annotated[FixedLengthSettings, _panel("Lengths")]
Model: TypeAlias = Annotated[ModelSettings, _panel("Model")]
SimulatedModel: TypeAlias = Annotated[SimulatedModelSettings, _panel("Model")]
PlanModel: TypeAlias = Annotated[PlanModelSettings, _panel("Model")]
Engine: TypeAlias = Annotated[EngineSettings, _panel("Engine")]
Fleet: TypeAlias = Annotated[FleetSettings, _panel("Fleet"), Parameter(allow_leading_hyphen=True)]
PlanFleet: TypeAlias = Annotated[PlanFleetSettings, _panel("Fleet"), Parameter(allow_leading_hyphen=True)]
Routing: TypeAlias = Annotated[RoutingSettings, _panel("Routing"), Parameter(negative_none=())]
Sampling: TypeAlias = Annotated[SampleSettings, _panel("Sampling")]
SessionSampling: TypeAlias = Annotated[SessionSampleSettings, _panel("Sampling")]
Load: TypeAlias = Annotated[LoadSettings, _panel("Load")]
Sending: TypeAlias = Annotated[ClientSettings, _panel("Client")]
Targets: TypeAlias = Annotated[TargetSettings, _panel("Targets")]
FleetFile: TypeAlias = Annotated[
    Path | None,
    Parameter(
        name="--fleet", help="A TOML file in place of the model, engine and fleet flags, for workers on several hosts."
    ),
]
# In no settings group, since those are written to summaries and logs.
ApiKey: TypeAlias = Annotated[str | None, Parameter(env_var=KEY_VARIABLES["api_key"], help="Sent as a bearer token.")]
ClientKey: TypeAlias = Annotated[
    str | None, Parameter(env_var=KEY_VARIABLES["api_key"], help="What clients must present.")
]
AdminKey: TypeAlias = Annotated[
    str | None,
    Parameter(env_var=KEY_VARIABLES["admin_key"], help="For /workers, which needs one off this machine."),
]
WorkerKey: TypeAlias = Annotated[
    str | None, Parameter(env_var=KEY_VARIABLES["worker_api_key"], help="Sent to the workers.")
]
Verbose: TypeAlias = Annotated[bool, Parameter(name=("--verbose", "-v"), negative="", help="Log in detail.")]
