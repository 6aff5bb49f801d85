"""What the gate makes of agents' title calls and side calls. Lengths are in thousands of tokens."""

import pytest
from support.gated_fleets import USUAL, WORKER_TOKENS, Fleet

from warmturn.routing.bounds import Bound


def pressure_of_young_sessions(title_call=False, side_calls=False):
    """Five sessions send two turns each, beside one that shows what a grown turn is."""
    fleet = Fleet(workers=2)
    for _ in range(100):
        fleet.now_s += 1
        fleet.serve("grown")
    for turn in range(2):
        for session in "abcde":
            fleet.now_s += 1
            if title_call and turn == 0:
                fleet.call_aside(session, "title")
            fleet.serve(session, length=20 + turn)
            if side_calls:
                fleet.call_aside(session, f"page {turn}")
        fleet.serve("grown")
    return fleet.report().pressures[Bound.CACHE]


def test_a_title_call_keeps_no_second_room_for_its_session_to_grow():
    assert pressure_of_young_sessions(title_call=True) == pytest.approx(pressure_of_young_sessions(), rel=0.1)


def test_side_calls_keep_no_room_to_grow():
    assert pressure_of_young_sessions(side_calls=True) == pytest.approx(pressure_of_young_sessions(), rel=0.1)


def test_side_calls_make_neither_a_waiting_session_nor_a_lost_cache_look_cheaper():
    fleet = Fleet().fill()
    typical_prefill_s = fleet.router.latency.typical_prefill_s
    for number in range(200):
        fleet.call_aside(fleet.residents[number % len(fleet.residents)], f"page {number}")
    assert fleet.router.latency.typical_prefill_s == typical_prefill_s

    before = fleet.report()
    assert not fleet.has_gone(fleet.send("new"))
    assert fleet.report().demand - before.demand == pytest.approx(USUAL * 1000 / WORKER_TOKENS, rel=0.1)


def test_a_restarted_routers_first_turn_may_be_a_side_call():
    fleet = Fleet()
    fleet.router.recall("X0", {"agent": 1000 * USUAL}, fleet.now_s)
    fleet.call_aside("agent", "page")
    ((turn, verdict),) = fleet.verdicts.items()
    assert (turn.is_side_call, turn.has_first_token, verdict.retry_after_s) == (True, True, None)
