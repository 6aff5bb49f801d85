"""Replaying in agents' APIs, with their clients' habits."""

import json
import shutil

import msgspec
import pytest
from support.scripted import Fault, ScriptedWorker, scripted_fleet
from support.traces import session, trace_file

from warmturn.cli.main import run
from warmturn.measure.stored import load_run
from warmturn.report.runs import group_runs

TEXT_FORMATS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
HABITS = ["moving-marks", "side-calls", "title-call", "shared-ids"]
# They show what a word and a message cost.
SMALL_REQUESTS = 3


def as_long_as_asked(turn):
    return " the" * (turn.body.get("max_tokens") or turn.body["max_output_tokens"])


def worker_and_flags(host, prompt_format="chat", engine="vllm", script=as_long_as_asked, **attributes):
    worker = ScriptedWorker(host, engine, script=script, **attributes)
    return worker, ["--router-url", worker.url, "--prompt-format", prompt_format]


def family(name):
    """A session, its sub-agent, and that one's sub-agent."""
    child = [msgspec.structs.replace(session(f"{name}-child", [210])[0], after=f"{name}1", think_s=0.0)]
    grandchild = [msgspec.structs.replace(session(f"{name}-grand", [220])[0], after=f"{name}-child1", think_s=0.0)]
    return session(name, [200]) + child + grandchild


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("prompt_format", TEXT_FORMATS)
def test_each_api_gets_the_lengths_and_gives_its_usage(host, replay, tmp_path, prompt_format, engine, stream):
    worker, flags = worker_and_flags(host, prompt_format, engine)
    result = replay(trace_file(tmp_path, session("s", [400, 700, 1000], output=20)), *flags, stream)
    records = list(result.records.values())
    assert {turn.path for turn in worker.turns} == {TEXT_FORMATS[prompt_format]}
    assert [each["prompt_tokens"] for each in records] == pytest.approx([400, 700, 1000], abs=3)
    assert [each["cached_tokens"] for each in records] == pytest.approx([0, 392, 692], abs=10)
    assert [(each["output_tokens"], each["carried_tokens"]) for each in records] == [(20, None), (20, 20), (20, 20)]
    assert {each["ttft_s"] is not None for each in records} == {stream == "--stream"}
    assert load_run(result.folder).summary.can_be_ranked


def test_an_event_before_the_prefill_is_no_first_token(host, replay, tmp_path):
    _, flags = worker_and_flags(host, "responses", prefill_s_per_token=0.0002)
    assert replay(trace_file(tmp_path, session("s", [1500])), *flags).records["s1"]["ttft_s"] >= 0.29


@pytest.mark.parametrize("fault", [Fault.ERROR_BEFORE_TOKEN, Fault.ERROR_AFTER_TOKEN])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("prompt_format", ["messages", "responses"])
def test_a_failure_within_a_stream_fails_the_turn(host, replay, tmp_path, prompt_format, engine, fault):
    _, flags = worker_and_flags(host, prompt_format, engine, fault_for=lambda turn: turn.body.get("stream") and fault)
    result = replay(trace_file(tmp_path, session("s", [100])), *flags)
    assert (result.status, result.summary["failed"]) == (1, 1)


@pytest.mark.parametrize("prompt_format", ["messages", "responses"])
def test_a_server_that_stops_early_has_cut_the_turn_short(host, replay, tmp_path, prompt_format):
    _, flags = worker_and_flags(host, prompt_format, script=lambda turn: "Done.")
    summary = replay(trace_file(tmp_path, session("s", [100])), *flags).summary
    assert (summary["cut_short"], summary["attainment"]) == (1, 0)


@pytest.mark.parametrize("prompt_format", ["chat", "messages"])
def test_the_mark_moves_and_its_block_comes_back_as_a_string(host, replay, tmp_path, prompt_format):
    worker, flags = worker_and_flags(host, prompt_format)
    replay(trace_file(tmp_path, session("s", [100, 200])), *flags, "--habit", "moving-marks")
    first, second = (turn.body["messages"] for turn in worker.turns[SMALL_REQUESTS:])
    [marked] = first[0]["content"]
    assert second[0]["content"] == marked["text"]
    assert marked["cache_control"] == second[-1]["content"][0]["cache_control"] == {"type": "ephemeral"}
    assert json.dumps(second).count("cache_control") == 1


def test_the_built_in_worker_reads_a_marked_block_as_its_text(host, replay, checkpoint, tmp_path):
    from support.checkpoints import VOCAB_SIZE, save_tokenizer

    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    # Past the bytes and the end mark, every id needs a text, or a random answer may be empty.
    words = [f"[{token}]" for token in range(257, VOCAB_SIZE)]
    save_tokenizer(folder, words, "{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}")
    worker = host.worker(model_path=str(folder), device="cpu", kv_cache_bytes="16MiB")
    flags = ["--router-url", worker.url, "--prompt-format", "chat", "--habit", "moving-marks"]
    records = replay(trace_file(tmp_path, session("s", [200, 300])), *flags).records
    assert [record["error"] for record in records.values()] == [None, None]
    assert records["s2"]["cached_tokens"] >= 176


def test_side_calls_go_under_the_sessions_id_and_are_no_turns(host, replay, tmp_path):
    worker, flags = worker_and_flags(host)
    trace = trace_file(tmp_path, session("s", [4000, 4400, 4800], output=200))
    result = replay(trace, *flags, "--habit", "side-calls", "--length-scale", 0.5)
    sent = worker.turns[SMALL_REQUESTS:]
    side_calls = [turn for turn in sent if turn.prompt_tokens < 1000]
    assert [turn.prompt_tokens for turn in side_calls] == pytest.approx([750, 750], abs=3)
    assert [turn.cached_tokens for turn in side_calls] == [0, 0]
    assert len({turn.headers["x-smg-routing-key"] for turn in sent}) == 1
    summary = result.summary
    assert (summary["requests"], summary["side_calls"], summary["side_calls_failed"]) == (3, 2, 0)
    assert (summary["tokens"]["input"], summary["tokens"]["output"]) == (6600, 300)


def test_no_turn_waits_for_a_side_call(host, replay, tmp_path):
    def script(turn):
        return " the" * 400 if turn.prompt_tokens == pytest.approx(1500, abs=5) else as_long_as_asked(turn)

    running = []
    worker, flags = worker_and_flags(host, script=script, token_s=0.002)
    worker.fault_for = lambda turn: running.append(worker.running)
    trace = trace_file(tmp_path, session("s", [2000, 2100], output=2, think_s=0.1))
    replay(trace, *flags, "--habit", "side-calls", "--concurrency-limit", 1)
    assert running[SMALL_REQUESTS:] == [0, 0, 1]


@pytest.mark.parametrize("way", ["refused", "cut short"])
def test_a_server_that_sheds_side_calls_is_not_ranked(host, replay, tmp_path, capsys, way):
    def is_side_call(turn):
        return 1000 < turn.prompt_tokens < 1900

    worker, flags = worker_and_flags(host, script=lambda turn: "No." if is_side_call(turn) else as_long_as_asked(turn))
    worker.fault_for = lambda turn: 429 if way == "refused" and is_side_call(turn) else None
    result = replay(trace_file(tmp_path, session("s", [2000, 2100])), *flags, "--habit", "side-calls")
    summary = load_run(result.folder).summary
    assert (summary.failed, summary.side_calls, summary.side_calls_failed, summary.can_be_ranked) == (0, 1, 1, False)
    assert "1 of 1 side calls failed" in capsys.readouterr().out


def test_a_title_call_comes_first_in_each_session_but_not_in_a_sub_agent(host, replay, tmp_path):
    worker, flags = worker_and_flags(host)
    child = msgspec.structs.replace(session("child", [1200])[0], after="a1", think_s=0.0)
    trace = trace_file(tmp_path, [*session("a", [1000]), child], session("b", [1100], start_s=0.3))
    assert replay(trace, *flags, "--habit", "title-call").summary["side_calls"] == 2
    by_key = {}
    for turn in worker.turns[SMALL_REQUESTS:]:
        by_key.setdefault(turn.headers["x-smg-routing-key"].partition("/")[2], []).append(turn)
    lengths = {name: [round(turn.prompt_tokens, -2) for turn in turns] for name, turns in by_key.items()}
    assert lengths == {"a": [600, 1000], "child": [1200], "b": [600, 1100]}
    assert 500 < by_key["b"][0].cached_tokens < 550, "titles share their instruction"


@pytest.mark.parametrize(
    ("client", "names", "values"),
    [
        (
            "claude-code",
            ["x-claude-code-session-id", "x-claude-code-agent-id"],
            [["a", ""], ["a", "a-child"], ["a", "a-grand"]],
        ),
        (
            "codex",
            ["session-id", "thread-id", "x-codex-parent-thread-id"],
            [["a", "a", ""], ["a", "a-child", "a"], ["a", "a-grand", "a-child"]],
        ),
        ("opencode", ["x-session-id", "x-parent-session-id"], [["a", ""], ["a-child", "a"], ["a-grand", "a-child"]]),
    ],
)
def test_sub_agents_are_named_as_each_client_names_them(host, replay, tmp_path, client, names, values):
    worker, flags = worker_and_flags(host)
    replay(trace_file(tmp_path, family("a")), *flags, "--header-mode", client)
    sent = [turn.headers for turn in worker.turns[SMALL_REQUESTS:]]
    assert [[headers.get(name, "").partition("/")[2] for name in names] for headers in sent] == values
    assert not any("x-smg-routing-key" in headers for headers in sent)


def test_four_sessions_share_an_id(host, replay, tmp_path):
    worker, flags = worker_and_flags(host)
    replay(trace_file(tmp_path, *(session(name, [100, 150]) for name in "abcdef")), *flags, "--habit", "shared-ids")
    keys = [turn.headers["x-smg-routing-key"] for turn in worker.turns[SMALL_REQUESTS:]]
    assert sorted(map(keys.count, set(keys))) == [4, 8]


def test_polling_knows_a_sub_agent_by_its_name_in_the_trace(host, replay, tmp_path):
    router = host.router(direct=[host.timed_worker()])
    trace = trace_file(tmp_path, family("a"), session("last", [50], start_s=1.0))
    flags = ["--router-url", router.url, "--header-mode", "claude-code", "--pool-poll-interval-s", 0.05]
    samples = replay(trace, *flags).lines("d-pool-timeseries.jsonl")
    assert {name for sample in samples for name in sample["sessions"]} - {"last"} == {"a", "a-child", "a-grand"}


@pytest.mark.parametrize(
    "flags",
    [
        ["--habit", "moving-marks"],
        ["--habit", "moving-marks", "--prompt-format", "responses"],
        ["--habit", "shared-ids", "--header-mode", "none"],
        ["--habit", "sulking"],
    ],
)
def test_a_habit_that_cannot_apply_is_refused(host, replay, tmp_path, capsys, flags):
    worker = ScriptedWorker(host)
    assert replay(trace_file(tmp_path, session("s", [10])), "--router-url", worker.url, *flags).status == 2
    assert "--habit" in capsys.readouterr().err
    assert not worker.turns


@pytest.mark.parametrize("prompt_format", ["messages", "responses"])
@pytest.mark.parametrize("header_mode", ["codex", "target-worker"])
def test_agents_apis_go_through_our_router(host, replay, tmp_path, prompt_format, header_mode):
    router, _ = scripted_fleet(host, 2, script=as_long_as_asked)
    flags = ["--router-url", router.url, "--prompt-format", prompt_format, "--header-mode", header_mode]
    records = replay(trace_file(tmp_path, session("s", [400, 700])), *flags, "--habit", "side-calls").records
    assert records["s2"]["worker"] == records["s1"]["worker"]
    assert records["s2"]["cached_tokens"] >= 384


def test_no_habit_costs_reuse_on_timed_workers(host, tmp_path):
    router = host.router(direct=[host.timed_worker() for _ in range(3)], policy="cost")
    trace = trace_file(tmp_path, *(session(name, [2000, 2200, 2400, 2600], think_s=0.02) for name in "abcdefgh"))
    runs = []
    for habits in ([], *([habit] for habit in HABITS), HABITS):
        output = tmp_path / f"{len(runs)}.jsonl"
        flags = ["--router-url", router.url, "--prompt-format", "chat", *(f"--habit={habit}" for habit in habits)]
        assert run(["replay", "--trace", str(trace), "--output", str(output), *flags]) == 0
        runs.append(load_run(output))
    assert all(each.summary.can_be_ranked for each in runs)
    shares = [each.summary.tokens.reused / each.summary.tokens.input_counted for each in runs]
    assert shares == pytest.approx([6600 / 9200] * len(runs), abs=0.01)
    assert len(group_runs(runs)) == len(runs), "runs with other habits had other loads"
