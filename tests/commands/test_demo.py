"""`benchmark-live` with no flag."""

import subprocess
from itertools import pairwise

import pytest
from support.processes import running

from warmturn.cli.main import run
from warmturn.cost.steps import prefill_seconds
from warmturn.jobs.live import demo
from warmturn.jobs.live.benchmark import LiveBenchmark
from warmturn.measure.comparison import warm_share
from warmturn.measure.records import UnloadedSpeed
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.stored import load_run
from warmturn.measure.workload import prepare_workload
from warmturn.report.runs import group_runs


def speed(slowdown):
    return UnloadedSpeed(prefill_token_s=0.002 * slowdown, decode_step_s=0.02 * slowdown, probe_s=0.2 * slowdown)


def workload_at(slowdown, seed=0):
    return prepare_workload(*demo.size_demo(demo.demo_sessions(seed), LoadSettings(seed=seed), speed(slowdown)))


def test_the_targets_are_multiples_of_the_unloaded_speed():
    for slowdown in (1, 3):
        targets = demo.demo_targets(speed(slowdown))
        ideal_s = prefill_seconds(demo.demo_ideal_prefill(speed(slowdown)).step_times, 500, 100)
        assert targets.ttft_limit_s(ideal_s) == pytest.approx(slowdown * (10 * 0.02 + 1.5 * 100 * 0.002))
        assert targets.slo_tpot_ms == pytest.approx(slowdown * 3 * 20)


def test_a_slower_machine_gets_longer_pauses_and_a_much_slower_one_fewer_turns():
    quick, slower, slowest = workload_at(0.5), workload_at(1), workload_at(4)
    assert quick.trace.requests == slower.trace.requests
    assert quick.pacing.time_scale == pytest.approx(2 * slower.pacing.time_scale, rel=0.1)
    assert len(slowest.trace.requests) < len(slower.trace.requests) == 80
    assert slowest.trace.session_count() == 10


def test_the_sessions_grow_as_agents_do_and_follow_the_seed():
    trace = workload_at(1).trace
    assert sum(trace.reusable_tokens().values()) > 0.85 * sum(request.input_length for request in trace.requests)
    for family in trace.families():
        assert all(new.input_length >= old.input_length for old, new in pairwise(family))
    assert trace.requests != workload_at(1, seed=1).trace.requests


@pytest.fixture
def planned(monkeypatch):
    """Gives the benchmark that some flags make, without running it."""
    made = []

    async def keep(benchmark, keys):
        made.append(benchmark)

    def plan(flags):
        assert run(["benchmark-live", *flags.split()]) == 0
        return made.pop()

    monkeypatch.setattr(LiveBenchmark, "run", keep)
    return plan


@pytest.mark.parametrize("flags", ["", "--seed 3", "--device cpu", "--mechanism pd-colo", "--slo-tpot-ms 90"])
def test_flags_that_keep_the_demo(planned, flags):
    benchmark = planned(flags)
    assert (benchmark.is_demo, benchmark.fleet.model.device) == (True, "cpu")


@pytest.mark.parametrize(
    "flags",
    [
        "--trace t",
        "--engine timed",
        "--device cuda",
        "--direct-workers 3",
        "--time-scale 9",
        "--min-turns 2",
        "--hardware h200",
    ],
)
def test_flags_that_choose_the_workload_or_the_workers_leave_the_demo(planned, flags):
    assert not planned(flags).is_demo


def test_a_target_flag_counts_even_at_its_default(planned):
    assert (planned("").targets, planned("--slo-tpot-ms 50").targets) == (None, TargetSettings())


def demo_runs(folder, *flags):
    with running("benchmark-live", "--output-root", folder, *flags, stdout=subprocess.PIPE, text=True) as process:
        printed, _ = process.communicate()
    assert process.returncode == 0
    return printed, {path.parent.name: load_run(path) for path in folder.glob("*/*/metrics.jsonl")}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_five_layouts_get_the_same_requests_and_targets_and_only_rotation_goes_cold(tmp_path):
    printed, runs = demo_runs(tmp_path)
    assert {label: each.summary.settings["policy"] for label, each in runs.items()} == {
        "pd-disaggregation": "cost",
        "round-robin": "default",
        "pd-colo": "sticky",
        "kvcache-centric": "cost",
        "cost-direct": "cost",
    }
    assert len(group_runs(list(runs.values()))) == 1
    first = runs["pd-disaggregation"].summary
    assert first.settings["slo_tpot_ms"] == pytest.approx(3000 * first.unloaded.decode_step_s, rel=0.05)
    for each in runs.values():
        assert (each.summary.can_be_ranked, each.summary.simulated) == (True, False)
        assert min(each.records, key=lambda record: record.sent_s).cached_tokens == 0
    assert warm_share(runs["round-robin"]) < 0.95 < warm_share(runs["cost-direct"])
    assert " a turn" in printed.strip().splitlines()[2]


@pytest.mark.slow
def test_a_given_policy_and_targets_go_over_the_demos(tmp_path):
    _, runs = demo_runs(tmp_path, "--mechanism", "pd-colo", "--policy", "kv-aware", "--slo-tpot-ms", 50)
    (only,) = runs.values()
    settings = only.summary.settings
    assert (settings["policy"], settings["slo_tpot_ms"], settings["slo_ttft_s"]) == ("kv-aware", 50, 2)
    assert settings["ideal_prefill_of"].endswith("on one CPU core")
