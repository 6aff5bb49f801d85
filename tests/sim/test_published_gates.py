"""The rules that tell the benchmark's baselines apart, each through a real router."""

import math
import sys
from collections import Counter, deque
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import AGENT_MODEL, find_profile
from warmturn.routing.gate import Patience
from warmturn.routing.model import Outcome, Prompt, Role, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings
from warmturn.wire.apis import Usage

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from published_gates.base import InsideKnowledge
from published_gates.lease import LeaseRules
from published_gates.progress_ttl import ProgressTtlRules, best_lifetime_s
from published_gates.thunder_agent import DYNAMO, ORIGINAL

CAPACITY = 100_000
STEP_TIMES = find_profile("h200", AGENT_MODEL, ServerConfig()).step_times
LEASE = LeaseRules()
PROGRESS_TTL = ProgressTtlRules()
ALL_RULES = pytest.mark.parametrize("rules", [ORIGINAL, DYNAMO, LEASE, PROGRESS_TTL], ids=["A", "Dynamo", "B", "C"])


class Desk:
    """Drives a gate as the simulator does. Sessions have one turn at a time, which ends when the test says so."""

    def __init__(self, rules, workers="x", host_tokens=0, end_s=math.inf, **turns_by_session):
        specs = [WorkerSpec(name, Role.DIRECT, CAPACITY, host_capacity_tokens=host_tokens) for name in workers]
        self.router = Router(specs, RoutingSettings(mechanism=("pd-colo",)).config())
        self.engine_queues = Counter()
        self._turns_by_session = turns_by_session
        knowledge = InsideKnowledge(self._is_last_turn, end_s, STEP_TIMES, self.engine_queues.__getitem__)
        self.gate = rules.new_gate(self.router, knowledge)
        self.now_s = 0.0
        # By session, of its last turn.
        self.turns = {}
        self.verdicts = {}
        self._first_keys = {}
        self._unused_keys = count(1, 10**6)

    def send(self, session, tokens, parent=None, patience=Patience.WAITS):
        """Its worker, if it goes at once."""
        first_key = self._first_keys.setdefault(session, next(self._unused_keys))
        prompt = Prompt(np.arange(first_key, first_key + tokens // 100), tokens)
        turn = self.turns[session] = self.router.identify(prompt, session, self.now_s)
        self.verdicts.pop(session, None)
        if verdict := self.gate.arrive(turn, self.now_s, parent, patience):
            self._follow(verdict)
        self.wait(0)
        return self.worker_of(session)

    def end(self, session):
        turn = self.turns[session]
        if turn.reservation:
            self.router.release(turn, Outcome.OK, self.now_s, Usage(turn.prompt.tokens, 0))
        self.gate.leave(turn, self.now_s)
        self.router.finish(turn, self.now_s)
        self.wait(0)

    def serve(self, session, tokens):
        worker = self.send(session, tokens)
        assert worker
        self.end(session)
        return worker

    def wait(self, seconds):
        end_s = self.now_s + seconds
        while (due_s := self.gate.next_decision_s) is not None and due_s <= end_s:
            self.now_s = due_s
            for verdict in self.gate.decide(due_s):
                self._follow(verdict)
        self.now_s = end_s

    def worker_of(self, session):
        reservation = self.turns[session].reservation
        return reservation and reservation.route.worker

    def running(self):
        return {session for session in self.turns if self.worker_of(session)}

    def paused(self):
        self.gate.decide(self.now_s)
        return {name for name, program in self.gate.programs.items() if program.is_paused and not program.is_new}

    def _is_last_turn(self, turn):
        return turn.number_in_session == self._turns_by_session.get(turn.conversation.session.name)

    def _follow(self, verdict):
        self.verdicts[verdict.turn.conversation.session.name] = verdict
        if verdict.retry_after_s is None:
            self.router.reserve(verdict.turn, self.now_s)
            self.router.note_first_token(verdict.turn, self.now_s)


@ALL_RULES
def test_a_newcomer_takes_the_emptier_worker_and_its_sub_agent_joins_it_even_with_no_room(rules):
    desk = Desk(rules, "xy")
    assert [desk.send("a", 70_000), desk.send("b", 20_000), desk.send("c", 10_000)] == ["x", "y", "y"]
    assert desk.send("helper", 50_000, parent="a") == "x"


@ALL_RULES
def test_only_a_client_that_will_not_wait_is_refused_and_it_keeps_no_place(rules):
    desk = Desk(rules, a=1)
    desk.send("a", 70_000)
    desk.send("hasty", 40_000, patience=Patience.LEAVES)
    desk.end("hasty")
    desk.send("patient", 70_000, patience=Patience.RETRIES)
    desk.wait(200)
    assert desk.verdicts["hasty"].retry_after_s and "patient" not in desk.verdicts

    desk.end("a")
    desk.wait(5)
    assert desk.running() == {"patient"}
    assert 200 <= desk.verdicts["patient"].waited_s <= 205
    assert desk.gate.next_decision_s is None


@ALL_RULES
def test_a_held_turn_whose_client_leaves_is_never_let_go(rules):
    desk = Desk(rules)
    desk.send("a", 70_000)
    desk.send("b", 70_000)
    desk.end("b")
    desk.wait(2000)
    assert desk.running() == {"a"} and set(desk.gate.programs) == {"a"}


@pytest.mark.parametrize(("rules", "limit_s"), [(ORIGINAL, 1800), (DYNAMO, 1800), (LEASE, 1800), (PROGRESS_TTL, 300)])
def test_an_overdue_turn_needs_no_room(rules, limit_s):
    desk = Desk(rules)
    desk.send("a", 70_000)
    desk.send("b", 70_000)
    desk.wait(2000)
    assert desk.verdicts["b"].waited_s == limit_s


@ALL_RULES
def test_the_smallest_newcomer_passes_an_older_one_that_does_not_fit(rules):
    desk = Desk(rules)
    desk.send("a", 60_000)
    desk.send("large", 60_000)
    desk.send("small", 10_000)
    desk.wait(5)
    assert desk.running() == {"a", "small"}


@pytest.mark.parametrize(
    ("rules", "admitted"),
    [(ORIGINAL, 1), (DYNAMO, 6), (LEASE, 1), (PROGRESS_TTL, 1), (LeaseRules(counts_host_tier=True, share=0.5), 3)],
)
def test_of_the_published_constants_only_dynamos_count_the_host_tier(rules, admitted):
    desk = Desk(rules, host_tokens=4 * CAPACITY)
    for name in "abcdefgh":
        desk.send(name, 60_000)
    assert len(desk.running()) == admitted


def test_thunder_agent_counts_an_idle_session_in_full_and_100_more_until_it_is_released():
    desk = Desk(ORIGINAL, a=2)
    desk.serve("a", 50_000)
    desk.send("b", 49_900)
    desk.wait(1000)
    assert not desk.running()
    desk.serve("a", 50_000)
    assert not desk.running()
    desk.wait(5)
    assert desk.running() == {"b"}


def test_thunder_agent_holds_a_newcomer_that_fits_until_the_tick_while_another_waits():
    desk = Desk(ORIGINAL)
    desk.send("a", 60_000)
    desk.send("b", 60_000)
    desk.wait(1)
    desk.send("c", 1000)
    desk.wait(10)
    assert desk.verdicts["c"].waited_s == 4


@pytest.mark.parametrize(
    ("rules", "grown_tokens", "paused"),
    [(ORIGINAL, 47_000, set()), (ORIGINAL, 52_000, {"small"}), (DYNAMO, 47_000, {"small", "middle"})],
)
def test_thunder_agent_pauses_the_smallest_idle_sessions_down_to_its_target(rules, grown_tokens, paused):
    desk = Desk(rules)
    for name, tokens in {"large": 25_000, "small": 10_000, "middle": 15_000, "grows": 1000}.items():
        desk.serve(name, tokens)
    desk.send("grows", grown_tokens)
    desk.wait(5)
    assert desk.paused() == paused


def test_thunder_agent_marks_every_running_session_when_pausing_the_idle_is_not_enough():
    desk = Desk(ORIGINAL)
    for name in "abc":
        desk.serve(name, 1000)
    for name in "abc":
        desk.send(name, 34_000)
    desk.wait(6)
    assert not desk.paused()
    for name in "abc":
        desk.end(name)
    assert desk.paused() == set("abc")


def test_thunder_agent_resumes_a_waiting_session_before_a_smaller_new_one_and_on_any_worker():
    desk = Desk(ORIGINAL, "xy", other=1)
    assert [desk.serve("a", 45_000), desk.send("other", 90_000), desk.serve("grows", 20_000)] == ["x", "y", "x"]
    desk.send("grows", 99_000)
    desk.wait(5)
    assert desk.send("new", 58_000) is None and desk.send("a", 60_000) is None
    desk.end("other")
    desk.wait(5)
    assert desk.worker_of("a") == "y" and desk.worker_of("new") is None


def test_dynamo_resumes_only_up_to_its_lower_mark():
    for rules, running in ((ORIGINAL, {"b", "c"}), (DYNAMO, {"b"})):
        desk = Desk(rules, a=1)
        for name, tokens in {"a": 90_000, "b": 40_000, "c": 50_000}.items():
            desk.send(name, tokens)
        desk.end("a")
        desk.wait(5)
        assert desk.running() == running


@pytest.mark.parametrize(("rules", "waited_s"), [(ORIGINAL, 1800), (DYNAMO, 800)])
def test_only_dynamo_forgets_an_idle_session(rules, waited_s):
    desk = Desk(rules)
    desk.serve("a", 70_000)
    desk.wait(1000)
    desk.send("b", 70_000)
    desk.wait(2000)
    assert desk.verdicts["b"].waited_s == waited_s


def test_thunder_agent_holds_nobody_for_sessions_that_ended_with_the_load():
    desk = Desk(ORIGINAL, end_s=100)
    desk.serve("a", 70_000)
    desk.send("b", 70_000)
    desk.wait(2000)
    assert desk.verdicts["b"].waited_s == 100


@pytest.mark.parametrize(("rules", "worker"), [(ORIGINAL, "y"), (DYNAMO, "x")])
def test_dynamo_discounts_idle_sessions_in_placing_a_forced_resume(rules, worker):
    desk = Desk(replace(rules, longest_wait_s=60), "xy")
    desk.serve("idle", 80_000)
    desk.send("busy", 50_000)
    desk.send("forced", 70_000)
    desk.wait(60)
    assert desk.worker_of("forced") == worker


def test_the_lease_gate_reclaims_after_30_s_and_the_longest_idle_first():
    desk = Desk(LEASE)
    desk.serve("older", 50_000)
    desk.wait(0.5)
    desk.serve("newer", 40_000)
    desk.send("b", 50_000)
    desk.wait(100)
    assert desk.verdicts["b"].waited_s == 29.5
    assert desk.paused() == {"older"}


def test_the_lease_gate_lets_an_admitted_session_overfill_its_worker_and_pauses_only_the_reclaimable():
    desk = Desk(LEASE)
    desk.serve("stale", 20_000)
    desk.wait(30)
    desk.serve("fresh", 40_000)
    desk.serve("grows", 30_000)
    assert desk.send("grows", 90_000) == "x"
    assert desk.paused() == {"stale"}


@pytest.mark.parametrize(("away_s", "worker"), [(3000, None), (3600, "y")])
def test_the_lease_gate_keeps_a_paused_session_for_its_own_worker_until_it_has_forgotten_it(away_s, worker):
    desk = Desk(LEASE, "xy", other=1)
    desk.serve("a", 60_000)
    desk.send("other", 70_000)
    desk.wait(30)
    assert desk.send("b", 60_000) == "x"
    desk.end("other")
    desk.wait(away_s)
    assert desk.send("a", 60_000) == worker


def test_the_lease_gate_serves_the_paused_before_the_new_and_then_the_smallest():
    desk = Desk(LEASE, full=1)
    desk.serve("paused", 50_000)
    desk.wait(30)
    # It counts as the worker's capacity.
    assert desk.send("full", 150_000) == "x"
    for name, tokens in {"older": 40_000, "smaller": 30_000, "paused": 55_000}.items():
        desk.send(name, tokens)
        desk.wait(1)
    desk.end("full")
    assert desk.running() == {"paused", "smaller"}


@pytest.mark.parametrize(
    ("gaps_s", "miss_s", "least_s", "most_s"),
    [([1.0] * 99, 20, 0, 0), ([1.0] * 100, 20, 1, 1.2), ([2.0, 8.0] * 50, 50, 10, 10), ([2.0, 8.0] * 50, 3, 0, 0)],
)
def test_a_lifetime_covers_the_usual_gap_only_where_a_miss_would_cost_more(gaps_s, miss_s, least_s, most_s):
    assert least_s <= best_lifetime_s(deque(gaps_s), miss_s) <= most_s


def quick_turns(desk, session, tokens, turn_count, growth=0):
    for number in range(turn_count):
        desk.serve(session, tokens + growth * number)
        desk.wait(0.5)


def test_progress_ttl_keeps_an_idle_sessions_room_only_once_it_has_100_gaps_and_only_for_its_lifetime():
    desk = Desk(PROGRESS_TTL, early=1)
    desk.serve("a", 70_000)
    assert desk.serve("early", 70_000)
    quick_turns(desk, "a", 70_000, 101)
    desk.serve("a", 70_000)
    assert desk.send("b", 70_000) is None
    desk.wait(2)
    assert desk.running() == {"b"} and desk.paused() == {"a"}


def test_progress_ttl_makes_a_session_yield_after_14_turns_in_a_row():
    desk = Desk(PROGRESS_TTL, warms=110)
    quick_turns(desk, "warms", 70_000, 110)
    desk.send("a", 70_000)
    desk.send("b", 70_000)
    for _ in range(13):
        desk.end("a")
        desk.wait(0.5)
        assert desk.send("a", 70_000)
    desk.end("a")
    assert desk.running() == {"b"}


@pytest.mark.parametrize(("growth", "worker"), [(0, "x"), (10_000, None)])
def test_progress_ttl_keeps_a_reserve_for_growth(growth, worker):
    desk = Desk(PROGRESS_TTL, earlier=3)
    quick_turns(desk, "earlier", 10_000, 3, growth)
    desk.send("a", 40_000)
    assert desk.send("b", 40_000) == worker


def test_progress_ttl_waives_the_reserve_on_a_worker_with_nothing_to_do():
    desk = Desk(PROGRESS_TTL, earlier=3)
    quick_turns(desk, "earlier", 10_000, 3, growth=10_000)
    assert desk.send("a", 99_000) == "x"


def test_progress_ttl_admits_nobody_past_a_queue_in_the_engine_or_64_sessions():
    desk = Desk(PROGRESS_TTL)
    desk.engine_queues["x"] = 1
    for number in range(70):
        desk.send(f"s{number}", 1000)
    assert not desk.running()
    desk.engine_queues.clear()
    desk.wait(1)
    assert len(desk.running()) == 64


def test_progress_ttl_resumes_the_most_recently_served_first():
    desk = Desk(PROGRESS_TTL, full=1)
    quick_turns(desk, "earlier", 60_000, 1)
    quick_turns(desk, "later", 70_000, 1)
    for name, tokens in {"full": 90_000, "new": 50_000, "earlier": 60_000, "later": 70_000}.items():
        desk.send(name, tokens)
    desk.end("full")
    desk.wait(1)
    assert desk.running() == {"later"}


@pytest.mark.parametrize(("other_tokens", "worker"), [(30_000, "y"), (33_000, None)])
def test_progress_ttl_moves_a_session_only_to_a_worker_with_much_more_room(other_tokens, worker):
    desk = Desk(PROGRESS_TTL, "xy")
    desk.serve("a", 40_000)
    assert [desk.send("b", 80_000), desk.send("other", other_tokens)] == ["x", "y"]
    assert desk.send("a", 40_000) == worker


def test_progress_ttl_marks_only_enough_and_the_longest_in_service_first():
    desk = Desk(PROGRESS_TTL)
    desk.send("older", 40_000)
    desk.wait(10)
    desk.send("newer", 40_000)
    desk.send("helper", 40_000, parent="newer")
    desk.wait(1)
    desk.paused()
    assert [name for name, program in desk.gate.programs.items() if program.is_marked] == ["older"]
