"""The gate with the real router, on a clock that the test moves. Lengths are in thousands of tokens."""

import zlib

import numpy as np
from support.cores import new_router

from warmturn.routing.gate import Gate, Patience
from warmturn.routing.model import Outcome, Prompt, Role, State, WorkerSpec
from warmturn.routing.teams import EVERYONE
from warmturn.wire.apis import Usage

WORKER_TOKENS = 1_000_000
# Long enough for a cold prefill to stall its worker.
USUAL = 100


def prompt_of(session, length, opening=0):
    names = [f"{'everyone' if block < opening else session} {block}" for block in range(length)]
    return Prompt(np.array([zlib.crc32(name.encode()) for name in names], np.int64), 1000 * length)


class Fleet:
    """A turn that goes is routed at once, and runs until the test ends it."""

    def __init__(self, workers=1, host_tokens=0):
        self.router = new_router("X" * workers, policy="cost", capacity_tokens=WORKER_TOKENS, host_tokens=host_tokens)
        self.gate = Gate(self.router)
        self.now_s = 0.0
        self.verdicts = {}
        self.residents = []
        # What workers report of every turn.
        self.cached_tokens = None

    def send(
        self, session, length=USUAL, patience=Patience.WAITS, parent=None, opening=0, is_named=True, team=EVERYONE
    ):
        turn = self.router.identify(prompt_of(session, length, opening), session if is_named else None, self.now_s)
        if verdict := self.gate.arrive(turn, self.now_s, parent, patience, team):
            self._follow(verdict)
        return turn

    def has_gone(self, turn):
        return turn in self.verdicts and self.verdicts[turn].retry_after_s is None

    def end(self, turn, queued_s=0.0):
        """A turn that is not timed has None."""
        if turn.reservation:
            self.router.note_first_token(turn, self.now_s, is_timed=False)
            self.router.release(turn, Outcome.OK, self.now_s, Usage(None, 0, self.cached_tokens))
            turn.queued_s = queued_s
        self.gate.leave(turn, self.now_s)
        self.router.finish(turn, self.now_s)

    def serve(self, session, length=USUAL, queued_s=0.0, **options):
        turn = self.send(session, length, **options)
        assert self.has_gone(turn)
        self.end(turn, queued_s)

    def call_aside(self, session, subject):
        """A short request under the session's id, which is no part of its conversation."""
        turn = self.router.identify(prompt_of(f"{session} {subject}", 1), session, self.now_s)
        self._follow(self.gate.arrive(turn, self.now_s))
        self.end(turn)

    def fill(self):
        """With sessions that are past their youth."""
        while self.has_gone(turn := self.send(f"resident-{len(self.residents)}", patience=Patience.LEAVES)):
            self.end(turn)
            self.residents.append(turn.conversation.session.name)
            self.now_s += 0.1
            for _ in range(20):
                self.serve(self.residents[-1])
        return self

    def wait(self, seconds, length=USUAL, queued_s=0.0):
        """Meanwhile each resident sends a turn a second."""
        for _ in range(round(seconds)):
            self.now_s += 1
            for session in self.residents:
                self.serve(session, length, queued_s)
            if self.gate.next_decision_s is not None:
                for verdict in self.gate.decide(self.now_s):
                    self._follow(verdict)

    def grow(self, tokens):
        self.router.add_worker(WorkerSpec(f"added-{len(self.router.loads)}", Role.DIRECT, tokens))

    def lose(self, worker):
        """Returns the residents whose cache it had. They fall silent."""
        homeless = [each.session.name for each in self.router.conversations.at_home_on(worker)]
        self.residents = [each for each in self.residents if each not in homeless]
        self.router.workers.set_state(worker, State.DOWN)
        self.router.note_emptied(worker)
        return homeless

    def report(self):
        return self.gate.report(self.now_s)

    def _follow(self, verdict):
        assert verdict.turn not in self.verdicts
        self.verdicts[verdict.turn] = verdict
        if verdict.retry_after_s is None:
            self.router.reserve(verdict.turn, self.now_s)
        else:
            self.end(verdict.turn)
