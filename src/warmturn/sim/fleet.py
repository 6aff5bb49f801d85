"""The fleet that is simulated: its workers' limits and speeds, and its router's settings."""

from collections.abc import Callable
from dataclasses import dataclass

from warmturn.cost.profile import CostProfile
from warmturn.engine.limits import EngineLimits
from warmturn.routing.gate import Gate
from warmturn.routing.model import WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings


@dataclass(frozen=True)
class WorkerModel:
    spec: WorkerSpec
    limits: EngineLimits
    profile: CostProfile
    # It has no prefix cache, so each hand-off to it carries the whole prompt.
    pulls_whole_prompts: bool = False
    disk_bytes_per_s: float = 0.0

    @property
    def page_bytes(self) -> int:
        return self.limits.block_tokens * self.profile.kv_bytes_per_token


@dataclass(frozen=True)
class FleetModel:
    workers: tuple[WorkerModel, ...]
    routing: RoutingSettings
    # The router follows the workers' KV events.
    has_events: bool = False
    # The benchmarks put published gates in its place.
    new_gate: Callable[[Router], Gate] = Gate

    @property
    def block_tokens(self) -> int:
        return self.workers[0].limits.block_tokens

    @property
    def context_tokens(self) -> int:
        return min(min(worker.profile.context_tokens, worker.limits.capacity_tokens) for worker in self.workers)
