"""The rules of vllm-router's Progress-TTL, as the benchmark has it."""

from collections import deque

import pytest
from support.published import PROGRESS_TTL, GateDriver, best_lifetime_s


@pytest.mark.parametrize(
    ("gaps_s", "miss_s", "least_s", "most_s"),
    [([1.0] * 99, 20, 0, 0), ([1.0] * 100, 20, 1, 1.2), ([2.0, 8.0] * 50, 50, 10, 10), ([2.0, 8.0] * 50, 3, 0, 0)],
)
def test_a_lifetime_covers_the_usual_gap_only_where_a_miss_would_cost_more(gaps_s, miss_s, least_s, most_s):
    assert least_s <= best_lifetime_s(deque(gaps_s), miss_s) <= most_s


def quick_turns(driver, session, tokens, turn_count, growth=0):
    for number in range(turn_count):
        driver.serve(session, tokens + growth * number)
        driver.wait(0.5)


def test_progress_ttl_keeps_an_idle_sessions_room_only_once_it_has_100_gaps_and_only_for_its_lifetime():
    driver = GateDriver(PROGRESS_TTL, early=1)
    driver.serve("a", 70_000)
    assert driver.serve("early", 70_000)
    quick_turns(driver, "a", 70_000, 101)
    driver.serve("a", 70_000)
    assert driver.send("b", 70_000) is None
    driver.wait(2)
    assert driver.running() == {"b"} and driver.paused() == {"a"}


def test_progress_ttl_makes_a_session_yield_after_14_turns_in_a_row():
    driver = GateDriver(PROGRESS_TTL, warms=110)
    quick_turns(driver, "warms", 70_000, 110)
    driver.send("a", 70_000)
    driver.send("b", 70_000)
    for _ in range(13):
        driver.end("a")
        driver.wait(0.5)
        assert driver.send("a", 70_000)
    driver.end("a")
    assert driver.running() == {"b"}


@pytest.mark.parametrize(("growth", "worker"), [(0, "x"), (10_000, None)])
def test_progress_ttl_keeps_a_reserve_for_growth(growth, worker):
    driver = GateDriver(PROGRESS_TTL, earlier=3)
    quick_turns(driver, "earlier", 10_000, 3, growth)
    driver.send("a", 40_000)
    assert driver.send("b", 40_000) == worker


def test_progress_ttl_waives_the_reserve_on_a_worker_with_nothing_to_do():
    driver = GateDriver(PROGRESS_TTL, earlier=3)
    quick_turns(driver, "earlier", 10_000, 3, growth=10_000)
    assert driver.send("a", 99_000) == "x"


def test_progress_ttl_admits_nobody_past_a_queue_in_the_engine_or_64_sessions():
    driver = GateDriver(PROGRESS_TTL)
    driver.engine_queues["x"] = 1
    for number in range(70):
        driver.send(f"s{number}", 1000)
    assert not driver.running()
    driver.engine_queues.clear()
    driver.wait(1)
    assert len(driver.running()) == 64


def test_progress_ttl_resumes_the_most_recently_served_first():
    driver = GateDriver(PROGRESS_TTL, full=1)
    quick_turns(driver, "earlier", 60_000, 1)
    quick_turns(driver, "later", 70_000, 1)
    for name, tokens in {"full": 90_000, "new": 50_000, "earlier": 60_000, "later": 70_000}.items():
        driver.send(name, tokens)
    driver.end("full")
    driver.wait(1)
    assert driver.running() == {"later"}


@pytest.mark.parametrize(("other_tokens", "worker"), [(30_000, "y"), (33_000, None)])
def test_progress_ttl_moves_a_session_only_to_a_worker_with_much_more_room(other_tokens, worker):
    driver = GateDriver(PROGRESS_TTL, "xy")
    driver.serve("a", 40_000)
    assert [driver.send("b", 80_000), driver.send("other", other_tokens)] == ["x", "y"]
    assert driver.send("a", 40_000) == worker


def test_progress_ttl_marks_only_enough_and_the_longest_in_service_first():
    driver = GateDriver(PROGRESS_TTL)
    driver.send("older", 40_000)
    driver.wait(10)
    driver.send("newer", 40_000)
    driver.send("helper", 40_000, parent="newer")
    driver.wait(1)
    driver.paused()
    assert [name for name, program in driver.gate.programs.items() if program.is_marked] == ["older"]
