"""Checkpoints and the host tier. With blocks of 4 tokens, the checkpoint near a prompt's end is 12 before it."""

import pytest
from support.cores import BLOCK, chain, drain, new_request, new_scheduler, served

from warmturn.engine.eviction import Retention
from warmturn.engine.request import Phase
from warmturn.wire.kv import PromptTokens, SessionTurn, Tier

STATE = 10


def hybrid(pages=400, **limits):
    return new_scheduler(pages, state_pages=STATE, **limits)


def usable(scheduler, blocks):
    lent = scheduler.tiers.lend(chain(blocks))
    scheduler.tiers.give_back(lent)
    return lent.tip.end_block


def test_checkpoints_lie_near_a_prompts_end_at_its_end_and_at_the_end_of_its_answer():
    scheduler, prompt = hybrid(), "a" * 20
    served(scheduler, prompt, output=3 * BLOCK + 2)
    assert scheduler.page_counts().cached == 23 + 3 * STATE
    assert [usable(scheduler, (prompt + "!!!")[:blocks]) for blocks in (7, 8, 19, 20, 22, 23)] == [0, 8, 8, 20, 20, 23]


def test_a_first_divergence_far_from_the_end_misses_once_and_is_reported():
    scheduler = hybrid()
    all_stats = [served(scheduler, "s" * 10 + letter * 20).stats for letter in "abc"]
    assert [(each.matched_tokens, each.cached_tokens) for each in all_stats] == [(0, 0), (40, 0), (40, 40)]
    assert scheduler.prompt_tokens == PromptTokens(total=3 * 121, matched=80, usable=40)


def test_spare_checkpoints_in_a_long_prompt_take_only_free_pages():
    prompt = "a" * 1100
    roomy, full = hybrid(1200, max_step_tokens=4100), hybrid(1200, max_step_tokens=4100)
    served(full, "b" * 1100)
    for scheduler, expected in ((roomy, 1024), (full, 0)):
        served(scheduler, prompt)
        assert usable(scheduler, prompt[:1050]) == expected


def test_states_pay_for_blocks_and_blocks_for_states():
    scheduler = hybrid(100)
    for letter in "abcdef":
        served(scheduler, letter * 2)
    # It needs 31 blocks, a running state and two checkpoints, and 28 pages are free: three prefixes of 12 cover that.
    served(scheduler, "z" * 30)
    assert [usable(scheduler, letter * 2) for letter in "abcdef"] == [0, 0, 0, 2, 2, 2]

    for letter in "ghijkl":
        served(scheduler, letter * 2)
    assert [usable(scheduler, letter * 2) for letter in "ghijkl"] == [2] * 6
    assert usable(scheduler, "z" * 30) == 0


def test_a_checkpoint_that_a_session_has_passed_goes_before_older_ones():
    scheduler = hybrid(92)
    served(scheduler, "oo")
    for turn in (1, 2, 3):
        served(scheduler, "ab" * turn, session=SessionTurn("s", turn))
    served(scheduler, "z" * 11)
    served(scheduler, "y" * 11)
    assert [usable(scheduler, blocks) for blocks in ("ab", "oo", "ababab")] == [0, 2, 6]


@pytest.mark.parametrize("keeps_answers", [True, False])
def test_a_long_session_neither_evicts_idle_ones_nor_gets_deep(keeps_answers):
    scheduler, prompt = hybrid(1000, host_page_count=5000), "s" * 20
    for letter in "abcd":
        served(scheduler, letter * 20, session=SessionTurn(letter, 1))
    for turn in range(1, 100):
        prompt += "!!x" if keeps_answers else "yyx"
        served(scheduler, prompt, output=2 * BLOCK, session=SessionTurn("s", turn))
    assert [scheduler.tiers.lend(chain(letter * 20)).cache.tier for letter in "abcd"] == [Tier.DEVICE] * 4
    assert len(list(scheduler.tiers.lend(chain(prompt)).tip.path_to_root())) < 15


def test_one_pin_covers_blocks_and_state_and_a_hopeless_request_evicts_nothing():
    scheduler = hybrid(60)
    served(scheduler, "abcde")
    served(scheduler, "xy")
    lent, blocked = scheduler.tiers.lend(chain("abcde")), new_request("z" * 18)
    before = scheduler.page_counts()
    scheduler.submit(blocked, 0.0)
    assert (drain(scheduler), blocked.phase, scheduler.page_counts(), before.pinned) == (
        [],
        Phase.WAITING,
        before,
        5 + STATE,
    )
    scheduler.tiers.give_back(lent)
    assert drain(scheduler) == [blocked]


def test_a_later_turn_lowers_the_priority_of_a_prefixs_checkpoints():
    scheduler = hybrid(65)
    for blocks, priority in (("aa", 5), ("bb", 5), ("bbc", -5), ("z" * 11, 5), ("y", 5)):
        served(scheduler, blocks, retention=Retention(priority))
    assert [usable(scheduler, blocks) for blocks in ("aa", "bbc")] == [2, 0]


@pytest.mark.parametrize("state_pages", [0, 2])
class TestHostTier:
    @pytest.fixture
    def scheduler(self, state_pages):
        scheduler = new_scheduler(9 + 4 * state_pages, state_pages=state_pages, host_page_count=100)
        served(scheduler, "abcdef", session=SessionTurn("s", 1))
        return scheduler

    def push_out(self, scheduler):
        for letter in "xy":
            served(scheduler, letter * 7)

    def test_a_prefix_comes_back_while_other_requests_run(self, scheduler):
        self.push_out(scheduler)
        back = new_request("abcdef")
        scheduler.submit(back, 0.0)
        scheduler.admit(0.0)
        (move,) = scheduler.tiers.new_moves()
        assert (back.phase, move.target, scheduler.schedule(0.0)) == (Phase.FETCHING, Tier.DEVICE, None)
        scheduler.finish_move(move, 0.0)
        drain(scheduler)
        assert back.stats.restored_tokens == back.stats.cached_tokens == 6 * BLOCK

    def test_a_turn_copies_only_what_is_new(self, scheduler, state_pages):
        scheduler.submit(new_request("abcdefg"), 0.0)
        scheduler.admit(0.0)
        scheduler.complete(scheduler.schedule(0.0), 0.0)
        assert [len(move.host_pages) for move in scheduler.tiers.new_moves()] == [1 + state_pages]

    def test_a_peer_reads_from_the_tier_that_has_more(self, scheduler):
        near = scheduler.tiers.lend(chain("abcdef"))
        scheduler.tiers.give_back(near)
        self.push_out(scheduler)
        far = scheduler.tiers.lend(chain("abcdef"))
        assert (near.cache.tier, far.cache.tier, far.tip.end_block) == (Tier.DEVICE, Tier.HOST, 6)

    @pytest.mark.parametrize("is_in_flight", [False, True])
    def test_drop_clears_both_even_during_the_copy(self, scheduler, is_in_flight):
        scheduler.submit(new_request("abcdefg", session=SessionTurn("s", 2)), 0.0)
        scheduler.admit(0.0)
        scheduler.complete(scheduler.schedule(0.0), 0.0)
        if not is_in_flight:
            drain(scheduler)
        scheduler.tiers.drop(SessionTurn("s", 2))
        drain(scheduler)
        assert scheduler.page_counts().cached == scheduler.tiers.host_page_counts().cached == 0

    def test_what_is_to_go_first_is_not_copied(self, scheduler):
        before = scheduler.tiers.host_page_counts()
        served(scheduler, "mn", retention=Retention(goes_first=True))
        assert scheduler.tiers.host_page_counts() == before
