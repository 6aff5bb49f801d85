import json
import stat

import pytest
from support.processes import run, succeed
from support.traces import session, trace_file

from warmturn.cli import main
from warmturn.sim import search

MODEL = "Qwen/Qwen3-8B"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    # The full working day has a test of its own.
    monkeypatch.setattr(search, "_DAY_RUNS", 1)
    sessions = [
        session(name, range(8000 * size, 8000 * size + 4000, 500), 100, think_s=3) for size, name in enumerate("abc", 1)
    ]
    trace = trace_file(tmp_path, *sessions, has_common_clock=False)

    def ranking_of(*flags, status=0, confirm_turns=50):
        short = ["--screen-turns", 50, "--confirm-turns", confirm_turns, "--output", tmp_path / "plan.json"]
        assert main.run(["plan", *map(str, ["--trace", trace, "--model-path", MODEL, *short, *flags])]) == status
        return json.loads((tmp_path / "plan.json").read_text()) if (tmp_path / "plan.json").exists() else None

    return ranking_of


def test_every_mechanism_and_policy_is_ranked_and_the_winner_can_be_launched(plan, tmp_path, capsys):
    fleet = tmp_path / "fleet.toml"
    ranking = plan("--gpu-budget", 2, "--seeds", 2, "--write-fleet", fleet)
    printed, candidates = capsys.readouterr().out, ranking["candidates"]

    assert len({each["mechanism"] for each in candidates}) == 3
    assert len({each["policy"] for each in candidates}) == 8
    rates = [each["sessions_per_hour"] for each in candidates]
    assert rates == sorted(rates, reverse=True)
    assert (len(candidates[0]["by_seed"]), ranking["format_version"], ranking["simulated"]) == (2, 1, True)
    assert all(each["ties_with_winner"] for each in candidates[1:] if 1.05 * each["sessions_per_hour"] >= rates[0])
    assert candidates[0]["policy"] != "default"
    assert all(words in printed for words in ("Simulated plan", "Attainment against load", "binds", "latency"))
    assert "<svg" in (tmp_path / "plan.html").read_text()
    succeed("print-launch", "--fleet", fleet)
    assert capsys.readouterr().out.strip() in printed


def test_the_rate_that_is_found_is_sustained_and_a_higher_one_is_not(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_DAY_RUNS", 3)
    layout = ["--direct-workers", 2, "--mechanism", "pd-colo", "--policy", "sticky", "--hardware", "h20"]
    ranking = plan(*layout, "--seeds", 1, "--jobs", 1, confirm_turns=100)
    winner, settings = ranking["candidates"][0], ranking["settings"]
    # The rate is a step under one that passed. In so short a run, any other rate is another sample of turns.
    passed = min(
        (each for each in winner["day_trials"] if each["sessions_per_hour"] > winner["sessions_per_hour"] * 1.03),
        key=lambda each: each["sessions_per_hour"],
    )

    def attainment(share):
        load = [
            "--session-rate",
            share * passed["sessions_per_hour"],
            "--steady-s",
            settings["steady_s"],
            "--warm-up-s",
            settings["warm_up_s"],
        ]
        succeed(
            "simulate",
            "--trace",
            settings["trace"],
            "--model-path",
            MODEL,
            *layout,
            *load,
            "--output",
            tmp_path / "run",
        )
        return json.loads((tmp_path / "run.summary.json").read_text())["attainment"]

    assert attainment(1) > 0.9 > attainment(1.4)
    stricter = plan(*layout, "--seeds", 1, "--attainment", 0.995, confirm_turns=100)
    assert stricter["candidates"][0]["sessions_per_hour"] < 0.95 * winner["sessions_per_hour"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--direct-workers", 1, "--kv-cache-bytes", "5GB"], "memory"),
        (["--direct-workers", 1, "--hardware", "h20"], "prefill"),
        (["--direct-workers", 1, "--slo-tpot-ms", 9, "--length-scale", 0.05], "decode"),
        (["--prefill-workers", 1, "--mechanism", "pd-disagg", "--link-gb-per-s", 2], "link"),
    ],
)
def test_what_binds_is_named(plan, flags, cause):
    assert plan(*flags, "--no-gate", "--policy", "cost", "--seeds", 1, "--jobs", 1)["candidates"][0]["binds"] == cause


def test_the_gate_is_named_with_its_bound_and_the_planned_fleet_has_it_or_not_as_planned(plan, tmp_path, capsys):
    fleet = tmp_path / "fleet.toml"
    flags = ["--direct-workers", 1, "--kv-cache-bytes", "5GB", "--policy", "cost", "--seeds", 1, "--write-fleet", fleet]

    def launch_commands():
        capsys.readouterr()
        succeed("print-launch", "--fleet", fleet)
        return capsys.readouterr().out

    winner = plan(*flags, "--jobs", 1)["candidates"][0]
    assert winner["gate_bound"] in ("cache", "device")
    printed = capsys.readouterr().out
    assert f"gate ({winner['gate_bound']})" in printed
    assert "the gate holds sessions back" in printed
    assert all(
        trial["sessions_per_hour"] > winner["sessions_per_hour"]
        for trial in winner["day_trials"]
        if trial["waited_share"] > 0.05
    )
    assert "--no-gate" not in launch_commands()

    winner = plan(*flags, "--jobs", 1, "--no-gate")["candidates"][0]
    assert winner["gate_bound"] is None
    assert "--no-gate" in capsys.readouterr().out
    assert "--no-gate" in launch_commands()
    succeed("simulate", "--fleet", fleet, "--trace", tmp_path / "trace.jsonl", "--output", tmp_path / "run")
    assert json.loads((tmp_path / "run.summary.json").read_text())["settings"]["gate"] is False


def test_plan_takes_no_closed_loop(plan, capsys):
    plan("--agents", 4, "--steady-s", 60, status=2)
    assert "sets the load of one run" in capsys.readouterr().err


def test_an_engine_gets_its_own_commands_tp_sizes_and_routes(plan, capsys):
    candidates = plan("--engine", "sglang", "--gpu-budget", 2, "--policy", "cost", "--seeds", 1, "--jobs", 1)[
        "candidates"
    ]
    assert "sglang.launch_server" in capsys.readouterr().out
    assert 2 in {each["direct_tp_size"] for each in candidates}
    assert not any(each["mechanism"] == "kvcache-centric" and not each["prefill_workers"] for each in candidates)


def test_targets_that_nothing_meets_are_said_to_be_so(plan, capsys):
    plan("--direct-workers", 1, "--policy", "cost", "--slo-tpot-ms", 0.1, "--jobs", 1, status=1)
    assert "No layout meets the targets" in capsys.readouterr().out


def test_a_tp_size_that_is_given_stays_and_one_worker_is_ranked_once(plan):
    fixed = ["--engine", "vllm", "--seeds", 1, "--jobs", 1, "--policy", "cost"]
    split = plan(*fixed, "--mechanism", "pd-disagg", "--prefill-tp-size", 2, "--decode-tp-size", 1, "--gpu-budget", 4)
    assert {(each["prefill_tp_size"], each["decode_tp_size"]) for each in split["candidates"]} == {(2, 1)}
    for flags in (["--gpu-budget", 1], ["--gpu-budget", 2, "--direct-tp-size", 2, "--mechanism", "pd-colo"]):
        assert [each["direct_workers"] for each in plan(*fixed[:-2], *flags)["candidates"]] == [1]


def test_the_advice_for_a_live_check_has_the_whole_load_and_the_targets(plan, capsys):
    plan("--direct-workers", 1, "--seeds", 1, "--jobs", 1, "--length-scale", 0.5, "--seed", 3, "--slo-tpot-ms", 40)
    advice = " ".join(capsys.readouterr().out.split()).partition("`replay`")[2]
    assert all(
        flag in advice
        for flag in ("--hardware h100", "--length-scale 0.5", "--session-rate", "--seed 3", "--slo-tpot-ms 40")
    )


def test_a_key_among_the_servers_arguments_is_neither_stored_nor_logged(tmp_path):
    trace, extra = trace_file(tmp_path, session("a", [100])), "--api-key sk-one sk-two --max-num-seqs 4 --hf-token=sk-3"
    flags = ["--engine", "vllm", f"--extra-server-args={extra}", "--trace", trace, "--output", tmp_path / "run"]
    done = run("simulate", "-v", *flags)
    stored = (tmp_path / "run.summary.json").read_text()
    for text in (stored, done.stderr):
        assert "--api-key *** --max-num-seqs 4 --hf-token ***" in text
        assert not any(key in text for key in ("sk-one", "sk-two", "sk-3"))


ONE = ("--direct-workers", 1, "--mechanism", "pd-colo", "--policy", "sticky", "--seeds", 1, "--jobs", 1)


def test_a_secret_stays_out_of_a_plan_and_makes_its_fleet_file_private(plan, tmp_path, capsys):
    fleet = tmp_path / "fleet.toml"
    fleet.write_text("")
    secrets = ["--engine-command", "env HF_TOKEN=sk-one vllm", "--extra-server-args=--api-key sk-two"]
    plan(*ONE, "--engine", "vllm", *secrets, "--write-fleet", fleet)
    for text in (*capsys.readouterr(), (tmp_path / "plan.json").read_text(), (tmp_path / "plan.html").read_text()):
        assert "sk-one" not in text
        assert "sk-two" not in text
    assert stat.S_IMODE(fleet.stat().st_mode) == 0o600
    assert "sk-two" in fleet.read_text()

    fleet.chmod(0o640)
    plan(*ONE, "--engine", "vllm", "--write-fleet", fleet)
    assert stat.S_IMODE(fleet.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("command", "output", "beside"), [("plan", "mine.json", "mine.html"), ("simulate", "mine", "mine.summary.json")]
)
def test_a_strangers_file_beside_the_output_is_kept(tmp_path, capsys, command, output, beside):
    (tmp_path / beside).write_text("my notes")
    assert main.run([command, "--output", str(tmp_path / output)]) == 2
    assert "warmturn did not write it" in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(beside, "my notes")]


def test_turns_past_the_context_fail_a_plan_unless_they_are_left_out(plan, tmp_path, capsys):
    fleet = tmp_path / "fleet.toml"
    short = [*ONE, "--engine", "vllm", "--extra-server-args=--max-model-len 22000", "--write-fleet", fleet]
    assert plan(*short, status=1) is None
    assert "33.3% are longer than the context of 22000 tokens" in capsys.readouterr().err
    assert not fleet.exists()

    lenient = plan(*short, "--attainment", 0.5)
    assert max(trial["attainment"] for trial in lenient["candidates"][0]["day_trials"]) < 0.68

    ranking = plan(*short, "--leave-out-too-long")
    assert (ranking["left_out"], ranking["skipped_share"]) == (8, 0)
    printed = " ".join(capsys.readouterr().out.split())
    assert "8 turns were left out for every layout" in printed
    assert "--leave-out-too-long" in printed.partition("`replay`")[2]


def test_claude_code_does_not_fit_a_short_context(real_traces, tmp_path, capsys):
    flags = ["--trace", str(real_traces / "claude-code"), "--model-path", MODEL]
    assert main.run(["plan", *flags, "--write-fleet", str(tmp_path / "fleet.toml")]) == 1
    assert "77.1% are longer than the context" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_rate_is_run_for_a_working_day_on_every_seed_with_the_recorded_pauses(tmp_path, capsys):
    sessions = [session(name, range(20_000, 24_000, 1000), 50, think_s=400) for name in "abc"]
    trace = trace_file(tmp_path, *sessions, has_common_clock=False)
    shared = ["--trace", trace, "--model-path", MODEL, *ONE[:6], "--slo-ttft-s", 0.3, "--kv-cache-bytes", "20GB"]

    def planned(*flags):
        short = ["--screen-turns", 100, "--confirm-turns", 200, "--seeds", 2, "--jobs", 1]
        succeed("plan", *shared, *short, "--output", tmp_path / "plan.json", *flags)
        return json.loads((tmp_path / "plan.json").read_text()), " ".join(capsys.readouterr().out.split())

    ranking, printed = planned()
    rate = ranking["candidates"][0]["sessions_per_hour"]
    assert ranking["settings"]["steady_s"] >= 8 * 3600
    assert all(words in printed for words in ("sustains the most", "pauses as recorded", "--max-think-s 400"))
    for seed in (0, 1):
        day = ["--session-rate", rate, "--steady-s", 8 * 3600, "--warm-up-s", ranking["settings"]["warm_up_s"]]
        succeed("simulate", *shared, *day, "--seed", seed, "--output", tmp_path / "day")
        assert json.loads((tmp_path / "day.summary.json").read_text())["attainment"] >= 0.9

    cut, printed = planned("--max-think-s", 100)
    assert cut["candidates"][0]["sessions_per_hour"] > 2 * rate
    assert "9 pauses were cut to 100 s" in printed


def test_a_rate_that_was_run_for_less_than_a_day_is_not_called_sustained(plan, capsys):
    assert plan(*ONE)["settings"]["steady_s"] < 8 * 3600
    printed = " ".join(capsys.readouterr().out.split())
    assert "sustains the most" not in printed
    assert "for a working day, give --confirm-turns" in printed
