import json
import runpy
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.cores import is_idle
from support.processes import succeed
from support.traces import session, trace_file, trace_of

from warmturn.cli import main
from warmturn.cost.steps import decode_seconds, intake_seconds, prefill_seconds
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.jobs.simulated.simulate import SimulatedRun
from warmturn.measure.context import leave_out_too_long
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.workload import Pacing, Workload, prepare_workload
from warmturn.modelling.fleet_model import model_fleet
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.sim.capacity import LoadTest, TrialLength
from warmturn.sim.search import working_day
from warmturn.sim.simulation import Simulation
from warmturn.trace.load import load_trace
from warmturn.worker.settings import ModelSettings

MODEL, BLOCK, OUTPUT = "Qwen/Qwen3-8B", 16, 200
INPUTS = (20_000, 20_500, 25_700, 26_700)
PAIR, TWO = FleetSettings(), FleetSettings(direct_workers=2)
UNGATED = RoutingSettings(gate=False)


def simulate(sessions, host=PAIR, mechanism="kvcache-centric", policy="kv-aware", **model):
    routing = RoutingSettings(policy=policy, kvcache_seed_max_inflight_decode=-1)
    fleet = Fleet(hosts=(host,), model=ModelSettings(model_path=MODEL, **model), routing=routing)
    fleet, records = model_fleet(fleet, Mechanism(mechanism), BLOCK), []
    simulation = Simulation(fleet, prepare_workload(trace_of(*sessions), LoadSettings()), records.append)
    simulation.run()
    return records, simulation.gateway, fleet.workers[0].profile


def agents(count, inputs=INPUTS):
    return [session(f"s{index}", inputs, OUTPUT, start_s=0.4 * index, think_s=5) for index in range(count)]


@pytest.mark.parametrize(
    ("mechanism", "policy", "routes"),
    [
        ("pd-disaggregation", "kv-aware", {"prefill": 20}),
        ("pd-colo", "sticky", {"direct": 20}),
        ("kvcache-centric", "kv-aware", {"prefill": 10, "direct": 10}),
    ],
)
def test_every_token_is_computed_about_once_and_everything_is_given_back(mechanism, policy, routes):
    records, gateway, _ = simulate(agents(5), PAIR, mechanism, policy)

    assert Counter(each.route for each in records) == routes
    legs, new_tokens = [leg for each in records for leg in each.legs], 5 * (INPUTS[-1] - 3 * OUTPUT)
    assert new_tokens <= sum(leg.computed_tokens for leg in legs) <= new_tokens + BLOCK * len(legs)
    assert is_idle(gateway.router)
    for worker in gateway.workers.values():
        pages = worker.scheduler.page_counts()
        assert (pages.pinned, pages.free + pages.cached) == (0, pages.total)


def test_a_session_that_moves_every_turn_leaves_one_copy():
    records, gateway, _ = simulate(agents(1), TWO, policy="default")
    assert [each.route for each in records] == ["direct", "move", "move", "move"]
    cached = [worker.scheduler.page_counts().cached for worker in gateway.workers.values()]
    assert cached == [0, (INPUTS[-1] + OUTPUT - 1) // BLOCK]


def test_an_idle_fleet_matches_the_closed_form():
    (record,), _, profile = simulate(agents(1, [4001]), PAIR, "pd-disaggregation")
    times, link_s = profile.step_times, 4000 * profile.kv_bytes_per_token / profile.link_bytes_per_s
    compute_s = prefill_seconds(times, 0, 4001) + prefill_seconds(times, 4000, 1)
    assert record.ttft_s == pytest.approx(2 * intake_seconds(times, 4001) + compute_s + profile.link_latency_s + link_s)
    echo_s = times.echo_share * times.per_prompt_token_s * 4001
    assert record.latency_s - record.ttft_s == pytest.approx(decode_seconds(times, 1, 4001, OUTPUT - 1) - echo_s)


def test_pulls_over_one_link_wait_for_each_other():
    together = [session(name, [10_001]) for name in "ab"]
    records, _, profile = simulate(together, FleetSettings(prefill_workers=2), "pd-disaggregation", link_gb_per_s=1)
    one_s = 10_000 * profile.kv_bytes_per_token / 1e9
    assert sorted(each.legs[1].pull_s for each in records) == pytest.approx([one_s, 2 * one_s], rel=0.01)


def test_a_host_tier_brings_back_what_the_device_lost():
    one, small = FleetSettings(direct_workers=1), {"kv_cache_bytes": "5GB"}
    without, tiered = (simulate(agents(4), one, **small, **tier)[0] for tier in ({}, {"host_cache_bytes": "40GB"}))
    assert sum(each.cached_tokens for each in without) < sum(each.cached_tokens for each in tiered) / 2
    assert all(each.ideal_cached_tokens - each.cached_tokens <= BLOCK for each in tiered)
    assert sum(each.legs[0].restored_tokens for each in tiered) > 100_000


def run_command(folder, *flags, name="run"):
    succeed("simulate", "--model-path", MODEL, "--output", folder / name, *flags)
    records = [json.loads(line) for line in (folder / name).read_text().splitlines()]
    return records, json.loads((folder / f"{name}.summary.json").read_text())


def test_a_seed_repeats_and_another_differs(tmp_path):
    trace = trace_file(tmp_path, *agents(6), has_common_clock=False)
    first, again, other = (
        run_command(tmp_path, "--trace", trace, "--session-rate", 3600, "--seed", seed)[0] for seed in (1, 1, 2)
    )
    assert first == again != other


def test_with_a_cold_start_sessions_under_way_pay_for_their_history(tmp_path, capsys):
    trace = trace_file(tmp_path, session("a", range(30_000, 36_000, 100), think_s=1), has_common_clock=False)
    load = ["--trace", trace, "--direct-workers", 1, "--no-gate", "--session-rate", 400, "--steady-s", 3]
    usual, cold = (run_command(tmp_path, *load, "--warm-up-s", 2, *flag)[1] for flag in ([], ["--cold-start"]))
    assert cold["requests"] < usual["requests"]
    assert main.run(["simulate", *map(str, load), "--warm-up-s", "0", "--cold-start"]) == 2
    assert "--cold-start needs a warm-up" in capsys.readouterr().err


def test_a_turn_past_the_context_is_skipped_and_the_report_says_so(tmp_path, capsys):
    trace = trace_file(tmp_path, session("a", [1000, 50_000]), session("b", [2000]))
    records, summary = run_command(tmp_path, "--trace", trace, "--label", "mine")
    assert (len(records), summary["skipped"], summary["simulated"], summary["label"]) == (2, 1, True, "mine")
    assert summary["attainment"] == pytest.approx(2 / 3)
    assert not summary["sustained"]
    succeed("report", tmp_path / "run", "--output", tmp_path / "report.html")
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "skipped" in text
        assert "imulated" in text


def test_turns_that_are_left_out_are_counted_and_miss_nothing(tmp_path):
    trace = trace_file(tmp_path, session("a", [1000, 50_000]), session("b", [2000]))
    _, summary = run_command(tmp_path, "--trace", trace, "--leave-out-too-long")
    assert (summary["left_out"], summary["skipped"], summary["attainment"]) == (1, 0, 1)


def test_pauses_are_as_recorded_unless_they_are_cut(tmp_path, capsys):
    trace = trace_file(tmp_path, session("a", [1000, 2000], think_s=5000))
    records, summary = run_command(tmp_path, "--trace", trace)
    assert records[1]["sent_s"] > 5000
    assert summary["pauses_cut"] == 0
    capsys.readouterr()
    records, summary = run_command(tmp_path, "--trace", trace, "--max-think-s", 300)
    assert records[1]["sent_s"] < 310
    assert summary["pauses_cut"] == 1
    assert "300 s" in " ".join(capsys.readouterr().out.split())


def test_claude_code_with_its_pauses_and_against_a_short_context(real_traces, tmp_path):
    def attainment(*flags):
        succeed("simulate", "--trace", real_traces / "claude-code", *flags, "--output", tmp_path / "run")
        return json.loads((tmp_path / "run.summary.json").read_text())["attainment"]

    assert attainment("--model-path", MODEL) <= 89 / 389
    steady = ["--no-gate", "--direct-workers", 2, "--session-rate", 60, "--steady-s", 7200]
    assert attainment(*steady) < 0.8 < attainment(*steady, "--max-think-s", 300)


def test_the_warm_up_covers_pauses_that_a_large_cache_outlasts(tmp_path):
    trace = trace_file(tmp_path, session("a", [1000, 1100, 1200], think_s=5000), has_common_clock=False)
    flags = ["--trace", trace, "--direct-workers", 1, "--session-rate", 20, "--steady-s", 3600]
    records, _ = run_command(tmp_path, *flags)
    assert min(each["cached_tokens"] for each in records if each["turn"] > 1) > 900

    records, summary = run_command(tmp_path, *flags, "--extra-server-args=--max-cache-tokens 2000")
    assert summary["settings"]["warm_up_s"] == 900
    assert max(each["cached_tokens"] for each in records) == 0


def test_a_trial_ends_at_its_collapse():
    trace = trace_of(*agents(3), has_common_clock=False)
    model = ModelSettings(model_path=MODEL, kv_cache_bytes="8GB")
    fleet = model_fleet(Fleet(hosts=(TWO,), model=model, routing=UNGATED), Mechanism.PD_COLO, 64)
    test = LoadTest(trace, LoadSettings(), TargetSettings())
    day = TrialLength(100, most_turns=10**6)
    light = test.trial(fleet, 20, day, seed=0, attainment=0.8)
    assert light.attainment > 0.95
    assert light.collapsed_at_s is None
    heavy = test.trial(fleet, 1500, day, seed=0, attainment=0.8)
    assert heavy.attainment < 0.4
    assert heavy.collapsed_at_s < 3600


def test_turns_that_a_slow_fleet_pushes_past_the_end_are_counted():
    fleet = model_fleet(Fleet(hosts=(TWO,), model=ModelSettings(model_path=MODEL)), Mechanism.PD_COLO, 64)
    # A turn takes about 1.4 s.
    trace = trace_of(session("a", range(1000, 3000, 200), output=200))
    pacing = Pacing(time_scale=1, uses_think_time=True, max_think_s=300, end_s=5)
    records = []
    simulation = Simulation(fleet, Workload(trace, pacing, 1), records.append)
    simulation.run()
    assert len(records) == 4
    assert simulation.unsent(TargetSettings()).pushed_out == 0
    assert simulation.unsent(TargetSettings(slo_ttft_s=0.1, slo_tpot_ms=1)).pushed_out == 6


def test_a_trial_does_not_pass_by_stalling_its_long_sessions():
    small = [session(f"a{number}", [2000], output=1) for number in range(40)]
    rewriting = [replace(turn, continues=False) for turn in session("b", [30_000] * 20, output=1, think_s=1)]
    trace = trace_of(*small, rewriting, has_common_clock=False)
    host = FleetSettings(direct_workers=1, extra_server_args="--prefill-order shortest")
    fleet = model_fleet(
        Fleet(hosts=(host,), model=ModelSettings(model_path=MODEL), routing=UNGATED), Mechanism.PD_COLO, 64
    )
    test = LoadTest(trace, LoadSettings(warm_up_s=60), TargetSettings())
    trial = test.trial(fleet, 11_000, TrialLength(540), seed=0, attainment=0.5)
    # Of the turns that were sent, about 79% are on target.
    assert trial.attainment == pytest.approx(0.69, abs=0.03)


def test_an_interrupted_simulation_keeps_its_turns_and_the_earlier_run(tmp_path, monkeypatch):
    trace = trace_file(tmp_path, *agents(2))
    run_command(tmp_path, "--trace", trace, name="run.jsonl")
    earlier = (tmp_path / "run.jsonl").read_text()
    keep = SimulatedRun._keep

    def keep_until_a_follow_up(self, record):
        if record.turn > 1:
            raise KeyboardInterrupt
        keep(self, record)

    monkeypatch.setattr(SimulatedRun, "_keep", keep_until_a_follow_up)
    assert main.run(["simulate", "--trace", str(trace), "--output", str(tmp_path / "run.jsonl")]) == 130
    assert (tmp_path / "run.jsonl").read_text() == earlier
    summary = json.loads((tmp_path / "run.partial.jsonl.summary.json").read_text())
    assert summary["partial"]
    assert summary["requests"] == len((tmp_path / "run.partial.jsonl").read_text().splitlines()) > 0


def test_a_steady_load_is_as_busy_in_its_first_half_as_in_its_second(tmp_path):
    long_ones = [session(name, range(1000, 3000, 100), think_s=30) for name in "abcd"]
    flags = ["--trace", trace_file(tmp_path, *long_ones, has_common_clock=False), "--session-rate", 600]
    records, _ = run_command(tmp_path, *flags, "--steady-s", 400, "--warm-up-s", 60)
    halves = Counter(each["sent_s"] // 200 for each in records)
    assert halves == pytest.approx(dict.fromkeys((0, 1), 200 * 600 / 3600 * 20), rel=0.25)
    assert min(each["cached_tokens"] for each in records if each["turn"] > 1) > 0
    succeed("profile", "--trace", flags[1], "--metrics", tmp_path / "run")
    cold, _ = run_command(tmp_path, *flags, "--steady-s", 400, "--warm-up-s", 0)
    assert min(each["cached_tokens"] for each in cold if each["turn"] > 1) == 0


def test_the_progress_bar_of_a_steady_load_ends_full(tmp_path, capfd):
    trace = trace_file(tmp_path, session("a", range(1000, 3000, 100), think_s=30), has_common_clock=False)
    records, _ = run_command(tmp_path, "--trace", trace, "--session-rate", 60, "--steady-s", 100, "--warm-up-s", 100)
    assert f"{len(records)}/{len(records)} turns" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "figure", "is_lower"),
    [
        (["--hardware", "H20"], "ttft_s", False),
        (["--hardware", "h200"], "tpot_s", True),
        (["--direct-tp-size", 2], "ttft_s", True),
        (["--kv-cache-dtype", "fp8"], "tpot_s", True),
        (["--engine", "vllm", "--extra-server-args=-q fp8 --max_model_len=32K -dp 1"], "tpot_s", True),
        (["--extra-server-args=--prefill-order shortest"], "ttft_s", True),
        (["--engine", "vllm", "--extra-server-args=--max-num-seqs 1"], "ttft_s", False),
    ],
)
def test_each_setting_of_a_worker_moves_its_figure(tmp_path, flags, figure, is_lower):
    trace = trace_file(tmp_path, session("long", [30_000], OUTPUT), session("short", [500], OUTPUT, start_s=0.05))
    usual, changed = (
        run_command(tmp_path, "--trace", trace, "--direct-workers", 1, *given)[1][figure]["mean"]
        for given in ([], flags)
    )
    assert changed < 0.97 * usual if is_lower else changed > 1.03 * usual


@pytest.mark.parametrize(
    ("flags", "routes"),
    [
        (["--engine", "vllm", "--direct-workers", 2], {"direct"}),
        (["--engine", "vllm", "--direct-workers", 2, "--kv-plugin", "--kv-events"], {"direct", "move"}),
        (["--engine", "vllm"], {"direct", "prefill"}),
        (["--engine", "sglang"], {"prefill"}),
    ],
)
def test_only_routes_that_the_engine_has_are_taken(tmp_path, flags, routes):
    _, summary = run_command(tmp_path, "--trace", trace_file(tmp_path, *agents(1)), "--policy", "default", *flags)
    assert set(summary["routes"]) == routes


def test_timed_workers_on_a_faster_clock_do_what_the_simulation_says(tmp_path):
    trace = trace_file(tmp_path, session("a", INPUTS, OUTPUT, think_s=1))
    fleet = ["--trace", trace, "--hardware", "h20", "--link-gb-per-s", 2, "--policy", "kv-aware", "--length-scale", 1]
    virtual, _ = run_command(tmp_path, *fleet)
    clock = ["--engine", "timed", "--speed-up", 4, "--mechanism", "kvcache-centric", "--use-trace-as-sample"]
    succeed("benchmark-live", "--model-path", MODEL, *fleet, *clock, "--output-root", tmp_path / "runs")
    live = [json.loads(line) for line in next(tmp_path.glob("runs/*/*/metrics.jsonl")).read_text().splitlines()]

    for name in ("request_id", "route", "reason", "worker", "prompt_tokens", "output_tokens"):
        assert [each[name] for each in live] == [each[name] for each in virtual]
    assert set(live[0]) >= set(virtual[0])
    assert [each["cached_tokens"] for each in live] == pytest.approx(
        [each["cached_tokens"] for each in virtual], abs=64
    )
    # A sleep never ends early, so this holds on a busy machine too.
    assert 4 * live[0]["ttft_s"] >= 0.95 * virtual[0]["ttft_s"]
    assert 4 * live[0]["ideal_prefill_s"] == pytest.approx(virtual[0]["ideal_prefill_s"])


def test_the_turns_that_stand_for_the_past_teach_the_router_nothing():
    turns = [session(str(size), range(size, size + 2000, 100), think_s=30) for size in (1000, 5000, 15_000, 35_000)]
    load = LoadSettings(session_rate=300, steady_s=1, warm_up_s=200)
    model = ModelSettings(model_path=MODEL, link_gb_per_s=3)
    fleet = model_fleet(
        Fleet(hosts=(TWO,), model=model, routing=RoutingSettings(policy="default")), Mechanism.KVCACHE_CENTRIC, BLOCK
    )
    simulation = Simulation(fleet, prepare_workload(trace_of(*turns, has_common_clock=False), load), [].append)
    simulation.run()
    speeds, profile = simulation.gateway.router.latency, fleet.workers[0].profile
    assert speeds.pull_s(1) == pytest.approx(profile.kv_bytes_per_token / 3e9, rel=0.25)


def test_with_no_flag_a_coding_model_serves_a_generated_trace(capsys):
    succeed("simulate")
    assert "Qwen3-Coder-30B-A3B" in capsys.readouterr().out


def test_eight_h200_collapse_within_the_day_at_190_sessions_an_hour(real_traces):
    study = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "policy_study.py"))
    load = LoadSettings(max_think_s=300, leave_out_too_long=True)
    held_out = study["held_out_half"](load_trace(real_traces / "claude-code-all"))
    test = LoadTest(leave_out_too_long(held_out, load, study["CONTEXT_TOKENS"]), load, TargetSettings())
    fleet = study["fleet_of"](study["ENTRIES"]["cost"], study["SETTINGS"]["study"], test)
    # Of 190 sessions an hour, those that have a turn left.
    rate = 190 * len(test.trace.families()) / len(held_out.families())
    assert test.trial(fleet, rate, working_day(test, 12_000), seed=0, attainment=0.9).collapsed_at_s < 4 * 3600
