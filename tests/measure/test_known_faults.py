"""Faults that users have reported in other load generators. Each test names its report."""

import asyncio
import json
import subprocess
import sys
import time

import pytest
from aiohttp import web
from support.mocks import event, playing, recorder, scripted
from support.traces import session, trace_file

from warmturn.measure import replay as replay_module

END = event(finish_reason="length", usage={"completion_tokens": 8})


def write_rows(tmp_path, rows):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "rows.jsonl"


def test_bailian_rows_hold_their_history_and_are_not_stacked(host, replay, tmp_path):
    """aiperf 1392"""
    lengths = [73, 569, 590, 616, 642]
    rows = [
        {"chat_id": turn, "parent_chat_id": turn - 1, "timestamp": 0, "input_length": length, "output_length": 9}
        | {"hash_ids": [*range(length // 16), 100 + turn]}
        for turn, length in enumerate(lengths)
    ]
    server, exchanges = recorder(host)
    replay(write_rows(tmp_path, rows), *server)
    assert [len(body["prompt"]) for body, _ in exchanges] == lengths


def test_answers_travel_as_ids_and_their_reuse_is_reported(host, replay, tmp_path):
    """inference-perf 649"""
    result = replay(trace_file(tmp_path, session("s", [100, 200], output=61)), "--router-url", host.timed_worker().url)
    tokens = result.summary["tokens"]
    assert (tokens["ideal_reused_without_generated"], tokens["reused"], tokens["ideal_reused"]) == (100, 160, 161)
    assert (result.records["s2"]["carried_tokens"], result.summary["turns_without_answer"]) == (61, 0)


def test_a_server_that_returns_no_ids_is_flagged(host, replay, tmp_path, capsys):
    """inference-perf 649, where the ids are not to be had"""
    result = replay(trace_file(tmp_path, session("s", [10, 30])), *scripted(host, playing(event(text="a"), END)))
    assert result.summary["turns_without_answer"] == 1
    assert "--prompt-format chat" in capsys.readouterr().out


def test_nothing_tokenizes(host, tmp_path):
    """inference-perf 648"""
    script = "import sys; from warmturn.cli.main import run; assert run(sys.argv[1:]) == 0; print(*sys.modules)"
    flags = ["--trace", trace_file(tmp_path, session("s", [10])), "--output", tmp_path / "out", *recorder(host)[0]]
    imported = subprocess.check_output([sys.executable, "-c", script, "replay", *flags], text=True).split()
    assert not {"torch", "transformers", "tokenizers", "matplotlib"}.intersection(imported)


def test_a_saturated_client_says_so(host, replay, tmp_path, monkeypatch, capsys):
    """inference-perf 648"""
    pieces = replay_module.PromptTree.pieces
    monkeypatch.setattr(replay_module.PromptTree, "pieces", lambda *given: time.sleep(0.1) or pieces(*given))
    result = replay(trace_file(tmp_path, session("a", [10]), session("b", [10])), *recorder(host)[0])
    assert result.summary["client_fell_behind"]
    assert "the client fell behind" in capsys.readouterr().out


def test_every_length_can_be_hit_exactly(host, replay, tmp_path):
    """inference-perf 490"""
    lengths = [1, 2, 15, 16, 17, 1023, 4097]
    result = replay(trace_file(tmp_path, session("s", lengths, output=3)), "--router-url", host.timed_worker().url)
    assert [record["prompt_tokens"] for record in result.records.values()] == lengths
    assert not result.summary["lengths_drifted"]


@pytest.mark.parametrize("usage", [{"prompt_tokens": 60, "completion_tokens": 8}, {"completion_tokens": 3}])
def test_lengths_that_drift_mark_the_run(host, replay, tmp_path, usage):
    """inference-perf 490, where the server counts otherwise"""
    server = scripted(host, playing(event(text="a", finish_reason="stop", usage=usage)))
    assert replay(trace_file(tmp_path, session("s", [50])), *server).summary["lengths_drifted"]


def test_waiting_for_a_slot_is_in_the_latency_from_the_schedule(host, replay, tmp_path):
    """vllm 54101"""
    trace = trace_file(tmp_path, session("a", [10]), session("b", [10]))
    result = replay(trace, *recorder(host, delay_s=0.2)[0], "--concurrency-limit", 1)
    waited = result.records["b1"]
    assert waited["latency_from_schedule_s"] == waited["lateness_s"] + waited["latency_s"] >= 0.39
    assert result.summary["latency_from_schedule_s"]["max"] == waited["latency_from_schedule_s"]
    assert result.summary["client_fell_behind"]


def test_a_second_run_with_the_same_seed_starts_cold(host, replay, tmp_path):
    """vllm 54227"""
    flags = [trace_file(tmp_path, session("s", [500])), "--router-url", host.timed_worker().url, "--seed", 1]
    assert [replay(*flags).records["s1"]["cached_tokens"] for _ in range(2)] == [0, 0]


def test_tokens_are_counted_from_usage_and_chunk_gaps_have_their_own_name(host, replay, tmp_path):
    """vllm 27485"""
    server = scripted(host, playing(event(text="a"), 0.1, event(text="seven more tokens"), END))
    record = replay(trace_file(tmp_path, session("s", [10])), *server).records["s1"]
    assert record["output_tokens"] == 8
    assert record["tpot_s"] == pytest.approx(record["longest_chunk_gap_s"] / 7)


def test_a_long_prompt_and_an_event_of_megabytes_in_small_pieces(host, replay, tmp_path):
    """vllm 39963"""

    async def echo(body, headers):
        content = event(prompt_token_ids=body["prompt"], token_ids=[len(body["prompt"])], finish_reason="length")
        for start in range(0, len(content), 4096):
            yield content[start : start + 4096]

    record = replay(trace_file(tmp_path, session("s", [500_000], output=1)), *scripted(host, echo)).records["s1"]
    assert (record["error"], record["output_tokens"]) == (None, 1)


def test_full_usage_with_no_text_is_a_failure_with_null_times(host, replay, tmp_path):
    """sglang 9585"""
    result = replay(trace_file(tmp_path, session("s", [10])), *scripted(host, playing(END)))
    assert (result.status, result.records["s1"]["ttft_s"], result.summary["ttft_s"]) == (1, None, None)


@pytest.fixture
def slow_to_warm_up(host):
    """A chat server that notes how many requests were open as each came. Those of one token are slow."""
    arrivals, open_requests = [], set()

    async def answer(request):
        body = await request.json()
        open_requests.add(id(request))
        arrivals.append((body["max_tokens"], len(open_requests)))
        await asyncio.sleep(0.15 if body["max_tokens"] == 1 else 0.01)
        open_requests.remove(id(request))
        return web.json_response({"choices": [{"message": {"content": "a"}, "finish_reason": "length"}]})

    url = host.mock({"/v1/chat/completions": answer}).url
    return ["--router-url", url, "--model", "m", "--prompt-format", "chat", "--concurrency-limit", 1], arrivals


def test_the_warm_up_keeps_to_the_limit_and_drains_first(replay, tmp_path, slow_to_warm_up):
    """sglang pull request 39398"""
    flags, arrivals = slow_to_warm_up
    result = replay(trace_file(tmp_path, session("a", [10]), session("b", [10])), *flags)
    assert arrivals == [(1, 1)] * 3 + [(8, 1)] * 2
    assert result.summary["requests"] == 2


def test_the_clock_starts_when_the_sender_is_ready(replay, tmp_path, slow_to_warm_up):
    """guidellm 526"""
    started_s = time.monotonic()
    result = replay(trace_file(tmp_path, session("s", [10], start_s=500)), *slow_to_warm_up[0])
    assert result.summary["duration_s"] <= time.monotonic() - started_s - 3 * 0.149


@pytest.mark.parametrize("first", [{"reasoning": "hm"}, {"reasoning_content": "hm"}, {"tool_calls": [{"index": 0}]}])
def test_any_generated_delta_starts_the_clock(host, replay, tmp_path, first):
    """guidellm 737"""
    role, content = event(delta={"role": "assistant", "content": ""}), event(delta={"content": "a"})
    server = scripted(host, playing(role, 0.03, event(delta=first), 0.05, content, END), "/v1/chat/completions")
    record = replay(trace_file(tmp_path, session("s", [10])), *server, "--prompt-format", "chat").records["s1"]
    assert 0.025 < record["ttft_s"] < record["time_to_content_s"]


def test_mooncake_rows_are_not_one_conversation(host, replay, tmp_path):
    """guidellm 1113"""
    all_open = asyncio.Barrier(20)

    async def answer_once_all_have_come(body, headers):
        await all_open.wait()
        yield event(token_ids=[1], finish_reason="length")

    rows = [{"timestamp": 0, "input_length": 600 + n, "output_length": 1, "hash_ids": [0, n]} for n in range(1, 21)]
    result = replay(write_rows(tmp_path, rows), *scripted(host, answer_once_all_have_come), "--timeout-s", 20)
    assert (result.status, result.summary["sessions"]) == (0, 20)
