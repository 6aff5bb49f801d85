"""The router's Prometheus metrics."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmturn.gateway.limits import Limits
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.routing.gate import GateReport
from warmturn.routing.model import Outcome, Route, RouteKind, State
from warmturn.routing.turn import Turn
from warmturn.wire.apis import Usage

_FIRST_BYTE_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TPOT_BUCKETS_S = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_WAIT_BUCKETS_S = (0, 1, 2.5, 5, 10, 20, 30, 60, 120, 180, 300)
# Names are never used again, so a gone worker's counts go too, once any scraper has had them.
_GONE_WORKER_S = 600.0


@dataclass(slots=True)
class _HitTokens:
    believed: int = 0
    real: int = 0
    # Of the believed, turn by turn, so that one turn's luck does not hide another's miss.
    missed: int = 0


class TeamMetrics(Collector):
    """Apart from the others, since not everyone who may scrape the router may see these."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._attempts: Counter[tuple[str, str, str]] = Counter()
        self._tokens: Counter[tuple[str, str, str]] = Counter()

    def count(self, team: str, model: str, outcome: str, usage: Usage) -> None:
        self._attempts[team, model, outcome] += 1
        for kind, tokens in _by_kind(usage):
            self._tokens[team, model, kind] += tokens or 0

    def collect(self) -> Iterator[Metric]:
        open_counts = {team: count for team, count in self._limits.requests.taken_by.items() if team}
        turned_away = {(team,): count for team, count in self._limits.turned_away_by.items() if team}
        if not (open_counts or turned_away):
            return
        by_outcome = ["team", "model", "outcome"]
        yield _counters("warmturn_team_requests", "Attempts, and ends at the gate.", by_outcome, self._attempts)
        yield _counters("warmturn_team_tokens", "As reported.", ["team", "model", "kind"], self._tokens)
        yield _counters("warmturn_team_turned_away", "Requests that got a 429.", ["team"], turned_away)
        open_requests = GaugeMetricFamily("warmturn_team_open_requests", "Requests being served.", labels=["team"])
        for team, count in open_counts.items():
            open_requests.add_metric([team], count)
        yield open_requests


class Metrics(Collector):
    def __init__(self, registry: WorkerRegistry, limits: Limits, has_gate: bool) -> None:
        self.collectors = CollectorRegistry()
        self.teams = TeamMetrics(limits)
        self._registry = registry
        self._limits = limits
        self._attempts: Counter[tuple[str, str, str, str]] = Counter()
        self._tokens: Counter[tuple[str, str, str]] = Counter()
        self._hits: defaultdict[str, _HitTokens] = defaultdict(_HitTokens)
        self._gone_since_s: dict[str, float] = {}
        first_bytes = Histogram(
            "warmturn_first_byte_seconds",
            "From routing a turn to its first token.",
            ["model", "route"],
            buckets=_FIRST_BYTE_BUCKETS_S,
            registry=self.collectors,
        )
        tpots = Histogram(
            "warmturn_time_per_output_token_seconds",
            "Each streamed answer's mean, after its first token.",
            ["model"],
            buckets=_TPOT_BUCKETS_S,
            registry=self.collectors,
        )
        waits = Histogram(
            "warmturn_gate_wait_seconds",
            "For which the gate held each request, however that ended.",
            ["model"],
            buckets=_WAIT_BUCKETS_S,
            registry=self.collectors if has_gate else None,
        )
        # Looking labels up takes a lock, and longer than the observation.
        self._first_bytes_of = cache(first_bytes.labels)
        self._tpots_of = cache(tpots.labels)
        self._waits_of = cache(waits.labels)
        self.collectors.register(self)

    def count_wait(self, model: str, waited_s: float) -> None:
        self._waits_of(model).observe(waited_s)

    def count(self, model: str, route: Route, outcome: Outcome, ttft_s: float | None, usage: Usage) -> None:
        self._attempts[model, route.kind, route.worker, outcome] += 1
        if ttft_s is not None:
            self._first_bytes_of(model, route.kind).observe(ttft_s)
        for kind, tokens in _by_kind(usage):
            self._tokens[model, route.kind, kind] += tokens or 0

    def count_tpot(self, model: str, tpot_s: float) -> None:
        self._tpots_of(model).observe(tpot_s)

    def count_hit(self, model: str, turn: Turn, usage: Usage) -> None:
        """For a turn that is still reserved."""
        reservation = turn.reservation
        if reservation is None or usage.cached_tokens is None or not usage.prompt_tokens:
            return
        route = reservation.route
        # The router only estimates a text's length, and that error is no false belief about a cache.
        believed_share = reservation.lookup.reusable(route.first_worker, route.source) / (turn.prompt.tokens or 1)
        believed_tokens = int(believed_share * usage.prompt_tokens)
        hits = self._hits[model]
        hits.believed += believed_tokens
        hits.real += usage.cached_tokens
        if believed_tokens > usage.cached_tokens:
            hits.missed += believed_tokens - usage.cached_tokens

    def reused_share(self, model: str) -> float | None:
        prompt_tokens = sum(self._tokens[model, route, "prompt"] for route in RouteKind)
        cached_tokens = sum(self._tokens[model, route, "cached"] for route in RouteKind)
        return cached_tokens / prompt_tokens if prompt_tokens else None

    def collect(self) -> Iterator[Metric]:
        now_s = time.monotonic()
        self._forget_gone_workers(now_s)
        by_worker = ["model", "route", "worker", "outcome"]
        yield _counters("warmturn_requests", "Attempts at turns that have ended.", by_worker, self._attempts)
        yield _counters("warmturn_tokens", "As the workers reported them.", ["model", "route", "kind"], self._tokens)
        hits = {(model, kind): tokens for model, each in self._hits.items() for kind, tokens in asdict(each).items()}
        yield _counters("warmturn_hit_tokens", "As the router believed, and as reported.", ["model", "kind"], hits)
        yield from self._cache_metrics(now_s)
        yield from self._worker_metrics(now_s)
        yield GaugeMetricFamily("warmturn_open_requests", "Requests being served.", self._limits.requests.taken)
        yield GaugeMetricFamily("warmturn_queued_requests", "Requests waiting to be.", self._limits.queued_count)
        yield CounterMetricFamily("warmturn_turned_away", "Requests that got a 429.", self._limits.turned_away_count)
        if reports := {pool.name: pool.gate.report(now_s) for pool in self._registry.pools if pool.gate}:
            yield from _gate_metrics(reports)

    def _worker_metrics(self, now_s: float) -> Iterator[Metric]:
        in_flight = GaugeMetricFamily("warmturn_worker_requests", "Legs in flight.", labels=["model", "worker"])
        is_up = GaugeMetricFamily("warmturn_worker_up", "1 while it takes turns.", labels=["model", "worker"])
        for pool in self._registry.pools:
            router = pool.router
            passed_over = router.passed_over(now_s)
            for name in router.loads:
                in_flight.add_metric([pool.name, name], router.loads.own(name).requests)
                is_up.add_metric([pool.name, name], router.workers.states[name] is State.UP and name not in passed_over)
        for server in self._registry.servers.values():
            if server.pool is None:
                is_up.add_metric(["", server.name], 0)
        yield from (in_flight, is_up)

    def _cache_metrics(self, now_s: float) -> Iterator[Metric]:
        by_worker = ["model", "worker"]
        sizes = GaugeMetricFamily("warmturn_worker_cache_tokens", "What its largest tier holds.", labels=by_worker)
        fills = GaugeMetricFamily("warmturn_worker_cache_fill", "The share for live conversations.", labels=by_worker)
        for pool in self._registry.pools:
            pool.router.conversations.expire(now_s)
            for name, spec in pool.router.workers.specs.items():
                if capacity_tokens := spec.any_tier_capacity_tokens:
                    sizes.add_metric([pool.name, name], capacity_tokens)
                    fills.add_metric([pool.name, name], pool.router.loads[name].live_tokens / capacity_tokens)
        yield from (sizes, fills)

    def _forget_gone_workers(self, now_s: float) -> None:
        gone = {worker for _, _, worker, _ in self._attempts} - self._registry.workers.keys()
        self._gone_since_s = {worker: self._gone_since_s.get(worker, now_s) for worker in gone}
        for labels in list(self._attempts):
            _, _, worker, _ = labels
            if now_s - self._gone_since_s.get(worker, now_s) > _GONE_WORKER_S:
                del self._attempts[labels]


def _by_kind(usage: Usage) -> tuple[tuple[str, int | None], ...]:
    return ("prompt", usage.prompt_tokens), ("cached", usage.cached_tokens), ("output", usage.output_tokens)


def _counters(name: str, meaning: str, labels: list[str], counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family


def _gate_metrics(reports: dict[str, GateReport]) -> Iterator[Metric]:
    by_model = ["model"]
    waiting = GaugeMetricFamily("warmturn_gate_waiting_sessions", "Newcomers with a place in line.", labels=by_model)
    paused = GaugeMetricFamily("warmturn_gate_paused_sessions", "Admitted sessions that are held.", labels=by_model)
    refusals = CounterMetricFamily("warmturn_gate_refusals", "Requests that were told to try again.", labels=by_model)
    pauses = CounterMetricFamily("warmturn_gate_pauses", "Times that a session was paused.", labels=by_model)
    demand = GaugeMetricFamily("warmturn_gate_demand", "In fleets of this size, with those who wait.", labels=by_model)
    by_bound = ["model", "bound"]
    pressures = GaugeMetricFamily("warmturn_gate_pressure", "1 is full.", labels=by_bound)
    binds = GaugeMetricFamily("warmturn_gate_binds", "1 for the bound that is nearest to full.", labels=by_bound)
    for model, report in reports.items():
        waiting.add_metric([model], report.waiting)
        paused.add_metric([model], report.paused)
        refusals.add_metric([model], report.refused_total)
        pauses.add_metric([model], report.paused_total)
        demand.add_metric([model], report.demand)
        for bound, pressure in report.pressures.items():
            pressures.add_metric([model, bound], pressure)
            binds.add_metric([model, bound], bound is report.binds)
    yield from (waiting, paused, refusals, pauses, demand, pressures, binds)
