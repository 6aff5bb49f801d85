import json
import signal
import tomllib
from dataclasses import replace

import pytest
from support.processes import succeed
from support.traces import session, trace_file

from warmturn import api
from warmturn.cli import main
from warmturn.cost.trust import TrustRow
from warmturn.fleet.file import load_fleet
from warmturn.fleet.settings import SearchedFleetSettings
from warmturn.jobs.simulated.scenario import scenario_of
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.modelling.ideal_prefill import named_ideal_prefill
from warmturn.planner import budget, purchase
from warmturn.planner.demand import demand_of
from warmturn.planner.layouts import layouts_of
from warmturn.planner.sizer import Sizer
from warmturn.sim.capacity import LoadTest
from warmturn.sim.search import Finding, carry_out
from warmturn.trace.model import Trace

SMALL = ["--engine", "vllm", "--model-path", "Qwen/Qwen3-8B"]
REPLICAS = ["--mechanism", "pd-colo", "--direct-tp-size", 1]
HYBRID = ["--engine", "vllm", "--model-path", "Qwen/Qwen3.5-4B"]
SHORT = ["--screen-turns", 100, "--confirm-turns", 200, "--seeds", 1, "--jobs", 1]


@pytest.fixture
def trace(tmp_path):
    sessions = [session(name, range(14_000, 18_000, 1000), 20, think_s=100) for name in "abc"]
    return trace_file(tmp_path, *sessions, has_common_clock=False)


@pytest.fixture
def plan(tmp_path, trace):
    def figures_of(*flags):
        succeed("plan", "--trace", trace, *SHORT, "--output", tmp_path / "plan.json", *flags)
        return json.loads((tmp_path / "plan.json").read_text())

    return figures_of


def demand(*sessions, users=None, prefers_think_time=True):
    trace = Trace(
        [turn for each in sessions for turn in each], has_common_clock=True, prefers_think_time=prefers_think_time
    )
    return demand_of(LoadTest(trace, LoadSettings(), TargetSettings()), users)


def test_a_user_runs_one_session_after_another_and_does_not_sit_out_a_night():
    assert demand(session("a", [100, 200, 300], 0, think_s=180), users=5).sessions_per_hour == 50
    overnight = demand(session("a", [100, 200], 0, think_s=50_000), users=5)
    assert (overnight.sessions_per_hour, overnight.turns_per_hour, overnight.prompt_tokens_per_hour) == (20, 40, 6000)
    logged = session("a", [100, 200], 0, think_s=50_000, gap_s=50_000)
    assert demand(logged, users=5, prefers_think_time=False) == overnight


def test_the_busiest_hour_may_begin_at_any_time_and_a_shorter_trace_goes_on_as_it_began():
    starts_s = (0, 7000, 7100, 7300, 7400, 20_000)
    assert demand(*(session(f"s{each}", [10, 20], start_s=each, gap_s=1) for each in starts_s)).turns_per_hour == 8
    assert demand(*(session(f"s{each}", [10], start_s=each) for each in (0, 60, 120))).turns_per_hour == 60


def test_cards_are_compared_by_cost_and_each_says_how_far_to_trust_it(plan, tmp_path, capsys, monkeypatch):
    row = TrustRow(rows=40, tpot_p50=0.11, tpot_p90=0.33, ttft_p50=0.22, ttft_p90=0.66)
    monkeypatch.setattr(purchase, "expected_error", lambda card, engine: {("h200", "vllm"): row}.get((card, engine)))
    cards = ["--hardware", "h200", "--gpu-hour-price", 4, "--hardware", "h20", "--gpu-hour-price", 1.5]
    figures = plan(*SMALL, *REPLICAS, "--users", 2, *cards)
    printed = capsys.readouterr()

    cheap, dear = figures["offers"]
    assert [(each["hardware"], each["gpus"]) for each in (cheap, dear)] == [("h20", 1), ("h200", 1)]
    assert (cheap["cost"]["month"], cheap["cost"]["user_month"], dear["cost"]["month"]) == (1095, 547.5, 2920)
    turns_a_month = 168 * figures["demand"]["turns_per_hour"]
    assert cheap["cost"]["million_tokens"] == pytest.approx(1095e6 / (turns_a_month * 15_520))
    assert cheap["cost"]["million_output_tokens"] == pytest.approx(1095e6 / (turns_a_month * 20))
    assert (cheap["is_scaled"], cheap["day"]["measured_s"], cheap["day"]["trial"]["attainment"]) == (False, 28_800, 1)
    assert cheap["sessions_per_hour"] >= figures["demand"]["sessions_per_hour"]
    next_size = cheap["upgrades"][0]
    assert (next_size["added_gpus"], next_size["is_scaled"]) == (1, False)
    assert next_size["sessions_per_hour"] > cheap["sessions_per_hour"]
    said = ("1,095 a month", "It is unchecked", "TPOT was off by 11%", "15,000 tokens, and 50%", "--host-cache-bytes")
    assert [words for words in said if words not in printed.out] == []
    assert "h20: screening" in printed.err
    worded = ("on 1 host,", "for 1 more GPU and", "90% of turns", "3 sessions, not counting sub-agents")
    assert [words for words in worded if words not in printed.out] == []
    assert "upgrades were stopped" not in printed.out
    assert "1,095 a month" in (tmp_path / "plan.html").read_text()


def test_the_answer_is_said_before_the_upgrades_and_ctrl_c_there_keeps_it(trace, tmp_path, capsys, monkeypatch):
    def interrupted(*_):
        assert "It takes 1 GPU (" in capsys.readouterr().err
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(Sizer, "gains", interrupted)
    files = ["--output", tmp_path / "plan.json", "--write-fleet", tmp_path / "fleet.toml"]
    flags = ["--trace", trace, *SHORT, *SMALL, *REPLICAS, "--users", 2, "--hardware", "h200", *files]
    assert main.run(["plan", *map(str, flags)]) == 130
    for shown in (capsys.readouterr().out, (tmp_path / "plan.html").read_text()):
        assert "It takes 1 GPU (" in shown and "upgrades were stopped" in shown
    (offer,) = json.loads((tmp_path / "plan.json").read_text())["offers"]
    assert (offer["gpus"], offer["upgrades"]) == (1, [])
    assert len(load_fleet(tmp_path / "fleet.toml").roles) == 1


def test_ctrl_c_in_the_trial_of_a_disk_tier_keeps_a_budgets_ranking(trace, tmp_path, capsys, monkeypatch):
    def interrupted(*_):
        assert "sessions an hour" in capsys.readouterr().err
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(budget, "disk_gain", interrupted)
    files = ["--output", tmp_path / "plan.json", "--write-fleet", tmp_path / "fleet.toml"]
    layout = ["--kv-plugin", "--direct-workers", 2, "--direct-tp-size", 1, "--policy", "cost", "--hardware", "h200"]
    short = ["--screen-turns", 50, "--confirm-turns", 50, "--seeds", 1, "--jobs", 1]
    assert main.run(["plan", *map(str, ["--trace", trace, *short, *SMALL, *layout, *files])]) == 130
    assert "vllm serve" in capsys.readouterr().out
    assert json.loads((tmp_path / "plan.json").read_text())["candidates"][0]["sessions_per_hour"] > 0
    assert len(load_fleet(tmp_path / "fleet.toml").roles) == 2


@pytest.mark.slow
def test_a_large_load_is_scaled_and_its_fleet_spreads_over_nodes_with_a_worker_to_spare(plan, tmp_path, capsys):
    fleet = tmp_path / "fleet.toml"
    flags = ["--hardware", "gb200", "--kv-cache-bytes", "8GB", "--spare-worker", "--write-fleet", fleet]
    figures = plan(*SMALL, *REPLICAS, "--users", 400, *flags)
    offer, wanted = figures["offers"][0], figures["demand"]["sessions_per_hour"]

    needed = offer["gpus"] - 1
    assert (offer["is_scaled"], offer["spare_gpus"]) == (True, 1)
    assert offer["simulated_layout"]["direct_workers"] <= offer["day"]["layout"]["direct_workers"] <= needed
    assert offer["sessions_per_hour"] >= wanted > offer["sessions_per_hour"] * (needed - 1) / needed
    # Memory binds, so a tier helps, and so does a narrower cache.
    gains = {each["kind"]: each["sessions_per_hour"] / offer["sessions_per_hour"] for each in offer["upgrades"]}
    assert min(gains["host-tier"], gains["8-bit"]) > 1
    assert "scaled in proportion from" in capsys.readouterr().out
    counts = [host.direct_workers for host in load_fleet(fleet).hosts]
    assert (sum(counts), max(counts), len(counts)) == (offer["gpus"], 4, offer["hosts"])
    assert len(counts) > 1
    succeed("print-launch", "--fleet", fleet)
    assert "on node-2.invalid" in capsys.readouterr().out


def test_a_large_model_gets_a_tp_size_that_holds_it_and_a_card_that_cannot_is_named(plan):
    model = ["--engine", "vllm", "--model-path", "zai-org/GLM-5", "--mechanism", "pd-colo"]
    figures = plan(*model, "--users", 1, "--hardware", "gb300", "--hardware", "b300")

    assert [(each["hardware"], each["gpus"]) for each in figures["offers"]] == [("b300", 8)]
    assert "one node at most" in figures["ruled_out"]["gb300"]


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("vllm", ["--data-parallel-size 8 --enable-expert-parallel"]),
        ("sglang", ["--tp-size 8", "--attn-dp-size 8 --chunked-prefill-size 65536 --ep-size 8"]),
    ],
)
def test_a_latent_cache_that_binds_is_spread_over_data_parallel_ranks_in_the_fleet_file(
    tmp_path, capsys, engine, words
):
    sessions = [session(name, range(100_000, 104_000, 100), 2, think_s=200) for name in "abc"]
    trace, fleet = trace_file(tmp_path, *sessions, has_common_clock=False), tmp_path / "fleet.toml"
    options = {"model_path": "zai-org/GLM-5-FP8", "engine": engine, "hardware": "b200", "mechanism": "pd-colo"}
    options |= {"users": 12, "gate": False, "screen_turns": 100, "confirm_turns": 100, "seeds": 1}
    (offer,) = api.plan(api.load_trace(trace), write_fleet=fleet, **options).offers

    assert (offer.layout.workers_in_words, offer.gpus) == ("1 direct DP8 EP", 8)
    assert offer.upgrades[-1].flags == "--kv-cache-dtype fp8"
    succeed("print-launch", "--fleet", fleet)
    printed = capsys.readouterr().out
    assert [each for each in [*words, "0,1,2,3,4,5,6,7"] if each not in printed] == []
    # A live run of that file is judged as the simulation was.
    live = named_ideal_prefill(load_fleet(fleet), None)
    assert (live.basis, live.step_times.dp_size) == ("zai-org/GLM-5-FP8 on B200 x 8", 8)


@pytest.mark.parametrize(
    ("model", "arguments", "tried"),
    [
        ("Qwen/Qwen3-8B", "", "|TP2|TP4"),
        ("Qwen/Qwen3.5-35B-A3B", "", "|TP2|TP2 EP|TP4|TP4 EP|DP2 TP2 EP"),
        ("Qwen/Qwen3.5-35B-A3B", "--no-enable-expert-parallel", "|TP2|TP4|DP2 TP2"),
        ("Qwen/Qwen3.5-35B-A3B", "-dp 2 -ep", "|TP2"),
    ],
)
def test_parallelism_is_tried_where_the_model_has_it_and_the_user_has_not_chosen(model, arguments, tried):
    options = {"engine": "vllm", "model_path": model, "mechanism": "pd-colo", "policy": "cost"}
    fleet = scenario_of(options).fleet
    fleet = replace(fleet, hosts=(SearchedFleetSettings(gpu_budget=4, extra_server_args=arguments),))
    spreads = [each.workers_in_words.partition("direct")[2].strip() for each in layouts_of(fleet, 1.0)]
    assert sorted(spreads) == sorted(tried.split("|"))
    fixed = replace(fleet, hosts=(replace(fleet.hosts[0], direct_tp_size=2),))
    assert [(each.direct_dp_size, each.has_expert_parallel) for each in layouts_of(fixed, 1.0)] == [(1, False)]


def test_a_fleet_that_passes_short_runs_and_fills_up_over_a_day_is_made_larger(plan, monkeypatch):
    flags = [*SMALL, *REPLICAS, "--users", 2, "--hardware", "h200"]

    def losing_days_of_small_fleets(test, job):
        is_lost = job.length.most_turns and len(job.fleet.workers) < 4
        return Finding(0.0, None, None, []) if is_lost else carry_out(test, job)

    monkeypatch.setattr(purchase, "carry_out", losing_days_of_small_fleets)
    figures = plan(*flags)
    (offer,) = figures["offers"]
    assert (offer["gpus"], offer["day"]["layout"]["direct_workers"]) == (4, 4)
    assert offer["sessions_per_hour"] == figures["demand"]["sessions_per_hour"]


def test_a_budget_of_several_nodes_is_spread_with_each_role_keeping_its_options(tmp_path):
    fleet = tmp_path / "fleet.toml"
    layout = ["--prefill-workers", 1, "--prefill-tp-size", 4, "--decode-workers", 3, "--decode-tp-size", 2]
    routing = ["--mechanism", "pd-disaggregation", "--policy", "cost", "--confirm-turns", 50]
    succeed(
        "plan", *SMALL, *layout, *routing, "--screen-turns", 50, "--seeds", 1, "--jobs", 1, "--hardware", "gb200",
        "--trace", trace_file(tmp_path, *(session(name, [9000], 20) for name in "abc"), has_common_clock=False),
        "--gpu-budget", 10, "--write-fleet", fleet,
    )  # fmt: skip

    hosts = load_fleet(fleet).hosts
    assert [host.worker_counts for host in hosts] == [(1, 0, 0), (0, 2, 0), (0, 1, 0)]
    assert [hosts[0].tp_size("prefill"), hosts[2].tp_size("decode")] == [4, 2]
    assert "--max-model-len" in hosts[2].extra_arguments("decode")
    assert tomllib.loads(fleet.read_text())["gpu-budget"] == 4


@pytest.mark.parametrize("command", ["print-launch", "simulate", "plan"])
def test_recurrent_state_does_not_move_between_tp_sizes(command, capsys):
    layout = ["--kv-plugin", "--prefill-tp-size", "2", "--decode-tp-size", "1", "--mechanism", "pd-disaggregation"]
    assert main.run([command, *HYBRID, *layout]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "recurrent layers" in line


def test_equal_tp_sizes_plain_models_and_stock_vllm_are_still_launched(capsys):
    sizes = ["--prefill-tp-size", 2, "--decode-tp-size"]
    for flags in ([*HYBRID, "--kv-plugin", *sizes, 2], [*SMALL, "--kv-plugin", *sizes, 1], [*HYBRID, *sizes, 1]):
        succeed("print-launch", *flags)
        assert "--tensor-parallel-size 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--users 0", 2, "--users must be from 1"),
        ("--users 5 --busiest-hour", 2, "excludes --busiest-hour"),
        ("--users 5 --gpu-budget 8", 2, "excludes --gpu-budget"),
        ("--users 5 --direct-workers 2", 2, "leave out --prefill-workers"),
        ("--users 5 --gpu-hour-price nan", 2, "above 0"),
        ("--users 5 --hardware h100 --hardware h200 --gpu-hour-price 2", 2, "not 1 for 2"),
        ("--users 5 --hardware h100 --hardware h100", 2, "twice"),
        ("--hardware h100 --hardware h200", 2, "give --users or --busiest-hour"),
        ("--busiest-hour --mechanism pd-colo", 2, "no busiest hour"),
        ("--users 5 --hardware gb200 --direct-tp-size 8 --mechanism pd-colo", 2, "does not fit in a node of 4"),
        ("--users 1 --slo-tpot-ms 0.01 --mechanism pd-colo --direct-tp-size 1", 1, "no layout meets the targets"),
    ],
)
def test_a_question_with_no_answer_gets_one_line_and_no_fleet(trace, tmp_path, capsys, flags, status, cause):
    given = ["--trace", trace, *SMALL, *SHORT, "--write-fleet", tmp_path / "fleet.toml", *flags.split()]
    assert main.run(["plan", *map(str, given)]) == status
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "fleet.toml").exists()


def test_a_program_plans_for_the_busiest_hour_in_silence(tmp_path, capsys):
    sessions = [session(f"s{start_s}", [9000, 9500], start_s=start_s, gap_s=5) for start_s in (0, 100, 5000)]
    bought = api.plan(
        api.load_trace(trace_file(tmp_path, *sessions)),
        hardware="h20",
        gpu_hour_price=2,
        model_path="Qwen/Qwen3-8B",
        write_fleet=tmp_path / "fleet.toml",
        screen_turns=100,
        confirm_turns=100,
        seeds=2,
    )

    (offer,) = bought.offers
    assert (bought.demand.turns_per_hour, offer.gpus, offer.cost.month, offer.cost.user_month) == (4, 1, 1460, None)
    assert load_fleet(tmp_path / "fleet.toml").hosts[0].worker_counts == (0, 0, 1)
    assert capsys.readouterr() == ("", "")
