"""Any order of events conserves pages, and no page is read with another block's content."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support.cores import BLOCK, chain, drain, new_engine, new_request

from warmturn.engine.eviction import Retention
from warmturn.engine.request import Phase
from warmturn.wire.kv import SessionTurn

PROMPTS = st.text("ab", max_size=6)
NAMES = st.sampled_from("xyz")
SESSIONS = st.builds(SessionTurn, NAMES, st.integers(1, 3))


class EngineMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.engine = new_engine(pages=12, max_step_tokens=9, max_running_requests=4)
        self.now_s = 0.0
        self.requests, self.pulls, self.step = [], [], None
        self.offers = {}
        # What was last written to each page.
        self.content = {}

    @rule(
        blocks=PROMPTS,
        output=st.integers(1, 18),
        session=st.none() | SESSIONS,
        wants_pull=st.booleans(),
        hold_id=st.none() | NAMES,
        priority=st.integers(0, 1),
        retention=st.builds(Retention, st.integers(0, 1), st.booleans()),
    )
    def submit(self, blocks, **options):
        self.requests.append(new_request(blocks, **options))
        self.engine.submit(self.requests[-1], self.now_s)
        self.admit(0)

    @rule(elapsed_s=st.sampled_from([0, 20]))
    def admit(self, elapsed_s):
        self.now_s += elapsed_s
        for pull in self.engine.admit(self.now_s):
            self.content |= dict.fromkeys(pull.pages.tolist())
            self.pulls.append(pull)

    @rule(steps=st.integers(1, 6), max_repeats=st.integers(1, 8))
    def advance(self, steps, max_repeats):
        for _ in range(steps):
            if self.step:
                for chunk in self.step.chunks:
                    end_token = chunk.first_token + chunk.token_count * self.step.repeats
                    for block in range(chunk.first_token // BLOCK, -(-end_token // BLOCK)):
                        is_full = (block + 1) * BLOCK <= end_token
                        self.content[chunk.request.pages[block]] = chunk.request.keys[block] if is_full else None
                self.engine.complete(self.step, self.now_s, self.step.repeats)
            self.step = self.engine.schedule(self.now_s, max_repeats)

    @precondition(lambda self: self.pulls)
    @rule(arrived=st.integers(0, 6))
    def finish_pull(self, arrived):
        pull = self.pulls.pop(0)
        arrived = min(arrived, len(pull.pages))
        self.content |= dict.fromkeys(pull.pages.tolist())
        self.content |= dict(zip(pull.pages[:arrived], pull.keys[pull.first_block :], strict=False))
        self.engine.finish_pull(pull, arrived, self.now_s)

    @precondition(lambda self: self.requests)
    @rule(index=st.integers(0, 50))
    def abort(self, index):
        self.engine.abort(self.requests[index % len(self.requests)], self.now_s)

    @rule(blocks=PROMPTS, name=NAMES)
    def offer(self, blocks, name):
        self.release(name, is_offer=True)
        self.offers[name] = self.engine.lend(chain(blocks)), chain(blocks)

    @rule(name=NAMES, is_offer=st.booleans())
    def release(self, name, is_offer):
        if not is_offer:
            self.engine.holds.release(name)
        elif name in self.offers:
            self.engine.give_back(self.offers.pop(name)[0])

    @rule(turn=SESSIONS)
    def drop(self, turn):
        self.engine.sessions.drop(turn)

    @invariant()
    def pages_are_conserved(self):
        pages = self.engine.page_counts()
        assert pages.free + pages.cached + pages.pinned == pages.total

    @invariant()
    def pages_in_use_hold_their_blocks(self):
        tables = [(each.pages[: each.computed_tokens // BLOCK], each.keys) for each in self.requests]
        tables += [(lent.pages_from(0), keys) for lent, keys in self.offers.values()]
        for pages, keys in tables:
            assert [self.content[page] for page in pages] == keys[: len(pages)].tolist()

    def teardown(self):
        for name in list(self.offers):
            self.release(name, is_offer=True)
        while self.pulls:
            self.finish_pull(0)
        if self.step:
            self.engine.complete(self.step, self.now_s)
        while any(request.phase is not Phase.FINISHED for request in self.requests):
            self.engine.holds.expire(float("inf"))
            assert drain(self.engine), "deadlock"
        self.engine.holds.expire(float("inf"))
        assert self.engine.clear_cache()
        assert self.engine.page_counts().free == 12


TestEngine = EngineMachine.TestCase
TestEngine.settings = settings(max_examples=200, stateful_step_count=40)
