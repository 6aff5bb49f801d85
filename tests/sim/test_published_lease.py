"""The rules of llm-d's lease gate, as the benchmark has it."""

import pytest
from support.published import LEASE, GateDriver


def test_the_lease_gate_reclaims_after_30_s_and_the_longest_idle_first():
    driver = GateDriver(LEASE)
    driver.serve("older", 50_000)
    driver.wait(0.5)
    driver.serve("newer", 40_000)
    driver.send("b", 50_000)
    driver.wait(100)
    assert driver.verdicts["b"].waited_s == 29.5
    assert driver.paused() == {"older"}


def test_the_lease_gate_lets_an_admitted_session_overfill_its_worker_and_pauses_only_the_reclaimable():
    driver = GateDriver(LEASE)
    driver.serve("stale", 20_000)
    driver.wait(30)
    driver.serve("fresh", 40_000)
    driver.serve("grows", 30_000)
    assert driver.send("grows", 90_000) == "x"
    assert driver.paused() == {"stale"}


@pytest.mark.parametrize(("away_s", "worker"), [(3000, None), (3600, "y")])
def test_the_lease_gate_keeps_a_paused_session_for_its_own_worker_until_it_has_forgotten_it(away_s, worker):
    driver = GateDriver(LEASE, "xy", other=1)
    driver.serve("a", 60_000)
    driver.send("other", 70_000)
    driver.wait(30)
    assert driver.send("b", 60_000) == "x"
    driver.end("other")
    driver.wait(away_s)
    assert driver.send("a", 60_000) == worker


def test_the_lease_gate_serves_the_paused_before_the_new_and_then_the_smallest():
    driver = GateDriver(LEASE, full=1)
    driver.serve("paused", 50_000)
    driver.wait(30)
    # It counts as the worker's capacity.
    assert driver.send("full", 150_000) == "x"
    for name, tokens in {"older": 40_000, "smaller": 30_000, "paused": 55_000}.items():
        driver.send(name, tokens)
        driver.wait(1)
    driver.end("full")
    assert driver.running() == {"paused", "smaller"}
