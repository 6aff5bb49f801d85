"""Which conversation goes where between its turns."""

from collections import Counter

import pytest
from support.cores import new_router, prompt, reserved, serve

from warmturn.routing.idle_moves import MAX_FAILURES_IN_A_ROW, IdleMoves
from warmturn.routing.model import Outcome, Role, State, WorkerSpec
from warmturn.routing.workers import Needs
from warmturn.wire.kv import SessionTurn, Taken

GRACE_S = 1000


def fleet(roles, sessions, **options):
    """Each session is a letter, has 400 tokens and is on the first worker. The last was heard last."""
    router = new_router(roles, policy="cost", **options)
    for index, name in enumerate(sessions):
        serve(router, name * 4, name, now_s=index, target="X0")
    return router, IdleMoves(router)


def drain(router, moves, worker="X0"):
    router.workers.set_state(worker, State.DRAINING)
    moves.depart(worker, GRACE_S)


def carry_out(moves, now_s=50.0, outcome=lambda move: Taken(move.tokens)):
    done = []
    while begun := moves.begin(now_s := now_s + 1):
        for move in begun:
            moves.finish(move, outcome(move), now_s)
        done += begun
    return [(move.conversation.name, move.target) for move in done]


def left(moves, now_s=50.0):
    return sorted(each.name for each in moves.left_to_move("X0", now_s))


def test_the_most_recent_go_first_and_two_at_a_time_and_then_are_at_home():
    router, moves = fleet("XXXX", "abcde")
    drain(router, moves)
    first = moves.begin(10)
    assert [(move.conversation.name, move.target) for move in first] == [("e", "X1"), ("d", "X2")]
    assert (moves.begin(11), left(moves)) == ([], list("abcde"))
    for move in first:
        moves.finish(move, Taken(400), 12)
    assert carry_out(moves) == [("c", "X3"), ("b", "X1"), ("a", "X2")]
    assert (left(moves), moves.departures["X0"].moved) == ([], 5)
    router.remove_worker("X0")
    turn = reserved(router, "cccc+", "c", 60)
    assert (turn.route.kind, turn.route.worker, turn.reservation.lookup.ready["X3"]) == ("direct", "X3", 400)


def test_they_spread_by_room_and_a_worker_takes_one_at_a_time():
    router, moves = fleet("X", "abcdefgh")
    router.add_worker(WorkerSpec("small", Role.DIRECT, 1000))
    router.add_worker(WorkerSpec("large", Role.DIRECT, 1000, host_capacity_tokens=3000))
    drain(router, moves)
    (only,) = moves.begin(10)
    moves.finish(only, Taken(400), 10)
    assert Counter([only.target, *dict(carry_out(moves)).values()]) == {"large": 6, "small": 2}


def test_a_live_one_waits_for_room_until_the_grace_period_ends():
    router, moves = fleet("X", "abc")
    router.add_worker(WorkerSpec("small", Role.DIRECT, 500))
    drain(router, moves)
    assert (carry_out(moves), left(moves), left(moves, GRACE_S)) == ([("c", "small")], ["a", "b"], [])
    router.add_worker(WorkerSpec("late", Role.DIRECT, 5000))
    assert carry_out(moves) == [("b", "late"), ("a", "late")]


def test_of_those_that_are_no_longer_live_only_conversations_move_and_only_into_spare_room():
    router, moves = fleet("X", "abc")
    for now_s, name in enumerate("ab", 5):
        serve(router, name * 5, name, now_s=now_s)
    router.add_worker(WorkerSpec("other", Role.DIRECT, 1100))
    drain(router, moves)
    (move,) = moves.begin(400)
    moves.finish(move, Taken(500), 400)
    assert (move.conversation.name, left(moves, 400)) == ("b", [])


def test_the_last_worker_has_nothing_to_wait_for():
    router, moves = fleet("X", "a")
    drain(router, moves)
    assert (moves.begin(5), left(moves)) == ([], [])


def test_one_with_a_turn_in_flight_goes_when_that_has_ended():
    router, moves = fleet("XX", "a")
    turn = reserved(router, "aaaab", "a", 5, target="X0")
    router.note_first_token(turn, 5)
    drain(router, moves)
    assert (moves.begin(6), left(moves)) == ([], ["a"])
    router.release(turn, Outcome.OK, 7)
    router.finish(turn, 7)
    assert moves.begin(7)[0].turn == SessionTurn("a", 2)


@pytest.mark.parametrize("answering", ["X1", "X2"])
def test_a_turn_that_overtakes_a_move_pulls_and_only_a_useless_copy_is_freed(answering):
    router, moves = fleet("XXX", "a")
    drain(router, moves)
    (move,) = moves.begin(5)
    route = serve(router, "aaaab", "a", now_s=6, target=answering)
    moves.finish(move, Taken(400), 7)
    assert (route.source, router.conversations.get("a").home, moves.departures["X0"].moved) == ("X0", answering, 0)
    assert serve(router, "z", "z", now_s=8, target="X1").retired == (() if answering == "X1" else (move.turn,))


def test_a_move_that_ends_after_its_source_or_its_target_has_gone():
    router, moves = fleet("XXX", "ab")
    drain(router, moves)
    begun = moves.begin(5)
    for name in ("X0", "X2"):
        moves.forget(name)
        router.remove_worker(name)
    for move in begun:
        moves.finish(move, Taken(400), 6)
    assert [router.conversations.get(name).home for name in "ab"] == [None, "X1"]


def test_a_failure_is_tried_elsewhere_and_many_end_it():
    router, moves = fleet("XXX", "a")
    drain(router, moves)
    tried = carry_out(moves, outcome=lambda move: Taken(0, error="broken") if move.target == "X1" else Taken(400))
    assert tried == [("a", "X1"), ("a", "X2")]
    router, moves = fleet("XXX", "a")
    drain(router, moves)
    assert len(carry_out(moves, outcome=lambda move: Taken(0, error="broken"))) == MAX_FAILURES_IN_A_ROW
    assert left(moves) == []


def test_one_broken_target_does_not_end_it_while_another_takes():
    names = "abcdefghijklmnopqrst"
    router, moves = fleet("XXX", names)
    # So the broken one is the least full throughout.
    serve(router, "z" * 100, "z", now_s=20, target="X2")
    drain(router, moves)
    carry_out(moves, outcome=lambda move: Taken(0, error="broken") if move.target == "X1" else Taken(400))
    assert [router.conversations.get(name).home for name in names] == ["X2"] * len(names)


@pytest.mark.parametrize(("taken_tokens", "home", "ready"), [(0, "X0", 0), (100, "X1", 100)])
def test_what_the_source_had_evicted_is_not_believed_to_have_moved(taken_tokens, home, ready):
    router, moves = fleet("XX", "a")
    drain(router, moves)
    assert len(carry_out(moves, outcome=lambda move: Taken(taken_tokens))) == 1
    assert router.conversations.get("a").home == home
    assert reserved(router, "aaaab", "a", 60).reservation.lookup.ready[home] == ready


def test_an_adapter_limits_the_targets_and_a_stored_response_stays():
    router, moves = fleet("XX", "")
    for name in ("X0", "tuned"):
        router.add_worker(WorkerSpec(name, Role.DIRECT, 1000, adapters=frozenset(["lora"])))
    for name, needs in (("a", Needs(adapter="lora", target="X0")), ("b", Needs(stored_on="X0"))):
        turn = router.identify(prompt(name * 4), name, 0, needs)
        router.reserve(turn, 0)
        router.note_first_token(turn, 0)
        router.finish(turn, 0)
    drain(router, moves)
    assert (carry_out(moves), left(moves)) == ([("a", "tuned")], [])


def test_branches_of_one_conversation_stay_together():
    router, moves = fleet("XXX", "")
    for now_s, blocks in enumerate(["abcd", "abcdefghijklmnopqr", "abcdefghijklmnopqrst", "abcdefghijkX"]):
        serve(router, blocks, "s", now_s=now_s, target="X0")
    drain(router, moves)
    assert [target for _, target in carry_out(moves)] == ["X1", "X1"]


def test_a_new_worker_takes_its_share_once_and_rests_between_moves():
    router = new_router("XX", policy="sticky")
    moves = IdleMoves(router)
    for index, name in enumerate("abcdefghijkl"):
        router.workers.set_state("X0", State.DOWN if index % 2 else State.UP)
        router.workers.set_state("X1", State.UP if index % 2 else State.DOWN)
        serve(router, name * 4, name, now_s=index)
    router.workers.set_state("X0", State.UP)
    router.add_worker(WorkerSpec("new", Role.DIRECT, 10**6))
    moves.welcome("new", GRACE_S)
    (first,) = moves.begin(20)
    moves.finish(first, Taken(400), 23)
    assert moves.begin(25.9) == []
    assert len(carry_out(moves)) == 3
    assert [load.live_tokens for load in router.loads.values()] == [1600] * 3
    assert not moves.may_have_work(60)
    assert first.turn in serve(router, "z", "z", now_s=60, target=first.source).retired


def test_one_that_comes_back_is_not_freed_by_the_order_from_its_leaving():
    router, moves = fleet("XX", "ab")
    drain(router, moves)
    carry_out(moves)
    router.workers.set_state("X0", State.UP)
    moves.welcome("X0", GRACE_S)
    drain(router, moves, "X1")
    assert len(carry_out(moves)) == 2
    assert serve(router, "z", "z", now_s=70).retired == ()


def test_pd_colo_moves_nothing():
    router, moves = fleet("XX", "a", mechanism="pd-colo")
    drain(router, moves)
    assert (moves.begin(5), left(moves)) == ([], [])
