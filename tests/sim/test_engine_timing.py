"""What a simulated worker does around its passes, on round numbers."""

import pytest
from msgspec.structs import replace
from support.traces import session, trace_of

from warmturn.common.files import write_json
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import find_profile
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.measure.settings import LoadSettings
from warmturn.measure.workload import prepare_workload
from warmturn.modelling.fleet_model import model_fleet
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.sim.simulation import Simulation
from warmturn.wire.info import StepTimes
from warmturn.worker.settings import ModelSettings

MODEL, BLOCK = "Qwen/Qwen3-8B", 16
PASS_S = 0.01
FLAT = StepTimes(fixed_s=PASS_S, weights_s=1e-15, per_token_s=1e-15, per_attended_pair_s=0, per_context_token_s=0)


@pytest.fixture
def simulate(tmp_path):
    def records_of(*sessions, engine="builtin", cache_tokens=100_000, **times):
        profile = find_profile("h200", MODEL, ServerConfig())
        cache_bytes = cache_tokens * profile.kv_bytes_per_token
        write_json(tmp_path / "flat.json", replace(profile, step_times=replace(FLAT, **times), cache_bytes=cache_bytes))
        model = ModelSettings(engine=engine, model_path=MODEL, hardware=str(tmp_path / "flat.json"))
        fleet = Fleet(hosts=(FleetSettings(direct_workers=1),), model=model, routing=RoutingSettings(gate=False))
        workload = prepare_workload(trace_of(*sessions), LoadSettings())
        records = []
        Simulation(model_fleet(fleet, Mechanism.PD_COLO, BLOCK), workload, records.append).run()
        return {record.request_id: record for record in records}

    return records_of


def pair(start_s, output=100):
    return session("old", [1000], output), session("new", [1000], start_s=start_s)


@pytest.mark.parametrize("start_s", [0.005, 0.505], ids=["in a prefill", "among decodes"])
@pytest.mark.parametrize(("is_async", "passes"), [(False, 1.5), (True, 2.5)])
def test_with_async_scheduling_a_newcomer_misses_the_next_pass_too(simulate, start_s, is_async, passes):
    records = simulate(*pair(start_s), has_async_scheduling=is_async)
    assert records["new1"].ttft_s == pytest.approx(passes * PASS_S)
    assert records["old1"].latency_s == pytest.approx(100 * PASS_S)


def test_a_newcomer_in_the_last_pass_misses_nothing_and_its_launch_is_not_hidden(simulate):
    records = simulate(*pair(0.035, output=2), has_async_scheduling=True, least_prefill_s=0.03)
    assert records["new1"].ttft_s == pytest.approx(PASS_S / 2 + 0.03)


@pytest.mark.parametrize(("is_async", "lost_s"), [(False, 0.025), (True, 0.015)])
def test_admitting_and_launching_hold_the_decodes_up_by_what_no_pass_hides(simulate, is_async, lost_s):
    times = {"least_prefill_s": 0.03, "per_admitted_token_s": 5e-6, "has_async_scheduling": is_async}
    old = simulate(*pair(0.5), **times)["old1"]
    assert old.latency_s - old.ttft_s == pytest.approx(99 * PASS_S + lost_s)


def test_the_front_end_reads_one_prompt_at_a_time(simulate):
    records = simulate(session("a", [1000], 1), session("b", [1000], 1), per_prompt_token_s=1e-4)
    assert sorted(each.ttft_s for each in records.values()) == pytest.approx([0.1 + PASS_S, 0.2 + PASS_S])


@pytest.mark.parametrize(("output", "decoding_s"), [(21, 20 * PASS_S - 0.05), (2, 0)])
def test_an_echo_delays_the_first_token_and_not_those_that_come_after_it(simulate, output, decoding_s):
    record = simulate(session("a", [1000], output), per_prompt_token_s=1e-4, echo_share=0.5)["a1"]
    assert record.ttft_s == pytest.approx(0.1 + PASS_S)
    assert record.latency_s - record.ttft_s == pytest.approx(decoding_s)


@pytest.mark.parametrize(("engine", "is_kept"), [("builtin", True), ("vllm", False), ("sglang", False)])
def test_only_our_worker_evicts_a_rewritten_answer_before_an_older_session(simulate, engine, is_kept):
    idle = session("idle", [1024, 1100], think_s=30)
    first, second = session("rewriter", [1024, 1100], output=768, start_s=1, think_s=1)
    rewriter = [first, replace(second, continues=False, shares_with=first.request_id, shared_tokens=1024)]
    records = simulate(idle, rewriter, session("late", [1024], start_s=25), engine=engine, cache_tokens=4096)
    assert (records["idle2"].cached_tokens == 1024) == is_kept
