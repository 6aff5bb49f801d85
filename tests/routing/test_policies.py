import random

import pytest
from msgspec.structs import replace
from support.cores import new_router, reserved, serve

from warmturn.routing.latency_model import Fetched, LatencyModel
from warmturn.routing.load import WorkerLoad
from warmturn.routing.model import Role, WorkerSpec
from warmturn.routing.policies.base import Candidate, PrefixHit, Situation
from warmturn.routing.settings import RoutingSettings

PROMPT = 100_000
HOME = {"name": "home", "cached_tokens": 99_000}
AWAY = {"name": "away", "pullable_tokens": 99_000}
COLD = {"name": "away"}


def candidate(name, cached_tokens=0, pullable_tokens=0, queued_prefill_s=0.0, **load):
    hit = PrefixHit(
        cached_tokens=cached_tokens, uncached_tokens=PROMPT - cached_tokens, pullable_tokens=pullable_tokens
    )
    queued = WorkerLoad(queued_prefill_tokens=int(queued_prefill_s > 0), prefills_end_s=queued_prefill_s, **load)
    return Candidate(WorkerSpec(name, Role.DIRECT, 600_000), queued, hit, name == "home", 0.0)


def pick(policy, *workers, weights=None, **told):
    speeds = LatencyModel()
    speeds.note_prompt(PROMPT)
    situation = Situation(
        prompt_tokens=PROMPT,
        opening_tokens=0,
        session="s",
        conversation="s",
        starts_session=False,
        starts_conversation=False,
        speeds=speeds,
        can_pull=True,
        can_drop=True,
        can_skip_prefill_worker=False,
    )
    chosen = RoutingSettings(policy=policy, policy_weights=weights).new_policy()
    return chosen.pick([candidate(**worker) for worker in workers], replace(situation, **told)).name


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
    assert pick("cost", HOME | trouble, AWAY) == "away"
    assert pick("cost", HOME | trouble, AWAY, weights=term) == "home"


def test_in_a_crowded_fleet_cost_moves_less_where_it_cannot_drop_and_less_again_where_it_cannot_pull():
    def least_queue_to_leave_s(away, live_tokens=0, **verbs):
        home, away = (each | {"live_tokens": live_tokens} for each in (HOME, away))
        return next(s for s in range(200) if pick("cost", home | {"queued_prefill_s": s}, away, **verbs) == "away")

    waits_s = [
        least_queue_to_leave_s(AWAY),
        least_queue_to_leave_s(AWAY, can_drop=False),
        least_queue_to_leave_s(AWAY, live_tokens=450_000, can_drop=False),
        least_queue_to_leave_s(COLD, live_tokens=450_000, can_drop=False, can_pull=False),
    ]
    assert 0 < waits_s[0] == waits_s[1] < waits_s[2] < waits_s[3]


def test_on_a_slow_link_a_long_pull_counts_for_more_than_its_seconds():
    speeds = LatencyModel()
    speeds.note_prompt(PROMPT)
    for _ in range(50):
        speeds.observe(PROMPT, 10, Fetched(from_peer=PROMPT), 3.3)
        speeds.observe(0, PROMPT, Fetched(), 10.6)
    queued = HOME | {"queued_prefill_s": 20.0}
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
        router.note_first_token(reserved(router, name, name), 0, is_timed=False)
    assert serve(router, "z" * 300, "large").kind == "prefill"


def test_a_threshold_that_is_given_goes_over_the_price():
    assert serve(new_router("PD", policy="cost"), "a" * 300, "alone").kind == "prefill"


@pytest.mark.parametrize(
    ("policy", "weights", "home", "picked"),
    [
        ("cache-aware", None, {"requests": 64}, "home"),
        ("cache-aware", None, {"requests": 65}, "away"),
        ("cache-aware", "load-gap=8", {"requests": 9}, "away"),
        ("cache-aware", None, {"cached_tokens": 30_000, "requests": 1}, "away"),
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
    assert pick(policy, HOME | home, COLD, weights=weights) == picked


def test_speeds_are_learnt_from_noisy_first_tokens_on_hardware_forty_times_slower():
    def true_s(cached, new, pulled):
        return 0.5 + 640e-6 * new + 30e-9 * new * (cached + new / 2) + 100e-6 * pulled

    generator, speeds = random.Random(0), LatencyModel()
    for _ in range(400):
        cached, new = generator.randrange(50_000), generator.choice([50, 500, 5000, 20_000])
        pulled = cached * (generator.random() < 0.2)
        speeds.observe(
            cached, new, Fetched(from_peer=pulled), true_s(cached, new, pulled) * generator.uniform(0.9, 1.1)
        )
    for cached, new in ((0, 30_000), (40_000, 1000)):
        assert speeds.prefill_s(cached, new) == pytest.approx(true_s(cached, new, 0), rel=0.05)
    assert speeds.pull_s(40_000) == pytest.approx(4, rel=0.1)


def test_a_session_stops_counting_once_it_is_silent_for_longer_than_nearly_all_pauses():
    router = new_router("X")
    for turn in range(65):
        serve(router, "o" * 5, "old", now_s=10.0 * turn)
    serve(router, "n", "new", now_s=648.0)
    assert router.loads["X0"].live_tokens == 600
    serve(router, "", "empty", now_s=651.0)
    assert router.loads["X0"].live_tokens == 100
