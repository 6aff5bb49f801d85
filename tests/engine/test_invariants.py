"""Any order of events conserves pages, and no page is read with another block's content or another position's state."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support.cores import BLOCK, chain, drain, new_request, new_scheduler

from warmturn.engine import checkpoints, prefix_cache, sessions
from warmturn.engine.eviction import Retention
from warmturn.engine.request import Phase
from warmturn.wire.kv import SessionTurn, Tier

PROMPTS = st.text("ab", max_size=6)
NAMES = st.sampled_from("xyz")
TIER_SIZES = st.sampled_from([0, 9, 40])
SESSIONS = st.builds(SessionTurn, NAMES, st.integers(1, 3))


@pytest.fixture(autouse=True)
def small_distances(monkeypatch):
    """So that these short prompts meet every rule."""
    monkeypatch.setattr(checkpoints, "_NEAR_END_TOKENS", 6)
    monkeypatch.setattr(checkpoints, "_SPARE_EVERY_TOKENS", 8)
    monkeypatch.setattr(prefix_cache, "_RECENT_CHECKPOINTS", 1)
    monkeypatch.setattr(sessions, "_MAX_STUBS", 1)
    monkeypatch.setattr(sessions, "_STUB_SHARE", 0.6)


def state_at(keys, position):
    return "state", keys[position // BLOCK - 1] if position >= BLOCK else None, position


class EngineMachine(RuleBasedStateMachine):
    @initialize(state_pages=st.sampled_from([0, 2]), host_pages=TIER_SIZES, disk_pages=TIER_SIZES)
    def start(self, state_pages, host_pages, disk_pages):
        tiers = {"host_page_count": host_pages, "disk_page_count": disk_pages}
        self.scheduler = new_scheduler(12 + 4 * state_pages, 9, 4, state_pages=state_pages, **tiers)
        self.tiers, self.now_s = self.scheduler.tiers, 0.0
        self.requests, self.pulls, self.moves, self.step = [], [], [], None
        self.offers = {}
        # What was last written to each page.
        self.content = {tier: {} for tier in Tier}
        self.device = self.content[Tier.DEVICE]

    @rule(
        blocks=PROMPTS,
        output=st.integers(1, 18),
        session=st.none() | SESSIONS,
        wants_pull=st.booleans(),
        hold_id=st.none() | NAMES,
        priority=st.integers(0, 1),
        retention=st.builds(Retention, st.integers(0, 1), st.sampled_from([False, False, True])),
    )
    def submit(self, blocks, **options):
        self.requests.append(new_request(blocks, **options))
        self.scheduler.submit(self.requests[-1], self.now_s)
        self.admit(0)

    @rule(blocks=PROMPTS, session=st.none() | SESSIONS)
    def serve(self, blocks, session):
        self.submit(blocks, output=2, session=session)
        for _ in range(3):
            self.advance(3, 1)
            self.admit(0)
            while self.moves:
                self.finish_move(0, has_succeeded=True)

    @rule(elapsed_s=st.sampled_from([0, 20]))
    def admit(self, elapsed_s):
        self.now_s += elapsed_s
        for pull in self.scheduler.admit(self.now_s):
            self.device |= dict.fromkeys([*pull.pages, *pull.state])
            self.pulls.append(pull)
        self.moves += self.tiers.new_moves()

    @rule(steps=st.integers(1, 6), max_repeats=st.integers(1, 8))
    def advance(self, steps, max_repeats):
        for _ in range(steps):
            if self.step:
                for chunk in self.step.chunks:
                    self.compute(chunk, chunk.first_token + chunk.token_count * self.step.repeats)
                self.scheduler.complete(self.step, self.now_s, self.step.repeats)
            self.step = self.scheduler.schedule(self.now_s, max_repeats)

    def compute(self, chunk, end_token):
        keys, state = chunk.request.keys, chunk.state
        for block in range(chunk.first_token // BLOCK, -(-end_token // BLOCK)):
            self.device[chunk.request.pages[block]] = keys[block] if (block + 1) * BLOCK <= end_token else None
        if state:
            expected = [state_at(keys, chunk.first_token)] * (2 if chunk.first_token else 0)
            assert [self.device[page] for page in state.before] == expected
            for position, pages in [*state.checkpoints, (end_token, state.after)]:
                assert chunk.first_token < position <= end_token
                self.device |= dict.fromkeys(pages, state_at(keys, position))

    @precondition(lambda self: self.pulls)
    @rule(arrived=st.integers(0, 6))
    def finish_pull(self, arrived):
        pull = self.pulls.pop(0)
        arrived = min(arrived, len(pull.pages))
        self.device |= dict.fromkeys(pull.pages)
        self.device |= dict(zip(pull.pages[:arrived], pull.keys[pull.first_block :], strict=False))
        self.device |= dict.fromkeys(pull.state, arrived and state_at(pull.keys, (pull.first_block + arrived) * BLOCK))
        self.scheduler.finish_fetch(pull, arrived, self.now_s)

    @precondition(lambda self: self.moves)
    @rule(index=st.integers(0, 3), has_succeeded=st.sampled_from([True, True, False]))
    def finish_move(self, index, has_succeeded):
        move = self.moves.pop(index % len(self.moves))
        sides = [(self.device, move.device_pages), (self.content[move.lower_tier], move.host_pages)]
        (source, reads), (target, writes) = sides[::-1] if move.target is Tier.DEVICE else sides
        target |= {write: has_succeeded and source[read] for read, write in zip(reads, writes, strict=True)}
        self.scheduler.finish_move(move, self.now_s, has_succeeded)

    @precondition(lambda self: self.requests)
    @rule(index=st.integers(0, 50))
    def abort(self, index):
        self.scheduler.abort(self.requests[index % len(self.requests)], self.now_s)

    @rule(blocks=PROMPTS, name=NAMES)
    def offer(self, blocks, name):
        self.release(name, is_offer=True)
        lent = self.tiers.lend(chain(blocks))
        self.offers[name] = lent, chain(blocks), lent.tip.pages_from(0), lent.tip.state_pages

    @rule(name=NAMES, is_offer=st.booleans())
    def release(self, name, is_offer):
        if not is_offer:
            self.tiers.holds.release(name)
        elif name in self.offers:
            self.tiers.give_back(self.offers.pop(name)[0])

    @rule(turn=SESSIONS)
    def drop(self, turn):
        self.tiers.drop(turn)

    @invariant()
    def pages_are_conserved(self):
        for pages in filter(None, (self.scheduler.page_counts(), self.tiers.host_page_counts())):
            assert pages.free + pages.cached + pages.pinned == pages.total
            assert min(pages.free, pages.cached, pages.pinned) >= 0

    @invariant()
    def no_page_is_freed_twice_or_while_in_use(self):
        free = self.scheduler._block_manager.cache.pool.free_pages().tolist()
        in_use = {page for each in self.requests for page in (*each.pages, *each.state)}
        assert len(set(free) - in_use) == len(free)

    @invariant()
    def pages_in_use_hold_their_blocks(self):
        for each in self.requests:
            pages = each.pages[: each.computed_tokens // BLOCK]
            assert [self.device[page] for page in pages] == each.keys[: len(pages)].tolist()

    @invariant()
    def what_is_lent_stays(self):
        for lent, keys, pages, state_pages in self.offers.values():
            content, state_size = self.content[lent.cache.tier], self.scheduler.limits.state_pages if len(pages) else 0
            assert lent.tip.pages_from(0).tolist() == pages.tolist() and lent.tip.state_pages is state_pages
            assert [content[page] for page in pages] == keys[: len(pages)].tolist()
            assert [content[page] for page in state_pages] == [state_at(keys, len(pages) * BLOCK)] * state_size

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for name in list(self.offers):
            self.release(name, is_offer=True)
        while self.pulls:
            self.finish_pull(0)
        while self.moves:
            self.finish_move(0, has_succeeded=True)
        if self.step:
            self.scheduler.complete(self.step, self.now_s)
        drain(self.scheduler)
        while any(request.phase is not Phase.FINISHED for request in self.requests):
            self.tiers.holds.expire(float("inf"))
            assert drain(self.scheduler), "deadlock"
        self.tiers.holds.expire(float("inf"))
        assert self.scheduler.clear_cache()
        for pages in filter(None, (self.scheduler.page_counts(), self.tiers.host_page_counts())):
            assert pages.free == pages.total
        assert not self.tiers._disk or self.tiers._disk.cache.pool.free_count == self.scheduler.limits.disk_page_count


TestEngine = EngineMachine.TestCase
TestEngine.settings = settings(max_examples=400, stateful_step_count=40)
