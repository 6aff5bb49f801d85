"""The routing core and engine cores together in virtual time: no sockets, no clock and no token ids."""

import heapq
import itertools
from collections import Counter

import numpy as np
import pytest

from warmturn.cost.hardware import H100, LINK_BYTES_PER_S
from warmturn.cost.shapes import find_config, shape_of
from warmturn.cost.steps import estimate_step_times, prefill_seconds, step_seconds
from warmturn.engine.core import Engine
from warmturn.engine.limits import EngineLimits
from warmturn.engine.request import Request
from warmturn.routing.loads import WorkerLoad
from warmturn.routing.model import Prompt, Role, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.settings import Mechanism, RoutingSettings
from warmturn.wire.kv import SessionTurn

SHAPE = shape_of(find_config("Qwen/Qwen3-8B"), "")
TIMES = estimate_step_times(SHAPE, H100, element_bytes=2)
BLOCK = 16
BLOCK_S = BLOCK * SHAPE.kv_elements_per_token * 2 / LINK_BYTES_PER_S
LIMITS = EngineLimits(page_count=20_000, block_tokens=BLOCK, max_step_tokens=8192, max_running_requests=64)
OUTPUT_TOKENS = 200


class Simulation:
    """Sessions are generators. They yield a pause in seconds, or a leg and the worker to run it on."""

    def __init__(self, roles, mechanism, policy):
        specs = [WorkerSpec(f"w{index}", role, LIMITS.capacity_tokens) for index, role in enumerate(roles)]
        self.router = Router(
            specs, RoutingSettings(policy=policy, kvcache_seed_max_inflight_decode=-1).resolved(Mechanism(mechanism))
        )
        self.engines = {spec.name: Engine(LIMITS) for spec in specs}
        self.now_s, self.engine_calls = 0.0, 0
        self.routes, self.legs = [], []
        self._agenda, self._order, self._busy, self._owners, self._sources = [], itertools.count(), set(), {}, {}

    def run(self, session_count, appends):
        for index in range(session_count):
            self._resume(self._session(index, appends))
        while self._agenda:
            self.now_s, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
            for name in self.engines:
                self._poke(name)
        return self

    def _session(self, index, appends):
        yield 0.4 * index
        tokens = 0
        for appended in appends:
            tokens += appended
            keys = index * 10**6 + np.arange((tokens + OUTPUT_TOKENS) // BLOCK)
            route = self.router.route(Prompt(keys[: tokens // BLOCK], tokens), f"s{index}", self.now_s)
            self.routes.append(route)
            turn, source = SessionTurn(route.session_id, route.turn), (route.source, None, route.drop_source)
            if route.prefill_worker:
                hold_id = f"{index}/{route.turn}"
                yield Request(keys, tokens, 1, turn, hold_id=hold_id), route.prefill_worker, source
                self.router.prefilled(route)
                source = route.prefill_worker, hold_id, False
            yield Request(keys, tokens, OUTPUT_TOKENS, turn), route.worker, source
            self.router.started(route)
            self.router.finished(route, OUTPUT_TOKENS)
            tokens += OUTPUT_TOKENS
            yield 5.0

    def _resume(self, session):
        match next(session, None):
            case float(pause_s):
                self._after(pause_s, self._resume, session)
            case (request, worker, source):
                request.wants_pull = source[0] is not None
                self._owners[request], self._sources[request] = session, source
                self.legs.append(request)
                self.engines[worker].submit(request, self.now_s)

    def _poke(self, name):
        engine = self.engines[name]
        for pull in engine.admit(self.now_s):
            source, hold_id, drops = self._sources[pull.request]
            lent = self.engines[source].tiers.lend(pull.keys, hold_id)
            blocks = len(lent.tip.pages_from(pull.first_block))
            self._after(blocks * BLOCK_S, self._pulled, engine, self.engines[source], pull, lent, drops)
        if name not in self._busy and (step := engine.schedule(self.now_s, max_repeats=25)):
            self._busy.add(name)
            step_s = step_seconds(TIMES, [(chunk.first_token, chunk.token_count) for chunk in step.chunks])
            self._after(step_s * step.repeats, self._stepped, name, step)

    def _pulled(self, engine, source, pull, lent, drops):
        engine.finish_fetch(pull, len(lent.tip.pages_from(pull.first_block)), self.now_s)
        source.tiers.give_back(lent, pull.request.session if drops else None)

    def _stepped(self, name, step):
        self._busy.remove(name)
        self.engine_calls += 1
        for request in self.engines[name].complete(step, self.now_s, step.repeats):
            self._resume(self._owners[request])

    def _after(self, delay_s, action, *arguments):
        heapq.heappush(self._agenda, (self.now_s + delay_s, next(self._order), action, arguments))


APPENDS = (20_000, 300, 5000, 800)
PAIR = (Role.PREFILL, Role.DECODE)


@pytest.mark.parametrize(
    ("roles", "mechanism", "policy", "routes"),
    [
        (PAIR, "pd-disaggregation", "kv-aware", {"prefill": 20}),
        (PAIR, "pd-colo", "sticky", {"direct": 20}),
        (PAIR, "kvcache-centric", "kv-aware", {"prefill": 10, "direct": 10}),
    ],
)
def test_every_token_is_computed_about_once_and_everything_is_given_back(roles, mechanism, policy, routes):
    simulation = Simulation(roles, mechanism, policy).run(5, APPENDS)

    assert Counter(route.kind for route in simulation.routes) == routes
    computed = sum(leg.tally.prefilled_tokens for leg in simulation.legs)
    assert 5 * sum(APPENDS) <= computed <= 5 * sum(APPENDS) + BLOCK * len(simulation.legs)
    assert simulation.engine_calls < 20 * OUTPUT_TOKENS / 10, "decode steps are jumped over"
    assert all(load == WorkerLoad() for load in simulation.router.loads.values())
    for engine in simulation.engines.values():
        pages = engine.page_counts()
        assert (pages.pinned, pages.free + pages.cached) == (0, pages.total)


def test_a_session_that_moves_every_turn_leaves_one_copy():
    simulation = Simulation((Role.DIRECT, Role.DIRECT), "kvcache-centric", "default").run(1, APPENDS)
    assert [route.kind for route in simulation.routes] == ["direct", "move", "move", "move"]
    session_blocks = (sum(APPENDS) + 4 * OUTPUT_TOKENS - 1) // BLOCK
    assert [engine.page_counts().cached for engine in simulation.engines.values()] == [0, session_blocks]


def test_an_idle_fleet_matches_the_closed_form_and_repeats_exactly():
    first, second = (Simulation(PAIR, "pd-disaggregation", "default").run(1, [4001]) for _ in range(2))
    expected_s = prefill_seconds(TIMES, 0, 4001) + 250 * BLOCK_S + prefill_seconds(TIMES, 4000, 1)
    assert first.legs[1].tally.first_token_s == pytest.approx(expected_s)
    assert first.now_s == second.now_s
