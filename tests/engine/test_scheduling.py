import pytest
from support.cores import BLOCK, chain, drain, new_engine, new_request, served

from warmturn.engine.eviction import Retention
from warmturn.engine.request import Phase
from warmturn.wire.kv import PageCounts, SessionTurn


def step_once(engine, now_s=0.0):
    engine.admit(now_s)
    step = engine.schedule(now_s)
    engine.complete(step, now_s)
    return [(chunk.request, chunk.token_count) for chunk in step.chunks]


def test_decodes_come_first_and_prefill_fills_the_rest_of_the_step():
    engine = new_engine(max_step_tokens=10)
    talking, long = new_request("a", output=9), new_request("bcdefg")
    engine.submit(talking, 0.0)
    step_once(engine)
    engine.submit(long, 0.0)
    assert [step_once(engine) for _ in range(3)] == [[(talking, 1), (long, count)] for count in (9, 9, 7)]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    engine = new_engine(max_step_tokens=4 * BLOCK)
    requests = [new_request(blocks) for blocks in ("abcdx", "abcdy", "abcdz")]
    for request in requests:
        engine.submit(request, 0.0)
    drain(engine)
    assert [request.tally.cached_tokens for request in requests] == [0, 4 * BLOCK, 4 * BLOCK]
    assert engine.page_counts().cached == 7


def test_eviction_takes_the_tail_of_the_least_recently_used_prefix():
    engine = new_engine(pages=9)
    served(engine, "abcd")
    served(engine, "wxyz")
    served(engine, "abcd")
    served(engine, "mn")
    assert [engine.tiers.lend(chain(blocks)).tip.end_block for blocks in ("abcd", "wxyz")] == [4, 2]


def test_a_request_that_cannot_fit_yet_evicts_nothing():
    engine = new_engine(pages=10)
    served(engine, "abc")
    served(engine, "mnopq", hold_id="held")
    blocked = new_request("stuvwx")
    engine.submit(blocked, 0.0)
    engine.admit(0.0)
    assert blocked.phase is Phase.WAITING
    assert engine.page_counts() == PageCounts(total=10, free=2, cached=3, pinned=5)

    engine.admit(engine.tiers.holds.next_deadline_s)
    assert blocked.phase is Phase.RUNNING
    assert not engine.tiers.holds.release("held")


def test_a_request_larger_than_the_pool_is_refused():
    with pytest.raises(ValueError, match="larger than the whole pool"):
        new_engine(pages=3).submit(new_request("abc"), 0.0)


def test_priority_decides_who_is_admitted_and_who_is_preempted():
    engine = new_engine(pages=8, max_running_requests=2)
    requests = [new_request(blocks, output=20, priority=-index) for index, blocks in enumerate("abc")]
    for request in requests:
        engine.submit(request, 0.0)
    assert drain(engine) == requests[::-1]
    assert requests[2].tally.preemptions == 0 < requests[1].tally.preemptions


def test_pages_outlive_an_abort_until_the_pull_or_the_step_is_reported_back():
    engine = new_engine()
    pulling, stepping = new_request("abc", wants_pull=True), new_request("xy")
    engine.submit(pulling, 0.0)
    engine.submit(stepping, 0.0)
    (pull,), step = engine.admit(0.0), engine.schedule(0.0)
    engine.abort(pulling, 0.0)
    engine.abort(stepping, 0.0)
    assert engine.page_counts().pinned == 7

    assert engine.complete(step, 0.0) == []
    engine.finish_fetch(pull, 2, 0.0)
    assert (engine.page_counts().pinned, engine.page_counts().cached) == (0, 4)


def test_drop_stops_at_what_another_session_shares():
    engine = new_engine()
    served(engine, "sysab", session=SessionTurn("leaving", 1))
    served(engine, "sys", session=SessionTurn("staying", 1))
    assert engine.tiers.drop(SessionTurn("leaving", 2)) == 2
    assert engine.tiers.resident_blocks("staying") == 3
    assert engine.tiers.drop(SessionTurn("staying", 1)) == 3


def test_drop_spares_a_session_that_has_come_back_and_pages_under_a_lease():
    engine = new_engine()
    served(engine, "abcd", session=SessionTurn("s", 3))
    assert engine.tiers.drop(SessionTurn("s", 2)) == 0
    engine.tiers.lend(chain("ab"))
    assert engine.tiers.drop(SessionTurn("s", 3)) == 2


def test_a_long_session_stays_one_run_deep():
    engine = new_engine(pages=400)
    for turn in range(1, 100):
        served(engine, "ab" * turn, session=SessionTurn("s", turn))
    request = new_request("ab" * 100)
    engine.submit(request, 0.0)
    engine.admit(0.0)
    assert [len(run.pages) for run in request.pinned.lineage()] == [198]


def test_many_decode_steps_in_one_call_end_as_single_steps_do():
    outcomes = []
    for max_repeats in (1, 1000):
        engine, calls = new_engine(), 0
        requests = [new_request("ab", output=40), new_request("cd", output=25)]
        for request in requests:
            engine.submit(request, 0.0)
        engine.admit(0.0)
        while step := engine.schedule(0.0, max_repeats):
            engine.complete(step, 0.0, step.repeats)
            calls += 1
        outcomes.append((calls, [request.output_tokens for request in requests], engine.page_counts()))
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
    engine, evicted = new_engine(pages=7), ""
    for retention in (lambda name: Retention(priority=5), lambda name: retentions.get(name, Retention())):
        for name in "abc":
            engine.submit(new_request(name * 2, retention=retention(name), session=SessionTurn(name, 1)), 0.0)
            drain(engine)
    for name in "xyz":
        engine.submit(new_request(name * 2, retention=Retention(priority=9)), 0.0)
        drain(engine)
        evicted += "".join(each for each in "abc" if each not in evicted and not engine.tiers.resident_blocks(each))
    assert evicted == order


def test_drop_also_frees_the_answers_that_a_session_did_not_go_on_from():
    engine = new_engine()
    for turn in range(1, 4):
        served(engine, "abcdef"[: 2 * turn], output=2 * BLOCK, session=SessionTurn("s", turn))
    assert engine.page_counts().cached == engine.tiers.drop(SessionTurn("s", 3)) == 6 + 3 * 2


@pytest.mark.parametrize(("order", "first"), [("arrival", "long"), ("shortest", "short")])
def test_a_short_prompt_can_pass_a_long_one_until_that_has_waited_long_enough(order, first):
    engine = new_engine(max_step_tokens=5, prefill_order=order)
    requests = {"long": new_request("a" * 20), "short": new_request("b"), "later": new_request("c")}
    engine.submit(requests["long"], 0.0)
    engine.submit(requests["short"], 0.0)
    assert step_once(engine, 1.0)[0][0] is requests[first]
    engine.submit(requests["later"], 99.0)
    assert step_once(engine, 100.0)[0][0] is requests["long"]


def test_a_worker_whose_step_is_full_of_decodes_reports_no_room():
    engine = new_engine(max_step_tokens=2)
    for name in "ab":
        engine.submit(new_request(name), 0.0)
    engine.admit(0.0)
    assert not engine.admission("s", 4, lambda tokens: 0.0).has_room
