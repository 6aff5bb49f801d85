import pytest
from support.cores import BLOCK, chain, drain, new_request, new_scheduler, served

from warmturn.engine.eviction import Retention
from warmturn.engine.request import Phase
from warmturn.wire.kv import PageCounts, SessionTurn


def step_once(scheduler, now_s=0.0):
    scheduler.admit(now_s)
    step = scheduler.schedule(now_s)
    scheduler.complete(step, now_s)
    return [(chunk.request, chunk.token_count) for chunk in step.chunks]


def test_decodes_come_first_and_prefill_fills_the_rest_of_the_step():
    scheduler = new_scheduler(max_step_tokens=10)
    talking, long = new_request("a", output=9), new_request("bcdefg")
    scheduler.submit(talking, 0.0)
    step_once(scheduler)
    scheduler.submit(long, 0.0)
    assert [step_once(scheduler) for _ in range(3)] == [[(talking, 1), (long, count)] for count in (9, 9, 7)]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    scheduler = new_scheduler(max_step_tokens=4 * BLOCK)
    requests = [new_request(blocks) for blocks in ("abcdx", "abcdy", "abcdz")]
    for request in requests:
        scheduler.submit(request, 0.0)
    drain(scheduler)
    assert [request.stats.cached_tokens for request in requests] == [0, 4 * BLOCK, 4 * BLOCK]
    assert scheduler.page_counts().cached == 7


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix():
    scheduler = new_scheduler(pages=9)
    served(scheduler, "abcd")
    served(scheduler, "wxyz")
    served(scheduler, "abcd")
    served(scheduler, "mn")
    assert [scheduler.tiers.lend(chain(blocks)).tip.end_block for blocks in ("abcd", "wxyz")] == [4, 2]


def test_a_request_that_cannot_fit_yet_evicts_nothing():
    scheduler = new_scheduler(pages=10)
    served(scheduler, "abc")
    served(scheduler, "mnopq", hold_id="held")
    blocked = new_request("stuvwx")
    scheduler.submit(blocked, 0.0)
    scheduler.admit(0.0)
    assert blocked.phase is Phase.WAITING
    assert scheduler.page_counts() == PageCounts(total=10, free=2, cached=3, pinned=5)

    scheduler.admit(scheduler.tiers.holds.next_deadline_s)
    assert blocked.phase is Phase.RUNNING
    assert not scheduler.tiers.holds.release("held")


def test_a_request_larger_than_the_pool_is_refused():
    with pytest.raises(ValueError, match="larger than the whole pool"):
        new_scheduler(pages=3).submit(new_request("abc"), 0.0)


def test_priority_decides_who_is_admitted_and_who_is_preempted():
    scheduler = new_scheduler(pages=8, max_running_requests=2)
    requests = [new_request(blocks, output=20, priority=-index) for index, blocks in enumerate("abc")]
    for request in requests:
        scheduler.submit(request, 0.0)
    assert drain(scheduler) == requests[::-1]
    assert requests[2].stats.preemptions == 0 < requests[1].stats.preemptions


def test_pages_outlive_an_abort_until_the_pull_or_the_step_is_reported_back():
    scheduler = new_scheduler()
    pulling, stepping = new_request("abc", wants_pull=True), new_request("xy")
    scheduler.submit(pulling, 0.0)
    scheduler.submit(stepping, 0.0)
    (pull,), step = scheduler.admit(0.0), scheduler.schedule(0.0)
    scheduler.abort(pulling, 0.0)
    scheduler.abort(stepping, 0.0)
    assert scheduler.page_counts().pinned == 7

    assert scheduler.complete(step, 0.0) == []
    scheduler.finish_fetch(pull, 2, 0.0)
    assert (scheduler.page_counts().pinned, scheduler.page_counts().cached) == (0, 4)


def test_drop_stops_at_what_another_session_shares():
    scheduler = new_scheduler()
    served(scheduler, "sysab", session=SessionTurn("leaving", 1))
    served(scheduler, "sys", session=SessionTurn("staying", 1))
    assert scheduler.tiers.drop(SessionTurn("leaving", 2)) == 2
    assert scheduler.tiers.resident_blocks("staying") == 3
    assert scheduler.tiers.drop(SessionTurn("staying", 1)) == 3


def test_drop_spares_a_session_that_has_come_back_and_pages_under_a_lease():
    scheduler = new_scheduler()
    served(scheduler, "abcd", session=SessionTurn("s", 3))
    assert scheduler.tiers.drop(SessionTurn("s", 2)) == 0
    scheduler.tiers.lend(chain("ab"))
    assert scheduler.tiers.drop(SessionTurn("s", 3)) == 2


def test_a_long_session_stays_one_run_deep():
    scheduler = new_scheduler(pages=400)
    for turn in range(1, 100):
        served(scheduler, "ab" * turn, session=SessionTurn("s", turn))
    request = new_request("ab" * 100)
    scheduler.submit(request, 0.0)
    scheduler.admit(0.0)
    assert [len(run.pages) for run in request.last_node.path_to_root()] == [198]


def test_many_decode_steps_in_one_call_end_as_single_steps_do():
    outcomes = []
    for max_repeats in (1, 1000):
        scheduler, calls = new_scheduler(), 0
        requests = [new_request("ab", output=40), new_request("cd", output=25)]
        for request in requests:
            scheduler.submit(request, 0.0)
        scheduler.admit(0.0)
        while step := scheduler.schedule(0.0, max_repeats):
            scheduler.complete(step, 0.0, step.repeats)
            calls += 1
        outcomes.append((calls, [request.output_tokens for request in requests], scheduler.page_counts()))
    assert [calls for calls, *_ in outcomes] == [40, 3]
    assert outcomes[0][1:] == outcomes[1][1:]


@pytest.mark.parametrize(
    ("retentions", "order"),
    [
        ({}, "abc"),
        ({"b": Retention(goes_first=True)}, "bac"),
        ({"a": Retention(priority=1), "c": Retention(priority=-1)}, "cba"),
        ({"a": Retention(priority=1, goes_first=True)}, "bca"),
    ],
)
def test_the_latest_request_on_a_prefix_decides_when_it_is_evicted(retentions, order):
    scheduler, evicted = new_scheduler(pages=7), ""
    for retention in (lambda name: Retention(priority=5), lambda name: retentions.get(name, Retention())):
        for name in "abc":
            scheduler.submit(new_request(name * 2, retention=retention(name), session=SessionTurn(name, 1)), 0.0)
            drain(scheduler)
    for name in "xyz":
        scheduler.submit(new_request(name * 2, retention=Retention(priority=9)), 0.0)
        drain(scheduler)
        evicted += "".join(each for each in "abc" if each not in evicted and not scheduler.tiers.resident_blocks(each))
    assert evicted == order


def test_drop_also_frees_the_answers_that_a_session_did_not_go_on_from():
    scheduler = new_scheduler()
    for turn in range(1, 4):
        served(scheduler, "abcdef"[: 2 * turn], output=2 * BLOCK, session=SessionTurn("s", turn))
    assert scheduler.page_counts().cached == scheduler.tiers.drop(SessionTurn("s", 3)) == 6 + 3 * 2


@pytest.mark.parametrize(("order", "first"), [("arrival", "long"), ("shortest", "short")])
def test_a_short_prompt_can_pass_a_long_one_until_that_has_waited_long_enough(order, first):
    scheduler = new_scheduler(max_step_tokens=5, prefill_order=order)
    requests = {"long": new_request("a" * 20), "short": new_request("b"), "later": new_request("c")}
    scheduler.submit(requests["long"], 0.0)
    scheduler.submit(requests["short"], 0.0)
    assert step_once(scheduler, 1.0)[0][0] is requests[first]
    scheduler.submit(requests["later"], 99.0)
    assert step_once(scheduler, 100.0)[0][0] is requests["long"]


def test_a_worker_whose_step_is_full_of_decodes_reports_no_room():
    scheduler = new_scheduler(max_step_tokens=2)
    for name in "ab":
        scheduler.submit(new_request(name), 0.0)
    scheduler.admit(0.0)
    assert not scheduler.admission("s", 4, lambda tokens: 0.0).has_room
