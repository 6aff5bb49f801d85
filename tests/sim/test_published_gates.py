"""What the benchmark's published gates have in common."""

import pytest
from support.published import CAPACITY, DYNAMO, LEASE, ORIGINAL, PROGRESS_TTL, GateDriver, LeaseRules

from warmturn.routing.gate import Patience

ALL_RULES = pytest.mark.parametrize("rules", [ORIGINAL, DYNAMO, LEASE, PROGRESS_TTL], ids=["A", "Dynamo", "B", "C"])


@ALL_RULES
def test_a_newcomer_takes_the_emptier_worker_and_its_sub_agent_joins_it_even_with_no_room(rules):
    driver = GateDriver(rules, "xy")
    assert [driver.send("a", 70_000), driver.send("b", 20_000), driver.send("c", 10_000)] == ["x", "y", "y"]
    assert driver.send("helper", 50_000, parent="a") == "x"


@ALL_RULES
def test_only_a_client_that_will_not_wait_is_refused_and_it_keeps_no_place(rules):
    driver = GateDriver(rules, a=1)
    driver.send("a", 70_000)
    driver.send("hasty", 40_000, patience=Patience.LEAVES)
    driver.end("hasty")
    driver.send("patient", 70_000, patience=Patience.RETRIES)
    driver.wait(200)
    assert driver.verdicts["hasty"].retry_after_s and "patient" not in driver.verdicts

    driver.end("a")
    driver.wait(5)
    assert driver.running() == {"patient"}
    assert 200 <= driver.verdicts["patient"].waited_s <= 205
    assert driver.gate.next_decision_s is None


@ALL_RULES
def test_a_held_turn_whose_client_leaves_is_never_let_go(rules):
    driver = GateDriver(rules)
    driver.send("a", 70_000)
    driver.send("b", 70_000)
    driver.end("b")
    driver.wait(2000)
    assert driver.running() == {"a"} and set(driver.gate.programs) == {"a"}


@pytest.mark.parametrize(("rules", "limit_s"), [(ORIGINAL, 1800), (DYNAMO, 1800), (LEASE, 1800), (PROGRESS_TTL, 300)])
def test_an_overdue_turn_needs_no_room(rules, limit_s):
    driver = GateDriver(rules)
    driver.send("a", 70_000)
    driver.send("b", 70_000)
    driver.wait(2000)
    assert driver.verdicts["b"].waited_s == limit_s


@ALL_RULES
def test_the_smallest_newcomer_passes_an_older_one_that_does_not_fit(rules):
    driver = GateDriver(rules)
    driver.send("a", 60_000)
    driver.send("large", 60_000)
    driver.send("small", 10_000)
    driver.wait(5)
    assert driver.running() == {"a", "small"}


@pytest.mark.parametrize(
    ("rules", "admitted"),
    [(ORIGINAL, 1), (DYNAMO, 6), (LEASE, 1), (PROGRESS_TTL, 1), (LeaseRules(counts_host_tier=True, share=0.5), 3)],
)
def test_of_the_published_constants_only_dynamos_count_the_host_tier(rules, admitted):
    driver = GateDriver(rules, host_tokens=4 * CAPACITY)
    for name in "abcdefgh":
        driver.send(name, 60_000)
    assert len(driver.running()) == admitted
