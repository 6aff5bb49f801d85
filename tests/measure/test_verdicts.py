"""What counts as on target: only whole turns, and by the same measure on any server."""

import json

import msgspec
import pytest
from support.mocks import event, fixed, playing, recorder, scripted, streaming
from support.traces import session, trace_file, trace_of

from warmturn.api import simulate
from warmturn.cli.main import run
from warmturn.measure.exchange import Exchange
from warmturn.measure.settings import LoadSettings
from warmturn.measure.workload import live_load, prepare_workload
from warmturn.wire.apis import COMPLETIONS, GENERATE

CHAT = "/v1/chat/completions"


def whole_answer(delay_s=0.0):
    async def script(body, headers):
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        ending = event(token_ids=[1] * body["max_tokens"], finish_reason="length", usage=usage)
        async for content in playing(delay_s, ending)(body, headers):
            yield content

    return streaming(script)


def server_with_card(host, delay_s=0.0, **card):
    routes = {"/v1/models": fixed({"data": [{"id": "m"} | card]}), "/v1/completions": whole_answer(delay_s)}
    return ["--router-url", host.mock(routes).url]


@pytest.mark.parametrize(
    ("prompt_tokens", "output_tokens", "attainment"), [(1000, 100, 1), (1000, 99, 0), (999, 100, 0), (1001, 100, 1)]
)
def test_a_turn_that_is_one_token_short_is_not_on_target(
    host, replay, tmp_path, capsys, prompt_tokens, output_tokens, attainment
):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
    server = scripted(host, playing(event(text="a", finish_reason="length", usage=usage)))
    summary = replay(trace_file(tmp_path, session("s", [1000], output=100)), *server, "--slo-ttft-s", 100).summary
    assert (summary["attainment"], summary["cut_short"]) == (attainment, 1 - attainment)
    assert (summary["goodput_rps"] > 0, summary["sustained"]) == (bool(attainment), bool(attainment))
    assert ("1 of 1 turns were cut short" in capsys.readouterr().out) == (not attainment)


@pytest.mark.parametrize(("prompt_tokens", "attainment"), [(990, 1), (512, 0)])
def test_a_chat_prompt_may_be_a_little_off_but_not_truncated(host, replay, tmp_path, prompt_tokens, attainment):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 8}
    server = scripted(host, playing(event(delta={"content": "a"}, finish_reason="length", usage=usage)), CHAT)
    flags = [*server, "--prompt-format", "chat", "--slo-ttft-s", 100]
    assert replay(trace_file(tmp_path, session("s", [1000])), *flags).summary["attainment"] == attainment


@pytest.mark.parametrize(("factor", "attainment"), [(100, 1), (0.001, 0)])
def test_the_same_answers_get_the_same_verdict_whatever_the_server_calls_itself(
    host, replay, tmp_path, factor, attainment
):
    trace = trace_file(tmp_path, session("s", [8000]))
    flags = ["--slo-ttft-s", 0, "--slo-ttft-prefill-factor", factor]
    ours = replay(trace, "--router-url", host.timed_worker().url).summary["workers"][0]["profile"]
    cards = [{"warmturn": ours}, {"owned_by": "vllm"}, {"owned_by": "sglang"}, {"owned_by": "other"}]
    results = [replay(trace, *server_with_card(host, 0.02, **card), *flags) for card in cards]
    assert [each.summary["attainment"] for each in results] == [attainment] * 4
    assert len({each.records["s1"]["ideal_prefill_s"] for each in results}) == 1


@pytest.mark.parametrize(
    "named",
    [{}, {"hardware": "h20"}, {"model_path": "Qwen/Qwen3-8B"}, {"model_path": "Qwen/Qwen3-8B", "hardware": "h200"}],
)
def test_a_replay_has_the_ideal_prefill_of_the_simulation_with_the_same_flags(host, replay, tmp_path, named):
    turns = session("s", [3000, 5000])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in named.items()]
    live = replay(trace_file(tmp_path, turns), *recorder(host)[0], *flags).records.values()
    simulated = simulate(trace_of(turns), **named).records
    assert [each["ideal_prefill_s"] for each in live] == [each.ideal_prefill_s for each in simulated]


def test_the_ideal_prefill_can_be_a_cpus_and_an_unknown_model_is_refused(host, replay, tmp_path, capsys):
    flags = [trace_file(tmp_path, session("s", [3000])), *recorder(host)[0]]
    on_gpu, on_cpu = (replay(*flags, *more).records["s1"]["ideal_prefill_s"] for more in ([], ["--device", "cpu"]))
    assert on_cpu > 10 * on_gpu
    assert "ideal prefill (HuggingFaceTB/SmolLM2-135M-Instruct on one CPU core)" in capsys.readouterr().out
    assert replay(*flags, "--model-path", "no/such-model").status == 2


def test_a_fixed_ttft_target_is_stated_with_no_allowance(host, replay, tmp_path, capsys):
    flags = ["--slo-ttft-s", "3", "--slo-ttft-prefill-factor", "0"]
    replay(trace_file(tmp_path, session("s", [3000])), *recorder(host)[0], *flags)
    assert "TTFT within 3 s, TPOT within" in capsys.readouterr().out


def counted(tokens, **choice):
    return {"choices": [choice], "usage": {"completion_tokens": tokens}}


def chunk(**choice):
    return {"choices": [choice]}


def generated(ids, tokens):
    return {"output_ids": ids, "meta_info": {"completion_tokens": tokens}}


FOUR_TOKENS = {"choices": [], "usage": {"completion_tokens": 4}}


@pytest.mark.parametrize(
    "timed_events",
    [
        [(0, chunk(token_ids=[1, 2])), (1, chunk(token_ids=[3])), (2, chunk(token_ids=[4]))],
        [(0, chunk(token_ids=[1])), (3, chunk(token_ids=[2, 3, 4]))],
        [(0, chunk(token_ids=[1])), (0, chunk(token_ids=[2])), (2, chunk(token_ids=[3, 4]))],
        [(0, counted(2, text="a")), (1, counted(3, text="a long one")), (2, counted(4, text="b"))],
        [(0, counted(1, text="a")), (1, counted(2, text="b")), (3, counted(4, text=""))],
        [(0, chunk(text=" the cat")), (1, chunk(text=" sat")), (2, chunk(text=" on")), (9, FOUR_TOKENS)],
        [(0, chunk(text="a")), (3, chunk(text=" the cat sat")), (9, FOUR_TOKENS)],
        [(0, chunk(text=" extraordinarily")), *((step, chunk(text=".")) for step in (1, 2, 3)), (9, FOUR_TOKENS)],
        [(0, generated([1, 2], 2)), (2, generated([1, 2, 3, 4], 4))],
        [(0, generated([1, 2], 2)), (2, generated([3, 4], 4))],
    ],
)
def test_tpot_is_the_pace_of_the_tokens_however_they_are_packed(timed_events):
    api = GENERATE if "meta_info" in timed_events[0][1] else COMPLETIONS
    exchange = Exchange(sent_s=1.0, api=api, is_streamed=True)
    for steps, content in timed_events:
        exchange.take(json.dumps(content).encode(), 2 + 0.065 * steps)
    assert (exchange.output_tokens, exchange.ttft_s, exchange.tpot_s) == (4, 1, pytest.approx(0.065))


def test_in_chat_a_server_is_asked_to_count_each_chunk(host, replay, tmp_path):
    async def script(body, headers):
        is_counting = body.get("stream_options", {}).get("continuous_usage_stats")
        first = event(delta={"content": "a"}, usage={"completion_tokens": 6} if is_counting else None)
        last = event(delta={"content": " and so on"}, finish_reason="length", usage={"completion_tokens": 8})
        async for content in playing(first, 0.2, last)(body, headers):
            yield content

    flags = [*scripted(host, script, CHAT), "--prompt-format", "chat"]
    record = replay(trace_file(tmp_path, session("s", [10])), *flags).records["s1"]
    assert record["tpot_s"] == pytest.approx(record["longest_chunk_gap_s"] / 2)


@pytest.mark.parametrize(("flags", "pause_s", "cut"), [([], 300, 2), (["--max-think-s", 5000], 900, 0)])
def test_a_live_run_says_how_many_pauses_it_cut(host, replay, tmp_path, capsys, flags, pause_s, cut):
    trace = trace_file(tmp_path, session("s", [10, 30, 50], think_s=900))
    result = replay(trace, *recorder(host)[0], "--time-scale", 10**4, *flags)
    first, second, _ = result.records.values()
    paused_s = second["sent_s"] - second["lateness_s"] - first["sent_s"] - first["latency_s"]
    assert (paused_s, result.summary["pauses_cut"]) == (pytest.approx(pause_s / 10**4), cut)

    printed = capsys.readouterr().out
    assert run(["report", str(result.folder), "--output", str(tmp_path / "page.html")]) == 0
    for text in (printed, (tmp_path / "page.html").read_text()):
        assert ("2 cut to 300 s" if cut else "as recorded") in text


@pytest.mark.parametrize(("think_s", "is_same"), [(200, True), (900, False)])
def test_workloads_differ_only_where_a_pause_was_cut(think_s, is_same):
    trace = trace_of(session("s", [10, 30], think_s=think_s))
    loads = [LoadSettings(), LoadSettings(max_think_s=1000), live_load(trace, LoadSettings())]
    whole, uncut, live = (prepare_workload(trace, load).fingerprint for load in loads)
    assert whole == uncut
    assert (whole == live) == is_same


def test_turns_past_the_context_are_missed_unless_they_are_left_out(host, replay, tmp_path, capsys):
    *growing, compacted = session("a", [100, 9000, 9100, 200])
    compacted = msgspec.structs.replace(compacted, continues=False)
    trace = trace_file(tmp_path, [*growing, compacted], session("b", [9000]))
    flags = [trace, "--router-url", host.timed_worker().url, "--slo-ttft-s", 100, "--slo-tpot-ms", 1000]
    whole = replay(*flags)
    assert (whole.status, whole.summary["attainment"], whole.summary["left_out"]) == (1, 0.4, 0)

    fitting = replay(*flags, "--leave-out-too-long")
    assert (fitting.status, fitting.summary["attainment"], fitting.summary["left_out"]) == (0, 1, 3)
    assert list(fitting.records) == ["a1", "a4"]
    assert "3 of the trace's turns, as longer than the context" in capsys.readouterr().out
    assert replay(*flags, "--leave-out-too-long", "--length-scale", 0.5).summary["left_out"] == 0


def test_leaving_out_needs_a_context_and_a_turn_that_fits_it(host, replay, tmp_path, capsys):
    flags = [trace_file(tmp_path, session("s", [100])), "--leave-out-too-long"]
    assert replay(*flags, *server_with_card(host, max_model_len=108)).summary["requests"] == 1
    assert replay(*flags, *server_with_card(host, max_model_len=107)).status == 2
    assert "every turn is longer than the context of 107" in capsys.readouterr().err
    assert replay(*flags, *server_with_card(host)).status == 2
    assert "does not state one" in capsys.readouterr().err


def test_what_stays_keeps_its_pauses_and_its_family():
    turns = session("a", [900, 50, 900, 60], think_s=7, gap_s=10)
    helper = msgspec.structs.replace(session("helper", [40], start_s=15)[0], after="a1", think_s=1)
    trace = prepare_workload(trace_of(turns, [helper]), LoadSettings(leave_out_too_long=True), 100).trace
    assert [(each.request_id, each.after, each.think_s, each.continues) for each in trace.requests] == [
        ("a2", None, None, False),
        ("a4", "a2", 14, False),
        ("helper1", "a2", 5, False),
    ]
