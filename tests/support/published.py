"""The benchmark's published gates, each in front of a real router."""

import math
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np

from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import AGENT_MODEL, find_profile
from warmturn.routing.gate import Patience
from warmturn.routing.model import Outcome, Prompt, Role, WorkerSpec
from warmturn.routing.router import Router
from warmturn.routing.settings import RoutingSettings
from warmturn.wire.apis import Usage

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from published_gates import progress_ttl, thunder_agent
from published_gates.base import InsideKnowledge
from published_gates.lease import LeaseRules
from published_gates.progress_ttl import ProgressTtlRules

CAPACITY = 100_000
STEP_TIMES = find_profile("h200", AGENT_MODEL, ServerConfig()).step_times
LEASE = LeaseRules()
PROGRESS_TTL = ProgressTtlRules()
ORIGINAL = thunder_agent.ORIGINAL
DYNAMO = thunder_agent.DYNAMO
best_lifetime_s = progress_ttl.best_lifetime_s


class GateDriver:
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
