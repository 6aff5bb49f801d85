"""Each public format, as published and as people save it again."""

import gzip
import json

import pytest
from support.samples import AZURE, SAMPLES, bailian_row, json_lines, tracelab_row

from warmturn.common import lines
from warmturn.common.errors import UsageError
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace
from warmturn.trace.profile import profile_of


def links(trace):
    fields = ("turn", "arrival_s", "after", "think_s", "continues", "shared_tokens")
    return [tuple(getattr(request, field) for field in fields) for request in trace.requests]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param(
            "Bailian",
            [
                (1, 0, None, None, False, 0),
                (2, 2, "1", 2, True, 32),
                (2, 3, "1", 3, True, 32),
                (1, 4, None, None, False, 0),
                (3, 6, "2", 4, False, 16),
            ],
            id="a branch, a missing parent, ids in another order, and a shrink",
        ),
        pytest.param(
            "Mooncake",
            [
                (1, 0, None, None, False, 0),
                (1, 0.001, None, None, False, 512),
                (1, 0.002, None, None, False, 512),
                (2, 3, "2", 2.999, True, 1024),
            ],
            id="one shared block makes no session",
        ),
        ("Dynamo", [(1, 0, None, None, False, 0), (1, 3, "2", 2, False, 0), (2, 5, "2", 4, True, 16)]),
        ("TraceLab", [(1, 0, None, None, False, 0), (2, 5, "1", 3, True, 100), (3, 10, "2", 3, False, 40)]),
        ("Azure", [(1, 0, None, None, False, 0), (1, 2.5, None, None, False, 0)]),
        ("BurstGPT", [(1, 0, None, None, False, 0), (1, 4, None, None, False, 0), (2, 10, "1", 8, True, 100)]),
    ],
)
def test_turns_pauses_and_sharing(read, name, expected):
    trace = read(SAMPLES[name])
    assert (trace.origin.format, links(trace)) == (name, expected)
    assert trace.origin.missing_parents == (name == "Bailian")
    assert (trace.origin.sessions == "inferred") == (name == "Mooncake")


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_reads_the_same_gzipped_or_from_windows_and_survives_our_own(read, tmp_path, name):
    trace = read(SAMPLES[name])
    assert read(gzip.compress(SAMPLES[name].encode())) == trace
    assert read("\ufeff\r\n" + SAMPLES[name].replace("\n", "\r\n \r\n")) == trace
    assert read(SAMPLES[name].replace("\n", "\r")) == trace
    write_trace(trace, tmp_path / "ours.jsonl.gz")
    assert gzip.decompress((tmp_path / "ours.jsonl.gz").read_bytes()).startswith(b'{"format":"warmturn-trace"')
    assert load_trace(tmp_path / "ours.jsonl.gz") == trace


@pytest.mark.parametrize(
    "content",
    [
        "Azure, coding\n\ntimestamp;context_tokens;Generated Tokens\n16.11.2023 23:59:58,5;4.808;10\n;;\n"
        "17.11.2023 00:00:01;30;8\n",
        '"GeneratedTokens","TIMESTAMP","ContextTokens",\n10,11/16/23 11:59:58.5 PM,"4,808",\n'
        "8.0,11/17/23 12:00:01 AM,30,",
        AZURE.replace("4808", "4.808E+03").replace(",30,", ",3e1,"),
        "\tTIMESTAMP\tContextTokens\tGeneratedTokens\n0\tNov 16, 2023 23:59:58.5\t4808\t10\n"
        "\tTIMESTAMP\tContextTokens\tGeneratedTokens\n1\t2023-11-17T01:00:01+01:00\t30\t8\n",
    ],
)
def test_a_table_as_spreadsheets_save_it(read, content):
    assert read(content) == read(AZURE)


@pytest.mark.parametrize("later", ["2023-11-17 00:00:01 UTC", "2023-11-17 12:00:01 AM", "2023/11/17 0:00:01"])
def test_dates_with_the_year_first(read, later):
    assert read(AZURE.replace("2023-11-17 00:00:01.0000000", later)) == read(AZURE)


def test_sessions_that_a_mooncake_file_names_are_kept(read):
    rows = [{"timestamp": n, "input_length": 100 * n, "output_length": 1, "session_id": 7} for n in (1, 2, 3)]
    assert [request.turn for request in read(json_lines(*rows)).requests] == [1, 2, 3]


@pytest.mark.parametrize("unit", ["word", [7]])
def test_a_log_of_completions_links_prompts_that_grow(read, unit):
    rows = [{"timestamp": n, "event": "request", "prompt": unit * n, "max_output_tokens": 5} for n in (100, 150)]
    first, second = read(json_lines(*rows)).requests
    assert (first.input_length, first.output_length, second.continues, second.shared_tokens) == (100, 5, True, 96)


@pytest.mark.parametrize("logged_as", [json.dumps, lambda response: [{"usage": None}, response, "[DONE]"]])
def test_usage_is_found_however_the_response_was_logged(read, logged_as):
    row = {"timestamp": 1, "messages": ["hi"], "response": logged_as({"usage": {"prompt_tokens": 1300}})}
    assert read(json_lines(row)).requests[0].input_length == 1300


def test_an_attachment_does_not_count_as_the_text_of_its_encoding(read):
    document = {"role": "user", "content": [{"type": "document", "source": {"data": "A" * 10**5}}]}
    assert read(json_lines({"timestamp": 1, "messages": [document]})).requests[0].input_length == 1502


def test_dates_that_could_be_either_way_round_are_read_only_if_it_makes_no_difference(read):
    one_day = AZURE.replace("2023-11-16 23:59:58", "01/02/2023 00:00:00").replace("2023-11-17", "01/02/2023")
    assert [request.arrival_s for request in read(one_day).requests] == [0, 0.5]
    with pytest.raises(UsageError, match="day or month first"):
        read(AZURE.replace("2023-11-16", "01/02/2023").replace("2023-11-17", "02/02/2023"))


def test_another_block_size_is_found_when_it_fits_every_row(read):
    rows = [
        {"timestamp": 0, "input_length": 64 * n + 1, "output_length": 1, "hash_ids": [*range(n), 99]} for n in (3, 9)
    ]
    assert read(json_lines(*rows)).requests[1].shared_tokens == 192


def test_a_parent_may_stand_after_its_child_and_a_loop_ends(read):
    rows = [
        bailian_row(2, 1, 0, [1, 2]),
        bailian_row(1, -1, 0, [1]),
        bailian_row(3, 4, 1, [5]),
        bailian_row(4, 3, 2, [5]),
    ]
    assert [(each.request_id, each.after) for each in read(json_lines(*rows)).requests] == [
        ("1", None),
        ("2", "1"),
        ("4", None),
        ("3", "4"),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLES["Bailian"] + json_lines(bailian_row(1, -1, 9, [1])), "line 6: `chat_id` 1 is used twice"),
        (SAMPLES["Bailian"].replace('"timestamp": 3.5', '"timestamp": "soon"'), r"line 3: .*\$.timestamp"),
        (SAMPLES["Mooncake"].replace("[0, 2, 902]", "[0]"), "line 3: `hash_ids` has 1 ids, .* need 3"),
        (SAMPLES["Mooncake"][:-9], "line 4: Input data was truncated"),
        (SAMPLES["Dynamo"].replace("v1", "v2"), r"line 1: .*schema"),
        (json_lines(tracelab_row(10, 9, 0) | {"timing_events": []}), "line 1: `timing_events` has no timestamp"),
        (AZURE.replace("2023-11-17 00:00:01.0000000", "00:01.0"), "line 3: `TIMESTAMP` is '00:01.0'"),
        (AZURE.replace("2023-11-16 23:59:58.5000000", "45246.99"), "line 2: `TIMESTAMP`"),
        (AZURE.replace("4808", "4,808"), "line 2: the row has 4 fields"),
        (AZURE.replace(",30,", ",3.5,"), "line 3: `ContextTokens` is '3.5'"),
        (AZURE.replace(",30,", ",3.05E+01,"), "line 3: `ContextTokens` is '3.05E"),
        (AZURE.replace(",30,8", ",30"), "line 3: `GeneratedTokens` is ''"),
        (AZURE.replace("GeneratedTokens", "Other"), "line 1: .*`GeneratedTokens` column"),
        ('Timestamp,Request tokens,Response tokens\n"1,234",5,5', "line 2: .*decimals or thousands"),
        ("Timestamp;Request tokens;Response tokens\n995;5;5\n1.445;5;5", "line 3: .*decimals or thousands"),
        (AZURE.replace("2023-11-", "23/11/"), "or year first"),
        ('{"block_size": 64, "requests": [{"t": 0, "in": 200, "out": 1, "hash_ids": []}]}', "`hash_ids` does not have"),
        ('{"block_size": 64, "requests": [], "hash_id_scope": "team"}', "hash_id_scope"),
        (json_lines({"timestamp": 1, "body": {"model": "m"}}), "has no requests: its 1 rows"),
        (json_lines({"messages": ["hi"]}), "line 1: .*`timestamp`"),
        (json_lines({"some": "thing"}), "line 1: neither"),
        pytest.param(gzip.compress(AZURE.encode())[:-9], "damaged compressed file", id="cut gzip"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_line_and_field(read, content, cause):
    with pytest.raises(UsageError, match=f"trace.*{cause}") as failure:
        read(content)
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_BLANK_LINES_IN_A_ROW", "MAX_LINES"])
def test_limits_count_what_a_gzip_file_unpacks_to(read, monkeypatch, limit):
    monkeypatch.setattr(lines, limit, 1000)
    with pytest.raises(UsageError, match="over the limit"):
        read(gzip.compress(b"\n" * 2000 + b" " * 2000))


def test_an_openai_log_keeps_no_text_and_estimates_what_it_lacks(read, tmp_path):
    first = [{"role": "system", "content": "secret rules " * 30}, {"role": "user", "content": "secret question"}]
    second = [*first, {"role": "assistant", "content": "x" * 390}, {"role": "user", "content": "more " * 20}]
    other = [first[0], {"role": "user", "content": "a different secret"}]
    times_ms = (1_779_163_050_000, 1_779_163_052_000, 1_779_163_053_500)
    rows = [
        {"timestamp": at, "body": {"messages": each}} for at, each in zip(times_ms, (first, other, second), strict=True)
    ]
    trace = read(json_lines(*rows))

    assert [(each.turn, each.arrival_s, each.continues) for each in trace.requests] == [
        (1, 0, False),
        (1, 2, False),
        (2, 3.5, True),
    ]
    assert [(each.input_length, each.output_length) for each in trace.requests] == [(105, 100), (106, 256), (232, 256)]
    assert [each.shared_tokens for each in trace.requests] == [0, 92, 105]
    assert (trace.origin.sessions, trace.origin.has_estimated_lengths) == ("inferred", True)
    write_trace(trace, tmp_path / "ours.jsonl")
    assert "secret" not in (tmp_path / "ours.jsonl").read_text()


def test_an_anthropic_log_matches_through_cache_marks_and_the_billing_line(read):
    def row(second, messages, usage):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: {second}"},
            {"type": "text", "text": "r" * 300},
        ]
        request = {"system": system, "messages": messages}
        named = {"timestamp": f"2026-06-01T05:40:{second}Z", "session_id": "secret"}
        return named | {"request": request, "response": {"usage": usage | {"output_tokens": 7}}}

    marked = {"role": "user", "content": [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]}
    later = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}, marked]
    first = row(10, [marked], {"input_tokens": 3, "cache_creation_input_tokens": 97})
    trace = read(json_lines(first, row(14, later, {"input_tokens": 20, "cache_read_input_tokens": 100})))
    assert links(trace) == [(1, 0, None, None, False, 0), (2, 4, "1", 4, True, 100)]
    assert [(each.session_id, each.input_length) for each in trace.requests] == [("session-1", 100), ("session-1", 120)]
    assert not trace.origin.has_estimated_lengths


@pytest.mark.parametrize(
    ("name", "totals", "reuse", "follow_ups"),
    [
        ("claude-code", (389, 22, 27_089_012, 214_089), 0.9155, (367, 0.589, 0.643, 0.174, 1549, 941, 0.044, 17)),
        ("claude-code/trace_0022.json", (7, 1, 271_839, 2436), 0.8386, None),
        (
            "claude-code-all.tar.xz",
            (24_108, 398, 3_080_087_222, 10_530_232),
            0.9643,
            (23_710, 0.794, 0.832, 0.165, 709, 282, 0.107, 18),
        ),
        (
            "mooncake/conversation_trace.jsonl",
            (12_031, 8132, 144_793_823, 4_122_048),
            0.3734,
            (3899, 0.811, 0.83, 0.292, 752, 28, 0.084, 126),
        ),
        ("bailian/traceA_excerpt_48rows.jsonl", (48, 28, 59_162, 11_516), 0.3475, (20, 1, 1, 1, 115.5, 20, 0, 56.77)),
        (
            "bailian/miniswe_derived_bailian16.jsonl",
            (402, 20, 2_967_441, 51_272),
            0.9348,
            (382, 0.922, 0.924, 0.359, 47, -62.5, 0.696, 1.077),
        ),
        ("dynamo/pi_request_trace.jsonl", (17, 5, 66_520, 8094), 0.7168, (12, 1, 1, 1, 881, 148.5, 0, 13.146)),
        (
            "tracelab/round_trace.sanitized.jsonl",
            (19, 2, 514_012, 11_335),
            0.9213,
            (17, 0.647, None, 0.286, 1289, 91, 0.118, 7.833),
        ),
        ("azure/AzureLLMInferenceTrace_code.csv", (8819, None, 18_059_974, 245_896), None, None),
    ],
)
def test_public_traces_give_their_known_figures(real_traces, name, totals, reuse, follow_ups):
    found = profile_of(load_trace(real_traces / name), 2048)
    assert (found.requests, found.sessions, found.input_tokens, found.output_tokens) == totals
    assert found.ideal_reuse == pytest.approx(reuse, abs=5e-5)
    if follow_ups:
        with_generated = found.direct_share_with_generated and found.direct_share_with_generated.turns
        shares = (found.direct_share.turns, with_generated, found.direct_share.tokens)
        medians = (found.uncached_tokens.p50, found.append_tokens.p50, found.negative_append_share, found.gap_s.p50)
        assert (found.follow_ups, *shares, *medians) == pytest.approx(follow_ups, abs=1e-3)


def test_a_wait_at_the_gate_is_no_pause_in_recorded_traffic(tmp_path):
    header = {"format": "warmturn-served", "format_version": 1}
    turn = {"format": "turn", "arrival_unix": 1000, "duration_s": 2, "session": "s", "input_length": 50}
    turn |= {"output_length": 5, "block_count": 1, "first_block": 0, "keys": ""}

    def load(waited_s):
        rows = [header, turn, turn | {"arrival_unix": 1100, "waited_s": waited_s}]
        (tmp_path / "served.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n")
        return load_trace(tmp_path / "served.jsonl")

    assert [load(waited_s).requests[1].think_s for waited_s in (0, 90, 500)] == [98, 8, 0]
    with pytest.raises(UsageError, match="`waited_s` must be from 0"):
        load(-1)
