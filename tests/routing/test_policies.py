import random

import pytest
from msgspec.structs import replace
from support.cores import new_router, prompt, serve

from warmturn.routing.liveness import Liveness
from warmturn.routing.policies.base import Candidate, Situation
from warmturn.routing.settings import RoutingSettings
from warmturn.routing.speeds import Speeds

PROMPT = 100_000
IDLE = Candidate("", 0, PROMPT, 0, 0, False, 0, 0, 0.0, 0, 0, 0, 0, 0, 600_000, 600_000)
HOME = replace(IDLE, name="home", cached_tokens=99_000, uncached_tokens=1000, is_familiar=True)
AWAY = replace(IDLE, name="away", pullable_tokens=99_000)
COLD = replace(IDLE, name="away")


def pick(policy, *candidates, weights=None, **told):
    speeds = Speeds()
    speeds.note_prompt(PROMPT)
    situation = replace(Situation(PROMPT, False, speeds, can_pull=True, can_drop=True), **told)
    return RoutingSettings(policy=policy, policy_weights=weights).new_policy().pick(candidates, situation).name


@pytest.mark.parametrize(
    ("trouble", "term"),
    [
        ({"queued_prefill_s": 8.0}, "queue=0"),
        ({"requests": 12}, "stall=0"),
        ({"live_tokens": 500_000}, "balance=0, pressure=0"),
        ({"context_tokens": 550_000}, "overflow=0"),
    ],
)
def test_cost_stays_at_home_until_one_of_its_terms_outweighs_the_move(trouble, term):
    assert pick("cost", HOME, AWAY) == "home"
    assert pick("cost", replace(HOME, **trouble), AWAY) == "away"
    assert pick("cost", replace(HOME, **trouble), AWAY, weights=term) == "home"


def test_in_a_crowded_fleet_cost_moves_less_where_it_cannot_drop_and_less_again_where_it_cannot_pull():
    def least_queue_to_leave_s(away, live_tokens=0, **verbs):
        home, away = (replace(each, live_tokens=live_tokens) for each in (HOME, away))
        return next(s for s in range(200) if pick("cost", replace(home, queued_prefill_s=s), away, **verbs) == "away")

    waits_s = [
        least_queue_to_leave_s(AWAY),
        least_queue_to_leave_s(AWAY, can_drop=False),
        least_queue_to_leave_s(AWAY, live_tokens=450_000, can_drop=False),
        least_queue_to_leave_s(COLD, live_tokens=450_000, can_drop=False, can_pull=False),
    ]
    assert 0 < waits_s[0] == waits_s[1] < waits_s[2] < waits_s[3]


def test_on_a_slow_link_a_long_pull_counts_for_more_than_its_seconds():
    speeds = Speeds()
    speeds.note_prompt(PROMPT)
    for _ in range(50):
        speeds.observe(PROMPT, 10, PROMPT, 0, 3.3)
        speeds.observe(0, PROMPT, 0, 0, 10.6)
    queued = replace(HOME, queued_prefill_s=20.0)
    assert pick("cost", queued, AWAY, speeds=speeds) == "home"
    assert pick("cost", queued, AWAY, speeds=speeds, weights="long-pull=0") == "away"


def test_cost_spreads_sessions_that_share_a_system_prompt_and_each_keeps_its_worker():
    router = new_router("XXXX", policy="cost")
    homes = [serve(router, "s" * 50 + name, name).worker for name in "abcdefghijklmnop"]
    assert sorted(homes.count(each) for each in set(homes)) == [4, 4, 4, 4]
    assert [serve(router, "s" * 50 + name * 2, name).worker for name in "abcdefghijklmnop"] == homes


def test_cost_prefills_elsewhere_only_what_would_stall_others():
    router = new_router("PD", policy="cost", threshold=None)
    assert serve(router, "a" * 300, "alone").kind == "direct"
    for name in "bcdef":
        router.started(router.route(prompt(name), name, 0), 0, is_timely=False)
    assert serve(router, "z" * 300, "large").kind == "prefill"


def test_a_threshold_that_is_given_goes_over_the_price():
    assert serve(new_router("PD", policy="cost"), "a" * 300, "alone").kind == "prefill"


@pytest.mark.parametrize(
    ("policy", "weights", "home", "picked"),
    [
        ("cache-aware", None, {"requests": 64}, "home"),
        ("cache-aware", None, {"requests": 65}, "away"),
        ("cache-aware", "load-gap=8", {"requests": 9}, "away"),
        ("cache-aware", None, {"cached_tokens": 30_000, "uncached_tokens": 70_000, "requests": 1}, "away"),
        ("lmetric", None, {"requests": 98}, "home"),
        ("lmetric", None, {"requests": 100}, "away"),
        ("dynamo-kv", None, {"context_tokens": 98_000}, "home"),
        ("dynamo-kv", None, {"context_tokens": 100_000}, "away"),
        ("dynamo-kv", "Prefill_Scale = 2", {"context_tokens": 100_000}, "home"),
        ("least-ttft", None, {"requests": 500, "queued_prefill_s": 5.0}, "home"),
        ("least-ttft", None, {"queued_prefill_s": 20.0}, "away"),
        ("sticky", None, {"requests": 500, "queued_prefill_s": 20.0}, "home"),
    ],
)
def test_the_published_rules_turn_where_their_formulas_say(policy, weights, home, picked):
    assert pick(policy, replace(HOME, **home), COLD, weights=weights) == picked


def test_speeds_are_learnt_from_noisy_first_tokens_on_hardware_forty_times_slower():
    def true_s(cached, new, pulled):
        return 0.5 + 640e-6 * new + 30e-9 * new * (cached + new / 2) + 100e-6 * pulled

    generator, speeds = random.Random(0), Speeds()
    for _ in range(400):
        cached, new = generator.randrange(50_000), generator.choice([50, 500, 5000, 20_000])
        pulled = cached * (generator.random() < 0.2)
        speeds.observe(cached, new, pulled, 0, true_s(cached, new, pulled) * generator.uniform(0.9, 1.1))
    for cached, new in ((0, 30_000), (40_000, 1000)):
        assert speeds.prefill_s(cached, new) == pytest.approx(true_s(cached, new, 0), rel=0.05)
    assert speeds.pull_s(40_000) == pytest.approx(4, rel=0.1)


def test_a_session_stops_counting_once_it_is_silent_for_longer_than_nearly_all_pauses():
    liveness = Liveness()
    for _ in range(64):
        liveness.note_pause(10)
    liveness.place("old", "w", 500, 0)
    liveness.place("new", "w", 70, 8)
    liveness.expire(11)
    assert liveness.tokens == {"w": 70}
