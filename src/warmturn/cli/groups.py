"""Settings as flags. Those that several commands share have a group, which `--help` and docs/commands.md show."""

from pathlib import Path
from typing import Annotated, TypeAlias, TypeVar

from cyclopts import Parameter

from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.gateway.settings import KEY_VARIABLES, ServingSettings
from warmturn.measure.settings import ClientSettings, LoadSettings, TargetSettings
from warmturn.planner.settings import PlanFleetSettings, PlanModelSettings
from warmturn.routing.settings import RoutingSettings
from warmturn.trace.settings import SampleSettings
from warmturn.worker.settings import ModelSettings, SimulatedModelSettings

_Settings = TypeVar("_Settings")

# Each field is a flag of its own name.
Flags: TypeAlias = Annotated[_Settings, Parameter(name="*")]

# The value of --extra-server-args starts with a dash.
_FLEET = Parameter(group="Fleet", allow_leading_hyphen=True)

Model: TypeAlias = Annotated[Flags[ModelSettings], Parameter(group="Model")]
SimulatedModel: TypeAlias = Annotated[Flags[SimulatedModelSettings], Parameter(group="Model")]
PlanModel: TypeAlias = Annotated[Flags[PlanModelSettings], Parameter(group="Model")]
Engine: TypeAlias = Annotated[Flags[EngineSettings], Parameter(group="Engine")]
Fleet: TypeAlias = Annotated[Flags[FleetSettings], _FLEET]
PlanFleet: TypeAlias = Annotated[Flags[PlanFleetSettings], _FLEET]
Routing: TypeAlias = Annotated[Flags[RoutingSettings], Parameter(group="Routing", negative_none=())]
Serving: TypeAlias = Annotated[Flags[ServingSettings], Parameter(group="Serving")]
Sampling: TypeAlias = Annotated[Flags[SampleSettings], Parameter(group="Sampling")]
Load: TypeAlias = Annotated[Flags[LoadSettings], Parameter(group="Load")]
Client: TypeAlias = Annotated[Flags[ClientSettings], Parameter(group="Client")]
Targets: TypeAlias = Annotated[Flags[TargetSettings], Parameter(group="Targets")]
FleetFile: TypeAlias = Annotated[
    Path | None,
    Parameter(name="--fleet", group="Fleet", help="A fleet file, in place of the Model, Engine and Fleet flags."),
]
Verbose: TypeAlias = Annotated[bool, Parameter(name=("--verbose", "-v"), negative="", help="Log in detail. Also -v.")]


def key_flag(field: str, meaning: str, group: str | None = None) -> Parameter:
    """Keys are in no settings, since those are written to summaries and logs."""
    return Parameter(env_var=KEY_VARIABLES[field], help=meaning, group=group)
