"""Each term of `cost` decides one scene. The same scene without the term shows that nothing else decided it."""

from collections import Counter

import pytest
from support.scenes import Scene, cache_of, computed, pulled, rival_at_home, stays

TWO = {"direct_workers": 2}
PD = {"prefill_workers": 2, "decode_workers": 2}


def test_a_turn_leaves_a_long_prefill_queue_and_takes_its_cache_along():
    scene = rival_at_home(8_000, 60_000).append("a", 100.05)
    moved, waited = scene.run(**TWO), scene.run(**TWO, policy_weights="queue=0")
    assert not stays(moved)
    assert (moved["a2"].route, moved["a2"].reason) == ("move", "rebalance")
    assert pulled(moved["a2"]) >= 7_900
    assert computed(moved["a2"]) < 200
    assert stays(waited)
    assert moved["a2"].ttft_s < waited["a2"].ttft_s / 10


def test_a_queue_that_is_nearly_worked_off_is_not_left():
    prefill_s = rival_at_home(20_000, 60_000).run(**TWO)["rival1"].ttft_s
    early, late = (rival_at_home(20_000, 60_000).append("a", 100 + done * prefill_s) for done in (0.9, 0.99))
    assert not stays(early.run(**TWO))
    assert stays(late.run(**TWO))


def test_a_short_queue_is_not_worth_a_large_pull():
    scene = rival_at_home(40_000, 20_000).append("a", 100.05)
    assert stays(scene.run(**TWO))
    assert not stays(scene.run(**TWO, policy_weights="pull=0"))


def test_a_pull_that_is_long_beside_a_typical_prefill_counts_for_more():
    scene = Scene()
    for number in range(40):
        scene.start(f"small{number}-", number, 500)
    scene = rival_at_home(60_000, 40_000, scene=scene).append("a", 100.05)
    assert stays(scene.run(**TWO))
    assert not stays(scene.run(**TWO, policy_weights="long-pull=0"))


@pytest.mark.parametrize(("link_gb_per_s", "should_stay"), [(25, False), (1, True)])
def test_one_move_teaches_the_speed_of_the_link(link_gb_per_s, should_stay):
    scene = rival_at_home(8_000, 60_000).append("a", 100.05)
    # Now `a` lives beside `b`, on the emptier worker, where the next rival lands too.
    scene.start("again", 200, 24_000).append("a", 200.05)
    records = scene.run(**TWO, link_gb_per_s=link_gb_per_s)
    assert not stays(records)
    assert records["again1"].worker == records["a2"].worker
    assert (records["a3"].worker == records["a2"].worker) == should_stay


def test_a_large_append_does_not_stall_a_running_answer_but_a_small_one_may():
    def beside_an_answer(tokens):
        return rival_at_home(8_000, 2_000, rival_output=4_000).append("a", 102, tokens)

    assert stays(beside_an_answer(64).run(**TWO))
    assert not stays(beside_an_answer(8_000).run(**TWO))
    assert stays(beside_an_answer(8_000).run(**TWO, policy_weights="stall=0"))


def test_an_idle_session_leaves_a_much_fuller_cache():
    scene = rival_at_home(4_000, 70_000).append("a", 130)
    options = TWO | {"kv_cache_bytes": cache_of(100_000)}
    assert not stays(scene.run(**options))
    assert stays(scene.run(**options, policy_weights="balance=0"))


def test_a_slightly_fuller_cache_is_no_reason_to_move():
    scene = rival_at_home(1_000, 70_000).append("a", 130)
    assert stays(scene.run(**TWO))
    assert not stays(scene.run(**TWO, policy_weights="move=0"))


def test_a_session_leaves_a_cache_that_is_about_to_evict_even_for_one_nearly_as_full():
    scene = rival_at_home(4_000, 47_000).start("c", 120, 37_000).append("a", 130)
    options = TWO | {"kv_cache_bytes": cache_of(52_000)}
    assert not stays(scene.run(**options))
    assert stays(scene.run(**options, policy_weights="pressure=0"))


def test_a_turn_does_not_wait_for_room_on_a_device_that_running_requests_fill():
    # The host tier makes both workers look roomy to every other term.
    scene = rival_at_home(20_000, 42_000, rival_output=4_000).start("c", 103, 42_000).append("a", 106)
    options = TWO | {"kv_cache_bytes": cache_of(56_000), "host_cache_bytes": cache_of(400_000)}
    moved, waited = scene.run(**options), scene.run(**options, policy_weights="overflow=0")
    assert not stays(moved)
    assert stays(waited)
    assert moved["a2"].ttft_s < waited["a2"].ttft_s / 10


def test_a_copy_that_cannot_be_dropped_holds_a_session_back_only_in_a_crowded_fleet():
    scene = Scene()
    for number in range(12):
        scene.start(f"other{number}-", 3 * number, 20_000)
    scene = rival_at_home(20_000, 30_000, scene=scene).append("a", 100.05)
    # Or recomputing alone would hold it back.
    roomy = TWO | {"mechanism": "pd-colo", "policy_weights": "stall=0"}
    crowded = roomy | {"kv_cache_bytes": cache_of(210_000)}
    assert not stays(scene.run(**roomy))
    assert stays(scene.run(**crowded))
    assert not stays(scene.run(**crowded | {"policy_weights": "stall=0,stale=0"}))
    assert not stays(scene.run(**crowded | {"mechanism": "kvcache-centric"}))


def test_where_it_cannot_pull_a_move_is_priced_as_recomputing():
    scene = rival_at_home(60_000, 45_000).append("a", 100.05)
    assert not stays(scene.run(**TWO))
    assert stays(scene.run(**TWO, mechanism="pd-colo"))


def test_where_it_cannot_pull_a_session_is_not_recomputed_to_spare_one_answer_a_short_stall():
    scene = rival_at_home(8_000, 2_000, rival_output=4_000).append("a", 102, 6_000)
    assert not stays(scene.run(**TWO))
    assert stays(scene.run(**TWO, mechanism="pd-colo"))


def test_new_sessions_fill_the_emptier_cache_although_it_has_more_sessions():
    scene = Scene().start("large", 0, 50_000)
    for number in range(4):
        scene.start(f"small{number}-", 10 + number, 4_000)
    records = scene.run(**TWO)
    assert [record.worker for record in records.values()].count(records["large1"].worker) == 1


def test_a_session_that_fell_silent_long_ago_takes_no_room():
    def newcomer_joins_the_large_one(at_s):
        scene = Scene().start("large", 0, 50_000).start("small", 10, 4_000)
        for moment_s in range(60, at_s, 60):
            scene.append("small", moment_s)
        records = scene.start("new", at_s, 4_000).run(**TWO)
        return records["new1"].worker == records["large1"].worker

    assert not newcomer_joins_the_large_one(100)
    assert newcomer_joins_the_large_one(2_000)


def test_a_first_turn_is_prefilled_in_place_on_an_idle_fleet():
    record = Scene().start("a", 0, 20_000).run(**PD)["a1"]
    assert (record.route, record.prefill_worker) == ("direct", None)
    assert computed(record) == 20_000


def beside_running_answers():
    """Both decode workers answer from 0 s until after 30 s."""
    return Scene().start("x", 0, 1_000, output=10_000).start("y", 1, 1_000, output=10_000)


def test_only_a_prefill_that_would_stall_others_goes_to_a_prefill_worker():
    records = beside_running_answers().start("a", 2, 20_000).append("a", 5).append("a", 8, 20_000).run(**PD)
    assert [(records[name].route, records[name].reason) for name in ("a1", "a2", "a3")] == [
        ("prefill", "seed"),
        ("direct", "small-append"),
        ("prefill", "large-append"),
    ]
    assert computed(records["a3"]) < 20_300


def test_the_price_and_no_threshold_decides_what_skips_the_prefill_workers():
    scene = Scene().start("a", 0, 20_000).append("a", 5, 20_000)
    assert scene.run(**PD)["a2"].route == "direct"
    assert scene.run(**PD, kvcache_direct_max_uncached_tokens=2_048)["a2"].route == "prefill"


@pytest.mark.parametrize("mechanism", ["kvcache-centric", "pd-disaggregation"])
def test_prefills_avoid_the_prefill_worker_with_the_long_queue(mechanism):
    scene = beside_running_answers().start("large", 2, 80_000)
    for number in range(4):
        scene.start(f"small{number}-", 2.05 + 0.01 * number, 8_000)
    records = scene.run(prefill_workers=3, decode_workers=2, mechanism=mechanism)
    used = Counter(records[f"small{number}-1"].prefill_worker for number in range(4))
    assert records["large1"].prefill_worker not in {None, *used}
    assert None not in used
    assert sorted(used.values()) == [2, 2]


def test_a_follow_up_is_prefilled_where_its_history_need_not_be_pulled():
    scene = Scene().start("a", 0, 30_000).start("b", 0.1, 30_000).start("c", 0.2, 30_000)
    scene.append("c", 10, 4_000).append("b", 12, 4_000).append("a", 14, 4_000)
    records = scene.run(prefill_workers=3, decode_workers=2, mechanism="pd-disaggregation")
    assert len({records[f"{name}1"].prefill_worker for name in "abc"}) == 3
    for name in "abc":
        assert records[f"{name}2"].prefill_worker == records[f"{name}1"].prefill_worker
        assert records[f"{name}2"].legs[0].pulled_tokens < 200


def test_a_long_queue_at_the_prefill_worker_makes_it_cheaper_to_prefill_in_place():
    scene = beside_running_answers().start("large", 2, 80_000).start("a", 2.1, 8_000)
    records = scene.run(prefill_workers=1, decode_workers=2)
    assert [records[name].route for name in ("large1", "a1")] == ["prefill", "direct"]


def test_a_turn_that_waits_for_its_prefill_worker_is_not_stalled_by_a_direct_one():
    scene = Scene().start("x", 0, 1_000, output=300).start("large", 0.5, 100_000).start("a", 4, 20_000)
    records = scene.run(prefill_workers=2, decode_workers=1)
    assert records["x1"].latency_s < 4 < records["large1"].ttft_s
    assert [records[name].route for name in ("large1", "a1")] == ["prefill", "direct"]


def test_a_busy_home_is_kept_when_a_prefill_worker_can_take_the_append():
    # Both are busy when `a` starts, so a prefill worker has its history.
    scene = Scene().start("x", 48, 1_000, output=2_000).start("y", 49, 1_000, output=2_000)
    scene = rival_at_home(30_000, 2_000, rival_output=4_000, scene=scene).append("a", 102, 8_000)
    records = scene.run(**PD, kvcache_prefill_backup_policy="capacity-backup")
    assert stays(records)
    assert records["a2"].route == "prefill"
    assert not stays(scene.run(**TWO))


def test_a_prefill_worker_is_no_way_round_the_queue_at_home():
    records = rival_at_home(8_000, 60_000).append("a", 100.05).run(**PD)
    assert records["rival1"].route == "direct"
    assert not stays(records)
    assert records["a2"].ttft_s < records["rival1"].ttft_s / 10


@pytest.mark.parametrize(("link_gb_per_s", "route"), [(25, "prefill"), (1, "direct")])
def test_a_hand_off_over_a_link_that_has_proved_slow_costs_more_than_a_stall(link_gb_per_s, route):
    scene = Scene().start("a", 0, 20_000).start("x", 2, 1_000, output=20_000)
    scene.append("a", 5, 8_000).start("b", 30, 4_000)
    records = scene.run(prefill_workers=1, decode_workers=1, link_gb_per_s=link_gb_per_s)
    assert records["a2"].legs[0].pulled_tokens > 19_000
    assert records["b1"].route == route


def test_a_turn_that_waits_for_its_prefill_worker_fills_no_device_yet():
    scene = Scene().start("x", 98, 1_000, output=4_000).start("y", 99, 1_000, output=4_000)
    scene = rival_at_home(20_000, 42_000, scene=scene).append("a", 100.1)
    records = scene.run(**PD, kv_cache_bytes=cache_of(56_000), host_cache_bytes=cache_of(800_000))
    assert records["rival1"].route == "prefill"
    assert stays(records)


def test_a_session_in_the_host_tier_leaves_a_shorter_queue_than_one_on_the_device():
    def shortest_rival_that_it_leaves(device_tokens):
        for rival_tokens in range(16_000, 60_000, 1_000):
            scene = Scene().start("a", 0, 40_000).start("b", 10, 45_000)
            scene.start("flood", 20, 99_000).start("c", 40, 99_000)
            scene.start("rival", 100, rival_tokens).append("a", 100.01)
            tiers = {"kv_cache_bytes": cache_of(device_tokens), "host_cache_bytes": cache_of(800_000)}
            if not stays(scene.run(**TWO, **tiers)):
                return rival_tokens
        raise AssertionError("it never left")

    assert shortest_rival_that_it_leaves(100_000) < shortest_rival_that_it_leaves(400_000)
