"""The main job, as real processes."""

import json
import os

import pytest
from support.processes import run
from support.traces import session, trace_file

from warmturn.common.errors import UsageError
from warmturn.cost.cards import bundled_cards
from warmturn.cost.configs import find_config
from warmturn.cost.estimate import Estimate, ServerConfig
from warmturn.cost.hardware import achieved, cpu
from warmturn.jobs.live.scaling import fit_to_workers
from warmturn.measure.settings import LoadSettings
from warmturn.routing.config import Mechanism
from warmturn.trace.agents import make_agent_trace
from warmturn.trace.load import load_trace
from warmturn.trace.settings import AgentTraceSettings
from warmturn.worker.settings import DEFAULT_MODEL


def results(root):
    (folder,) = root.iterdir()
    return folder, {
        path.parent.name: (
            [json.loads(line) for line in path.read_text().splitlines()],
            json.loads(path.with_name("metrics.jsonl.summary.json").read_text()),
            json.loads(path.with_name("workers.json").read_text()),
        )
        for path in folder.glob("*/metrics.jsonl")
    }


def assert_nothing_pinned(states):
    for pages in (state["pages"] for state in states.values()):
        assert (pages["pinned"], pages["free"] + pages["cached"]) == (0, pages["total"])


def test_all_three_mechanisms_and_cost_on_direct_workers_get_the_same_requests_and_cold_caches(tmp_path):
    done = run("benchmark-live", "--engine", "timed", "--length-scale", 0.03, "--time-scale", 2000, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    folder, runs = results(tmp_path / "outputs" / "live")

    assert set(runs) == {*Mechanism, "cost-direct"}
    sent = [
        sorted((each["request_id"], each["prompt_tokens"], each["output_tokens"]) for each in run[0])
        for run in runs.values()
    ]
    assert sent[0] == sent[1] == sent[2] == sent[3]
    assert len(sent[0]) == len(load_trace(folder / "sample.jsonl").requests) >= 60
    for records, summary, states in runs.values():
        assert min(records, key=lambda each: each["sent_s"])["cached_tokens"] == 0
        assert (summary["failed"], summary["simulated"], len(states)) == (0, True, 2)
        assert summary["tokens"]["moved_bytes"] == sum(sum(each["pulled_bytes"].values()) for each in states.values())
        assert_nothing_pinned(states)
    routes = {name: set(summary["routes"]) for name, (_, summary, _) in runs.items()}
    assert {"direct"} <= routes.pop("cost-direct") <= {"direct", "move"}
    assert set(runs["cost-direct"][2]) == {"direct-0", "direct-1"}
    assert routes == {"pd-disaggregation": {"prefill"}, "pd-colo": {"direct"}, "kvcache-centric": {"prefill", "direct"}}
    for text in (done.stdout, (folder / "report.html").read_text()):
        assert all(words in text for words in ("simulated speeds", "length scale 0.03", "TTFT of later turns"))


def test_a_threshold_is_scaled_with_lengths_that_the_user_did_not_scale(tmp_path):
    trace = trace_file(tmp_path, session("a", [40_000, 41_000, 45_000]))
    flags = ["--engine", "timed", "--mechanism", "kvcache-centric", "--kvcache-direct-max-uncached-tokens", 2048]
    done = run("benchmark-live", "--trace", trace, "--use-trace-as-sample", "--output-root", tmp_path / "runs", *flags)
    assert done.returncode == 0, done.stderr
    ((records, summary, _),) = results(tmp_path / "runs")[1].values()
    assert summary["settings"]["length_scale"] < 0.25
    assert [record["route"] for record in records] == ["prefill", "direct", "prefill"]
    assert records[2]["source_worker"] == "decode-0"


def test_the_real_model_on_separate_cores(tmp_path):
    trace = trace_file(tmp_path, session("a", [150, 170, 300]), session("b", [90, 110]), has_common_clock=False)
    flags = ["--mechanism", "pd-with-d-append", "--kvcache-direct-max-uncached-tokens", 40, "--device", "cpu"]
    done = run("benchmark-live", "--trace", trace, "--use-trace-as-sample", "--output-root", tmp_path / "runs", *flags)
    assert done.returncode == 0, done.stderr
    ((_, summary, states),) = results(tmp_path / "runs")[1].values()

    assert (summary["routes"], summary["transports"], summary["simulated"]) == (
        {"prefill": 3, "direct": 2},
        ["shm"],
        False,
    )
    assert (
        summary["tokens"]["moved_bytes"]
        == summary["tokens"]["moved"] * states["decode-0"]["profile"]["kv_bytes_per_token"]
        > 0
    )
    assert len({state["profile"]["placement"] for state in states.values()}) == min(2, len(os.sched_getaffinity(0)))
    assert summary["settings"]["ideal_prefill_of"] == f"{DEFAULT_MODEL} on one CPU core"
    assert_nothing_pinned(states)


def test_with_keys_every_mechanism_runs_without_the_same_long_turns_and_pauses(tmp_path):
    trace = trace_file(tmp_path, session("a", [100, 200, 9000], think_s=900), session("b", [9000]))
    keys = {f"WARMTURN_{name}": f"secret-{name}" for name in ("API_KEY", "ADMIN_KEY", "WORKER_API_KEY")}
    flags = ["--engine", "timed", "--direct-workers", 1, "--time-scale", 3000, "--pool-poll-interval-s", 1]
    flags += ["--trace", trace, "--use-trace-as-sample", "--leave-out-too-long", "--output-root", tmp_path / "runs"]
    done = run("benchmark-live", *flags, env=os.environ | keys)
    assert done.returncode == 0, done.stderr

    folder, runs = results(tmp_path / "runs")
    assert (len(runs), len(load_trace(folder / "sample.jsonl").requests)) == (2, 2)
    for records, summary, states in runs.values():
        assert [each["prompt_tokens"] for each in records] == [100, 200]
        assert (summary["left_out"], summary["pauses_cut"], list(states)) == (2, 1, ["direct-0"])
        assert_nothing_pinned(states)
    for text in (done.stdout, (folder / "report.html").read_text()):
        assert "1 cut to 300 s" in text
        assert "as longer than the context" in text
    assert not any("secret-" in file.read_text() for file in folder.rglob("*") if file.is_file())


def test_direct_workers_alone_leave_out_disaggregation_and_failed_requests_exit_with_1(tmp_path):
    trace = trace_file(tmp_path, session("a", [100], output=5000))
    flags = ["--engine", "timed", "--direct-workers", 1, "--request-timeout-s", 0.2, "--length-scale", 1]
    done = run("benchmark-live", "--trace", trace, "--output-root", tmp_path / "runs", *flags)
    assert done.returncode == 1
    assert "Left out: pd-disaggregation needs a prefill worker" in done.stderr
    runs = results(tmp_path / "runs")[1]
    assert {name: records[0]["error"] for name, (records, _, _) in runs.items()} == dict.fromkeys(
        ("pd-colo", "kvcache-centric"), "timed out"
    )
    for _, _, states in runs.values():
        assert_nothing_pinned(states)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--model-path", "no/such-model"], 2, "failed to start: no/such-model is neither a folder"),
        (["--extra-server-args=--max-step-tokens '0'"], 2, "failed to start: --max-step-tokens must be"),
        (["--timeout-s", 0.01], 1, "was not ready after 0.01 s"),
        (["--length-scale", 1], 2, "the workers take 8192"),
    ],
)
def test_a_run_that_cannot_start_says_why(tmp_path, flags, status, cause):
    done = run("benchmark-live", "--engine", "timed", "--output-root", tmp_path, *flags)
    assert done.returncode == status
    assert cause in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_a_worker_that_crashes_at_start_shows_its_logs_tail(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemError('the driver is on fire')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    done = run("benchmark-live", "--output-root", tmp_path / "runs", env=environment)
    assert done.returncode == 1
    assert "failed to start (exit status 1). The end of" in done.stderr
    assert done.stderr.endswith("SystemError: the driver is on fire\n")


def profile_of(model, hardware):
    estimate = Estimate.of(find_config(model), model, hardware, ServerConfig())
    return estimate.model.context_tokens, estimate.step_times()


def test_scales_follow_the_hardware_and_the_context_unless_given():
    sample = make_agent_trace(AgentTraceSettings(session_count=8))
    longest = max(request.input_length + request.output_length for request in sample.requests)
    (started, slow), (_, fast) = (
        fit_to_workers(sample, LoadSettings(), *profile, worker_count=2)
        for profile in (
            profile_of(DEFAULT_MODEL, cpu(1)),
            profile_of("Qwen/Qwen3-8B", achieved(bundled_cards()["h100"])),
        )
    )
    assert slow.length_scale < fast.length_scale <= 40960 / longest
    assert slow.time_scale > 1
    assert len({family[0].arrival_s for family in started.families()}) == 8

    given = LoadSettings(length_scale=0.002, time_scale=3)
    assert fit_to_workers(sample, given, *profile_of(DEFAULT_MODEL, cpu(1)), 2)[1] == given
    with pytest.raises(UsageError, match="sample less"):
        fit_to_workers(
            make_agent_trace(AgentTraceSettings(session_count=400)),
            LoadSettings(),
            *profile_of(DEFAULT_MODEL, cpu(1)),
            2,
        )
