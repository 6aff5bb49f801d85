"""The rules of ThunderAgent's gate, and of Dynamo's variant of it."""

from dataclasses import replace

import pytest
from support.published import DYNAMO, ORIGINAL, GateDriver


def test_thunder_agent_counts_an_idle_session_in_full_and_100_more_until_it_is_released():
    driver = GateDriver(ORIGINAL, a=2)
    driver.serve("a", 50_000)
    driver.send("b", 49_900)
    driver.wait(1000)
    assert not driver.running()
    driver.serve("a", 50_000)
    assert not driver.running()
    driver.wait(5)
    assert driver.running() == {"b"}


def test_thunder_agent_holds_a_newcomer_that_fits_until_the_tick_while_another_waits():
    driver = GateDriver(ORIGINAL)
    driver.send("a", 60_000)
    driver.send("b", 60_000)
    driver.wait(1)
    driver.send("c", 1000)
    driver.wait(10)
    assert driver.verdicts["c"].waited_s == 4


@pytest.mark.parametrize(
    ("rules", "grown_tokens", "paused"),
    [(ORIGINAL, 47_000, set()), (ORIGINAL, 52_000, {"small"}), (DYNAMO, 47_000, {"small", "middle"})],
)
def test_thunder_agent_pauses_the_smallest_idle_sessions_down_to_its_target(rules, grown_tokens, paused):
    driver = GateDriver(rules)
    for name, tokens in {"large": 25_000, "small": 10_000, "middle": 15_000, "grows": 1000}.items():
        driver.serve(name, tokens)
    driver.send("grows", grown_tokens)
    driver.wait(5)
    assert driver.paused() == paused


def test_thunder_agent_marks_every_running_session_when_pausing_the_idle_is_not_enough():
    driver = GateDriver(ORIGINAL)
    for name in "abc":
        driver.serve(name, 1000)
    for name in "abc":
        driver.send(name, 34_000)
    driver.wait(6)
    assert not driver.paused()
    for name in "abc":
        driver.end(name)
    assert driver.paused() == set("abc")


def test_thunder_agent_resumes_a_waiting_session_before_a_smaller_new_one_and_on_any_worker():
    driver = GateDriver(ORIGINAL, "xy", other=1)
    assert [driver.serve("a", 45_000), driver.send("other", 90_000), driver.serve("grows", 20_000)] == ["x", "y", "x"]
    driver.send("grows", 99_000)
    driver.wait(5)
    assert driver.send("new", 58_000) is None and driver.send("a", 60_000) is None
    driver.end("other")
    driver.wait(5)
    assert driver.worker_of("a") == "y" and driver.worker_of("new") is None


def test_dynamo_resumes_only_up_to_its_lower_mark():
    for rules, running in ((ORIGINAL, {"b", "c"}), (DYNAMO, {"b"})):
        driver = GateDriver(rules, a=1)
        for name, tokens in {"a": 90_000, "b": 40_000, "c": 50_000}.items():
            driver.send(name, tokens)
        driver.end("a")
        driver.wait(5)
        assert driver.running() == running


@pytest.mark.parametrize(("rules", "waited_s"), [(ORIGINAL, 1800), (DYNAMO, 800)])
def test_only_dynamo_forgets_an_idle_session(rules, waited_s):
    driver = GateDriver(rules)
    driver.serve("a", 70_000)
    driver.wait(1000)
    driver.send("b", 70_000)
    driver.wait(2000)
    assert driver.verdicts["b"].waited_s == waited_s


def test_thunder_agent_holds_nobody_for_sessions_that_ended_with_the_load():
    driver = GateDriver(ORIGINAL, end_s=100)
    driver.serve("a", 70_000)
    driver.send("b", 70_000)
    driver.wait(2000)
    assert driver.verdicts["b"].waited_s == 100


@pytest.mark.parametrize(("rules", "worker"), [(ORIGINAL, "y"), (DYNAMO, "x")])
def test_dynamo_discounts_idle_sessions_in_placing_a_forced_resume(rules, worker):
    driver = GateDriver(replace(rules, longest_wait_s=60), "xy")
    driver.serve("idle", 80_000)
    driver.send("busy", 50_000)
    driver.send("forced", 70_000)
    driver.wait(60)
    assert driver.worker_of("forced") == worker
