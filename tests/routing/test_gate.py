"""When the gate finds the fleet full, who waits in line, and who is paused. Lengths are in thousands of tokens."""

import random

import pytest
from support.gated_fleets import USUAL, WORKER_TOKENS, Fleet, prompt_of

from warmturn.routing.bounds import Bound
from warmturn.routing.gate import HOLD_S, Patience
from warmturn.routing.horizon import Horizon
from warmturn.routing.latency_model import Fetched
from warmturn.routing.model import Role, State, WorkerSpec
from warmturn.routing.pausing import LONGEST_PAUSE_S
from warmturn.routing.waiting_line import LONGEST_ABSENCE_S, MAX_RETRY_AFTER_S


@pytest.mark.parametrize(("host_tokens", "sessions"), [(0, 11), (4 * WORKER_TOKENS, 46)])
def test_the_largest_tier_binds_while_few_turns_run_at_once(host_tokens, sessions):
    fleet = Fleet(host_tokens=host_tokens).fill()
    assert len(fleet.residents) == sessions
    assert fleet.report().binds is Bound.CACHE


def test_the_device_binds_when_turns_in_flight_fill_it():
    fleet = Fleet(host_tokens=64 * WORKER_TOKENS)
    running = []
    for second in range(100):
        fleet.now_s += 1
        running.append(fleet.send(f"session-{second}", patience=Patience.LEAVES))
    assert 9 <= sum(map(fleet.has_gone, running)) <= 11
    assert fleet.report().binds is Bound.DEVICE


def test_compute_binds_while_many_turns_are_late():
    fleet = Fleet(host_tokens=64 * WORKER_TOKENS)
    fleet.residents = [f"resident-{number}" for number in range(8)]
    fleet.wait(20)
    assert max(fleet.report().pressures.values()) < 0.5
    fleet.wait(20, queued_s=5.0)
    newcomer = fleet.send("new")
    assert fleet.report().binds is Bound.COMPUTE
    assert not fleet.has_gone(newcomer)
    fleet.wait(HOLD_S - 1)
    assert fleet.has_gone(newcomer)


def test_a_cache_is_overbooked_by_a_tenth_only_while_no_turn_is_late():
    fleet = Fleet().fill()
    calm = fleet.report().pressures[Bound.CACHE]
    fleet.wait(3, queued_s=5.0)
    assert fleet.report().pressures[Bound.CACHE] == pytest.approx(1.1 * calm)


def test_single_requests_wait_only_while_the_worker_has_prefills_in_hand():
    fleet = Fleet()
    fleet.router.latency.observe(0, 4000, Fetched(), 0.1)
    # However late a burst has been, it leaves no work behind.
    for number in range(300):
        fleet.serve(f"past-{number}", length=4, queued_s=5.0)
    fleet.now_s += 1
    turns = [fleet.send(f"single-{number}", length=4) for number in range(40)]
    assert sum(map(fleet.has_gone, turns)) == pytest.approx(10, abs=2)
    for _ in range(4):
        for turn in turns:
            if turn.reservation and not turn.has_first_token:
                fleet.router.note_first_token(turn, fleet.now_s, is_timed=False)
        fleet.wait(1)
    assert all(map(fleet.has_gone, turns))


def test_agents_who_all_come_to_a_new_router_at_once_are_not_taken_for_a_backlog():
    fleet = Fleet(workers=2)
    fleet.router.latency.observe(0, 4000, Fetched(), 0.1)
    for number in range(10):
        fleet.now_s += 0.3
        assert fleet.has_gone(fleet.send(f"agent-{number}"))


def test_lateness_fades_while_no_turn_is_timed():
    fleet = Fleet(host_tokens=64 * WORKER_TOKENS)
    fleet.residents = [f"resident-{number}" for number in range(8)]
    fleet.wait(40, queued_s=5.0)
    assert fleet.report().pressures[Bound.COMPUTE] > 1
    fleet.wait(180, queued_s=None)
    assert fleet.report().pressures[Bound.COMPUTE] < 0.1


def test_a_tier_that_the_router_is_not_told_of_is_found_and_lost_again():
    fleet = Fleet().fill()
    fleet.serve("sub-agent", parent=fleet.residents[0])
    fleet.residents.append("sub-agent")
    fleet.cached_tokens = 1000 * USUAL
    fleet.wait(20)
    assert fleet.report().pressures[Bound.CACHE] < 0.7
    fleet.cached_tokens = 0
    fleet.wait(3)
    assert fleet.report().pressures[Bound.CACHE] > 1


def test_where_decode_workers_keep_no_cache_the_prefill_workers_bind():
    fleet = Fleet(workers=0)
    fleet.router.add_worker(WorkerSpec("prefill", Role.PREFILL, WORKER_TOKENS))
    fleet.router.add_worker(WorkerSpec("decode", Role.DECODE, 0))
    assert len(fleet.fill().residents) == 11


def test_one_long_pause_after_a_quiet_hour_keeps_no_room_for_an_hour():
    fleet = Fleet()
    fleet.serve("agent")
    fleet.now_s = 3000.0
    fleet.serve("agent")
    fleet.now_s += 301
    assert fleet.report().demand == 0


@pytest.mark.parametrize(("cold_prefill_s", "keeps_room"), [(0.05, False), (5.0, True)])
def test_a_new_router_keeps_room_for_long_pauses_only_if_computing_them_is_dear(cold_prefill_s, keeps_room):
    horizon = Horizon()
    for second in range(300):
        horizon.note_turn(None if second < 30 else 30.0, cold_prefill_s, second, worker_count=2)
    assert horizon.seconds >= 30 if keeps_room else horizon.seconds < 1


def test_single_requests_among_agents_are_not_expected_to_grow():
    fleet = Fleet()
    fleet.residents = ["agent", "other agent"]
    fleet.wait(25)
    for number in range(200):
        fleet.serve(f"once-{number}", 1)
        fleet.wait(1)
    assert fleet.report().demand < 0.25


def test_requests_that_never_go_on_keep_no_room():
    fleet = Fleet()
    for number in range(300):
        fleet.now_s += 0.1
        fleet.serve(f"once-{number}")
    assert fleet.report().demand == 0


def test_sessions_that_never_pause_keep_no_room_once_they_end():
    fleet = Fleet()
    for number in range(50):
        fleet.now_s += 0.01
        for length in range(USUAL, USUAL + 3):
            fleet.serve(f"quick-{number}", length)
    assert fleet.report().demand == 0


def test_an_opening_that_everyone_shares_is_not_counted_for_each():
    fleet = Fleet()
    for number in range(8):
        fleet.serve(f"earlier-{number}", opening=USUAL - 10)
    assert all(fleet.has_gone(fleet.send(f"user-{number}", opening=USUAL - 10)) for number in range(50))


def test_room_is_kept_for_a_young_session_to_grow():
    fleet = Fleet().fill()
    fleet.wait(20)
    fleet.grow(WORKER_TOKENS // 2)
    small = [fleet.send(f"small-{number}", 1) for number in range(30)]
    fleet.wait(1)
    assert 2 <= sum(map(fleet.has_gone, small)) <= 5


def test_sessions_that_fall_silent_give_up_their_room():
    fleet = Fleet().fill()
    newcomer = fleet.send("new")
    fleet.wait(30)
    assert not fleet.has_gone(newcomer)
    fleet.residents.clear()
    fleet.wait(14)
    assert fleet.has_gone(newcomer)
    assert fleet.verdicts[newcomer].waited_s > 30


def test_with_no_worker_up_nobody_is_held():
    fleet = Fleet().fill()
    fleet.lose("X0")
    turn = fleet.router.identify(prompt_of("new", USUAL), "new", fleet.now_s + 1)
    assert fleet.gate.arrive(turn, fleet.now_s + 1).retry_after_s is None


def test_a_moment_with_no_worker_up_admits_nobody():
    fleet = Fleet().fill()
    waiting = fleet.send("new")
    residents, fleet.residents = fleet.residents, []
    fleet.router.workers.set_state("X0", State.DOWN)
    fleet.wait(1)
    fleet.router.workers.set_state("X0", State.UP)
    fleet.residents = residents
    fleet.wait(5)
    assert not fleet.has_gone(waiting)


def test_a_conversation_with_no_id_goes_on_in_a_full_fleet():
    fleet = Fleet()
    fleet.serve("unnamed", is_named=False)
    fleet.fill()
    assert fleet.has_gone(fleet.send("unnamed", USUAL + 1, is_named=False))
    assert not fleet.has_gone(fleet.send("stranger", is_named=False))


def test_a_session_from_before_a_restart_is_no_newcomer():
    fleet = Fleet().fill()
    fleet.router.recall("X0", {"old": 1000 * USUAL}, fleet.now_s)
    assert fleet.has_gone(fleet.send("old", USUAL + 1))


def test_room_is_kept_for_one_who_was_told_to_come_back():
    fleet = Fleet().fill()
    first = fleet.send("first")
    fleet.wait(HOLD_S)
    retry_after_s = fleet.verdicts[first].retry_after_s
    second = fleet.send("second")
    fleet.grow(10 * WORKER_TOKENS)
    fleet.wait(retry_after_s)
    assert not fleet.has_gone(second)
    assert fleet.has_gone(fleet.send("first"))
    fleet.wait(1)
    assert fleet.has_gone(second)


def test_one_who_never_comes_back_holds_up_the_line_for_a_bounded_time():
    fleet = Fleet().fill()
    fleet.send("gone")
    fleet.wait(HOLD_S)
    second = fleet.send("second")
    fleet.grow(WORKER_TOKENS // 3)
    fleet.wait(LONGEST_ABSENCE_S)
    assert fleet.has_gone(second)
    assert fleet.report().waiting == 0


def test_a_retry_at_the_front_goes_although_it_could_not_be_held():
    fleet = Fleet().fill()
    assert not fleet.has_gone(fleet.send("new", patience=Patience.RETRIES))
    fleet.grow(WORKER_TOKENS // 3)
    fleet.wait(5)
    assert fleet.has_gone(fleet.send("new", patience=Patience.RETRIES))


def test_those_further_back_are_told_to_stay_away_for_longer():
    fleet = Fleet().fill()
    turns = [fleet.send(f"new-{number}", patience=Patience.RETRIES) for number in range(100)]
    told_s = [fleet.verdicts[turn].retry_after_s for turn in turns]
    assert told_s == sorted(told_s)
    assert told_s[0] < told_s[-1] == MAX_RETRY_AFTER_S


def test_past_the_lines_limit_a_newcomer_gets_no_place(monkeypatch):
    monkeypatch.setattr("warmturn.routing.waiting_line.MAX_PLACES", 3)
    fleet = Fleet().fill()
    turns = [fleet.send(f"new-{number}") for number in range(5)]
    assert [turn in fleet.verdicts for turn in turns] == [False] * 3 + [True] * 2
    assert fleet.report().waiting == 3


def test_cold_returners_stall_only_half_of_the_workers():
    fleet = Fleet(workers=4)
    sessions = [f"away-{number}" for number in range(4)]
    for session in sessions:
        fleet.serve(session)
    for worker in fleet.router.loads:
        fleet.router.note_emptied(worker)
    for number in range(4):
        fleet.router.note_first_token(fleet.send(f"decoding-{number}", 1), fleet.now_s, is_timed=False)
    fleet.serve("warm")
    returners = [fleet.send(session) for session in sessions]
    assert list(map(fleet.has_gone, returners)) == [True, True, False, False]
    fleet.serve("warm", USUAL + 1)

    fleet.end(returners[0])
    fleet.wait(1)
    assert list(map(fleet.has_gone, returners)) == [True, True, True, False]


def test_newcomers_do_not_keep_a_lane_from_a_paused_turn():
    fleet = Fleet()
    fleet.serve("away")
    fleet.router.note_emptied("X0")
    running = fleet.send("once")
    returner = fleet.send("away")
    for second in range(30):
        newcomer = fleet.send(f"once-{second}")
        fleet.end(running)
        running = newcomer
        fleet.wait(1)
    assert fleet.verdicts[returner].waited_s < 20


def after_a_loss(returning=8):
    """Half of a busy fleet is gone. The homeless come back: the first goes, and the others are paused."""
    fleet = Fleet(workers=2)
    fleet.residents = [f"resident-{number}" for number in range(16)]
    fleet.wait(25)
    homeless = fleet.lose("X1")
    fleet.wait(1)
    return fleet, [fleet.send(session) for session in homeless[:returning]]


def test_after_a_loss_only_the_cold_are_paused_and_they_go_before_newcomers():
    fleet, returners = after_a_loss()
    newcomer = fleet.send("new")
    fleet.wait(5)
    paused = [turn for turn in returners if not fleet.has_gone(turn)]
    assert fleet.report().paused == len(paused) == len(returners) - 1
    assert fleet.report().demand > 1.4

    fleet.grow(3 * WORKER_TOKENS)
    for _ in returners:
        assert not fleet.has_gone(newcomer) or all(map(fleet.has_gone, returners))
        for turn in returners:
            if turn.reservation:
                fleet.end(turn)
        fleet.wait(1)
    assert all(map(fleet.has_gone, [*returners, newcomer]))
    assert (fleet.report().paused, fleet.report().paused_total) == (0, len(paused))


def test_no_pause_outlasts_an_agents_patience():
    fleet, returners = after_a_loss()
    fleet.wait(LONGEST_PAUSE_S)
    assert all(map(fleet.has_gone, returners))
    assert 100 < max(fleet.verdicts[turn].waited_s for turn in returners) < LONGEST_PAUSE_S


def test_a_paused_client_that_hangs_up_does_not_begin_its_wait_anew():
    fleet, returners = after_a_loss(returning=5)
    patient, impatient = returners[-2:]
    fleet.end(impatient)
    retry = fleet.send(impatient.conversation.session.name)
    fleet.wait(LONGEST_PAUSE_S)
    assert fleet.verdicts[retry].waited_s < 60 < fleet.verdicts[patient].waited_s


def test_a_turn_that_will_not_wait_is_refused_in_place_of_a_pause():
    fleet = Fleet(workers=2).fill()
    first, second, *_ = fleet.lose("X1")
    fleet.wait(1)
    fleet.send(first)
    assert fleet.verdicts[fleet.send(second, patience=Patience.LEAVES)].retry_after_s
    assert fleet.report().paused == 0


@pytest.mark.parametrize("seed", range(10))
def test_every_turn_gets_one_verdict_and_nothing_is_left_counted(seed):
    rng = random.Random(seed)
    fleet = Fleet(workers=2)
    lengths = {}
    open_turns = []
    for _ in range(600):
        open_turns = [turn for turn in open_turns if turn not in fleet.verdicts or turn.reservation]
        action = rng.random()
        if action < 0.5:
            session = f"session-{rng.randrange(60)}"
            lengths[session] = lengths.get(session, rng.randrange(1, 200)) + 1
            open_turns.append(fleet.send(session, lengths[session], rng.choice([*Patience, Patience.WAITS])))
        elif action < 0.85 and open_turns:
            fleet.end(open_turns.pop(rng.randrange(len(open_turns))), queued_s=rng.choice([0, 0, 5]))
        elif action < 0.87:
            fleet.router.note_emptied("X0")
        else:
            fleet.wait(rng.randrange(8))
    fleet.wait(LONGEST_PAUSE_S)
    assert all(turn in fleet.verdicts for turn in open_turns)
    assert fleet.gate.next_decision_s is None
    assert fleet.report().refused_total > 0

    for turn in open_turns:
        if turn.reservation:
            fleet.end(turn)
    fleet.wait(3600)
    assert fleet.report().demand == 0
