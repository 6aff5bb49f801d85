"""The simulator against a recording of real vLLM 0.33.0 on one H200, with Qwen3-8B's shapes.

`recorded/` has what benchmarks/simulator_accuracy.py calibrated and measured there, and the requests of each load.
Those are scaled from the Claude Code traces of callanjfox/kv-cache-tester (Callan Fox, WEKA; Apache-2.0).
"""

import json
from functools import cache
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from warmturn.common.files import write_json
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.fit import fit_step_times, predict_s
from warmturn.cost.lookup import find_profile
from warmturn.cost.profile import load_profile
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.jobs.simulated.simulate import FleetModelRun
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.workload import Pacing, Workload
from warmturn.modelling.fleet_model import block_tokens_for, model_fleet
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.trace.load import load_trace
from warmturn.wire.info import StepTimes
from warmturn.worker.settings import ModelSettings

RECORDED = Path(__file__).parent / "recorded"
LIVE = json.loads((RECORDED / "live.json").read_text())
CALIBRATION = load_profile(RECORDED / "calibration.json")
PACING = Pacing(time_scale=10.0, uses_think_time=True, max_think_s=300.0, recorded_from_s=30.0, end_s=100.0)
TARGETS = TargetSettings(slo_ttft_s=0.5, slo_ttft_prefill_factor=0)
USUAL_BOUNDS = (-0.15, 0.15)
# These are lower, by 10 to 20 ms. docs/benchmarks.md says why.
MISSES = {("light", "ttft_s_p50"), ("light", "ttft_s_p90"), ("second-knee", "ttft_s_p50")}
LOWEST_OF_A_MISS = -0.25


@pytest.fixture(scope="module")
def times():
    """From the calibration's points, so that the fit is judged too.

    The estimate that the fit starts from is recorded as well. Another start moves the step times by about 0.1%, and
    at the knees that alone moves the error of the median TTFT between -13% and -20%.
    """
    estimate = msgspec.json.decode((RECORDED / "estimate.json").read_bytes(), type=StepTimes)
    return fit_step_times(estimate, CALIBRATION.points, CALIBRATION.max_step_tokens)


@pytest.fixture(scope="module")
def simulated(times, tmp_path_factory):
    hardware = tmp_path_factory.mktemp("accuracy") / "calibration.json"
    write_json(hardware, replace(CALIBRATION, step_times=replace(times, echo_share=CALIBRATION.step_times.echo_share)))
    model = ModelSettings(engine="vllm", model_path=CALIBRATION.model, dtype="bfloat16", hardware=str(hardware))
    fleet = Fleet(hosts=(FleetSettings(direct_workers=1),), model=model, routing=RoutingSettings(gate=False))

    @cache
    def figures_of(load):
        trace = load_trace(RECORDED / f"{load}.jsonl.gz")
        workload = Workload(trace, PACING, length_scale=1.0)
        assert workload.fingerprint == LIVE[load]["workload_id"]
        modelled = model_fleet(fleet, Mechanism.KVCACHE_CENTRIC, block_tokens_for(trace))
        settings = LoadSettings(time_scale=10, warm_up_s=300, steady_s=700, session_rate=1)
        run = FleetModelRun(trace, modelled, settings, TARGETS, workload=workload)
        run.simulation.starts_cold = True
        summary = run.run().summary
        return {
            "goodput_rps": summary.goodput_rps,
            "reused_share": summary.tokens.reused / summary.tokens.input_counted,
            "ttft_s_p50": summary.ttft_s.p50,
            "ttft_s_p90": summary.ttft_s.p90,
            "tpot_s_p50": summary.tpot_s.p50,
            "tpot_s_p90": summary.tpot_s.p90,
        }

    return figures_of


@pytest.mark.parametrize("figure", ["goodput_rps", "ttft_s_p50", "ttft_s_p90", "tpot_s_p50", "tpot_s_p90"])
@pytest.mark.parametrize("load", LIVE)
def test_the_error_against_real_vllm_is_bounded_from_both_sides(simulated, load, figure):
    lowest, highest = USUAL_BOUNDS
    if (load, figure) in MISSES:
        lowest = LOWEST_OF_A_MISS
    assert lowest <= simulated(load)[figure] / LIVE[load][figure] - 1 <= highest


@pytest.mark.parametrize("load", LIVE)
def test_the_cache_keeps_what_real_vllms_did(simulated, load):
    assert simulated(load)["reused_share"] == pytest.approx(LIVE[load]["reused_share"], abs=0.015)


def test_a_fit_from_the_bundled_estimate_ends_where_the_recorded_one_does(times):
    step_tokens = CALIBRATION.max_step_tokens
    estimate = find_profile("h100", CALIBRATION.model, ServerConfig()).step_times
    refitted = fit_step_times(estimate, CALIBRATION.points, step_tokens)
    for point in CALIBRATION.points:
        assert predict_s(refitted, point, step_tokens) == pytest.approx(predict_s(times, point, step_tokens), rel=0.005)


def test_the_bundled_h200_is_near_its_measured_decodes_and_appends():
    times = find_profile("h200", CALIBRATION.model, ServerConfig()).step_times
    for point in CALIBRATION.points:
        if point.kind == "decode" or (point.kind == "prefill" and point.cached_tokens + point.new_tokens > 512):
            error = predict_s(times, point, CALIBRATION.max_step_tokens) / point.measured_s - 1
            assert abs(error) <= (0.1 if point.kind == "decode" else 0.2), point
