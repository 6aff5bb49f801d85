"""What both of `plan`'s questions need: checks beforehand, the layouts that can run, and the winner's files."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warmturn.common.errors import RunError, UsageError, require
from warmturn.common.files import Companion, prepare_companion, require_other_files
from warmturn.common.flags import refuse_given
from warmturn.cost.estimate import WeightsTooLargeError
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import ROLES, EngineSettings, FleetSettings
from warmturn.jobs.simulated.simulate import prepare_output
from warmturn.measure.context import too_long
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.modelling.fleet_model import (
    fleet_to_simulate,
    model_fleet,
    modelled_settings,
    require_other_than_fleet,
    require_simulable,
)
from warmturn.modelling.server_arguments import read_server_arguments
from warmturn.plan_formats.layout import FleetLayout
from warmturn.planner.layouts import fleet_of
from warmturn.planner.nodes import require_within_node
from warmturn.planner.pinning import require_context_of_model
from warmturn.planner.settings import PlanModelSettings, PlanSettings
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.sim.fleet import FleetModel
from warmturn.trace.model import Trace

_FLAGS_OF_ONE_RUN = ("session_rate", "agents", "steady_s", "time_scale", "pace", "request_limit")
# A layout may skip this share of the turns more than the best does. With more, it could pass by dodging the hardest.
_MOST_SKIPPED_SHARE = 0.005


def fleets_to_plan(
    fleet_file: Path | None,
    settings: PlanSettings,
    model: PlanModelSettings,
    engine: EngineSettings,
    host: FleetSettings,
    routing: RoutingSettings,
) -> list[Fleet]:
    """Returns a fleet for each --hardware, with only what the user has fixed."""
    fleets = []
    for on_card in model.for_each_card():
        fleet = fleet_to_simulate(fleet_file, on_card, engine, host, routing, tuple(Mechanism))
        require_other_than_fleet(fleet, fleet_file, settings.output, settings.write_fleet)
        fleets.append(fleet)
    return fleets


def require_one_search(fleet: Fleet, load: LoadSettings) -> None:
    refuse_given(load, _FLAGS_OF_ONE_RUN, "sets the load of one run, and plan searches for the load: leave it out")
    fleet.routing.require_no_oracle()
    require(
        fleet.engine.disk_gb_per_s is None or fleet.has_plugin,
        "--disk-gb-per-s needs --disk-cache-bytes or --kv-plugin",
    )


def prepare_outputs(settings: PlanSettings) -> None:
    outputs = [path for path in (settings.output, settings.page, settings.write_fleet) if path]
    for index, path in enumerate(outputs):
        require_other_files(path, *outputs[:index])
        prepare_output(path, settings.trace)
    if settings.page:
        prepare_companion(settings.page, Companion.PAGE)


def modelled_layouts(
    base: Fleet, layouts: Iterable[FleetLayout], block_tokens: int, length_scale: float
) -> tuple[dict[FleetLayout, FleetModel], list[str]]:
    """Returns the layouts that can run, and why the others cannot. If none can, the last cause is raised."""
    # What is not modelled is refused, even where only some layouts would have it.
    require_simulable(base)
    for role in ROLES:
        read_server_arguments(base.hosts[0].extra_arguments(role), base.model.engine)
    fleets = {}
    refusals = []
    for layout in layouts:
        try:
            fleet = fleet_of(base, layout)
            simulated = model_fleet(fleet, Mechanism(layout.mechanism), block_tokens, length_scale)
            require_within_node(fleet)
            require_context_of_model(fleet, simulated)
            fleets[layout] = simulated
        except UsageError as error:
            refusals.append(error)
    if fleets:
        return fleets, list(dict.fromkeys(map(str, refusals)))
    require(bool(refusals), "--gpu-budget is too small for this mechanism or TP size: raise it")
    # The last layout has the largest workers.
    last = refusals[-1]
    if base.model.is_ours and isinstance(last, WeightsTooLargeError):
        raise WeightsTooLargeError(
            last.cause, "built-in workers have one rank, and those of --engine vllm can have more"
        )
    raise last


def able_to_meet_target(
    fleets: dict[FleetLayout, FleetModel], trace: Trace, attainment: float
) -> dict[FleetLayout, FleetModel]:
    """Leaves out the layouts whose context is too short for turns that another's can hold."""
    contexts = {fleet.context_tokens for fleet in fleets.values()}
    shares = {context: skipped_share(trace, context) for context in contexts}
    least_share = min(shares.values())
    if 1 - least_share < attainment:
        raise RunError(
            f"no layout can have {attainment:.1%} of the turns on target, since {least_share:.1%} "
            f"are longer than the context of {max(contexts)} tokens: use a model or a cache that holds them, "
            "or plan for the others with --leave-out-too-long"
        )
    most_share = least_share + _MOST_SKIPPED_SHARE
    return {layout: fleet for layout, fleet in fleets.items() if shares[fleet.context_tokens] <= most_share}


def skipped_share(trace: Trace, context_tokens: int) -> float:
    return len(too_long(trace, context_tokens)) / len(trace.requests)


def stated_settings(
    settings: PlanSettings, fleet: Fleet, load: LoadSettings, targets: TargetSettings, model: FleetModel
) -> dict[str, Any]:
    """What a search's file says that it was asked, and what it simulated."""
    stated = asdict(settings) | fleet.settings() | asdict(load) | asdict(targets)
    stated |= modelled_settings(model) | {"gate": model.routing.config().has_gate}
    return {name: str(value) if isinstance(value, Path) else value for name, value in stated.items()}
