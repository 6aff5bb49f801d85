"""LiteLLM's logs. The sample is what its callback got for calls to a scripted worker, less some fields."""

import csv
import io
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support.samples import json_lines

from warmturn.trace.load import load_trace

SAMPLE = Path(__file__).parent / "sessions" / "litellm-1.115.jsonl"
ROWS = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
# What the worker counted. Two more calls were an embedding and a failure, and the last is logged without its text.
LENGTHS = [481, 570, 659, 127, 377, 454, 752]


def column(trace, field):
    return [getattr(request, field) for request in trace.requests]


def spend_row(row, keeps_prompts):
    """Times are dates there, and JSON is text."""
    times = {name: str(datetime.fromtimestamp(row[name], UTC)) for name in ("startTime", "endTime")}
    body = {"messages": row["messages"], **row["model_parameters"]} if keeps_prompts else {}
    kept = {name: row[name] for name in ("call_type", "status", "prompt_tokens", "completion_tokens")}
    texts = {"metadata": json.dumps(row["metadata"]), "messages": "{}", "proxy_server_request": json.dumps(body)}
    return times | kept | texts | {"request_id": row["id"], "session_id": row["trace_id"], "cache_hit": "None"}


def test_chat_responses_and_messages_through_litellm():
    trace = load_trace(SAMPLE)
    assert (column(trace, "input_length"), set(column(trace, "output_length"))) == (LENGTHS, {9})
    assert column(trace, "cached_tokens") == [0, 480, 560, 0, 0, 368, 0]
    assert column(trace, "turn") == [1, 2, 3, 1, 1, 2, 1]
    assert column(trace, "shared_tokens") == [0, 481, 570, 0, 0, 377, 0]
    assert trace.requests[2].think_s == pytest.approx(ROWS[2]["startTime"] - ROWS[1]["endTime"], abs=1e-5)
    assert (trace.origin.format, trace.origin.skipped_rows) == ("LiteLLM", 2)


@pytest.mark.parametrize("saved", [lambda rows: json_lines(*rows), json.dumps, lambda rows: json.dumps({"data": rows})])
def test_the_table_of_spend_logs_gives_the_same(read, saved):
    assert read(saved([spend_row(row, keeps_prompts=True) for row in ROWS])) == load_trace(SAMPLE)


def test_a_file_for_each_request(tmp_path):
    for number, row in enumerate(ROWS):
        (tmp_path / f"time-{number}.json").write_text(json.dumps(row, indent=4))
    assert load_trace(tmp_path) == load_trace(SAMPLE)


def test_without_prompts_only_named_sessions_share(read):
    rows = [spend_row(row, keeps_prompts=False) for row in ROWS]
    trace = read(json_lines(*rows))
    assert (column(trace, "input_length"), column(trace, "shared_tokens")) == (LENGTHS, [0, 481, 570, 0, 0, 0, 0])
    table = io.StringIO()
    writer = csv.DictWriter(table, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    assert read(table.getvalue()) == trace


def test_redacted_prompts_are_not_one_prompt(read):
    trace = read(json_lines(ROWS[-1], ROWS[-1] | {"litellm_call_id": "other", "trace_id": "other"}))
    assert (column(trace, "shared_tokens"), trace.origin.sharing) == ([0, 0], "unknown")


def test_an_answer_from_litellms_own_cache_is_no_turn(read):
    trace = read(json_lines(ROWS[0], ROWS[1] | {"cache_hit": True}))
    assert (len(trace.requests), trace.origin.skipped_rows) == (1, 1)


def test_the_table_as_postgres_exports_it():
    """LiteLLM's own rows, of two sessions of Claude Code, two calls that name none, and a failure."""
    trace = load_trace(SAMPLE.with_name("litellm-1.108-table.csv"))
    assert column(trace, "input_length") == [12412, 12438, 12459, 12412, 12439, 319, 351]
    assert column(trace, "shared_tokens") == [0, 12412, 12438, 0, 12412, 0, 0]
    assert (trace.requests[1].think_s, trace.origin.skipped_rows) == (pytest.approx(1.197), 1)


@pytest.mark.parametrize("day", ["30/12/2026", "12/30/2026", "30.12.2026", "30 Dec 2026"])
def test_a_pause_counts_from_the_end_however_a_spreadsheet_spells_it(read, day):
    table = SAMPLE.with_name("litellm-1.108-table.csv").read_text()
    assert column(read(table.replace("2026-12-30", day)), "think_s") == pytest.approx(column(read(table), "think_s"))


def test_a_row_with_no_tokens_failed_though_it_has_no_status(read):
    failed = spend_row(ROWS[1], keeps_prompts=True) | {"status": None, "prompt_tokens": 0, "completion_tokens": 0}
    trace = read(json_lines(ROWS[0], failed))
    assert (len(trace.requests), trace.origin.skipped_rows) == (1, 1)


def test_side_calls_and_sub_agents_under_one_session_id_do_not_cost_the_conversation_its_cache(read):
    lengths = [90_000, 500, 91_000, 12_000, 13_000, 92_000]
    rows = [
        {"startTime": 1.8e9 + second, "session_id": "s", "prompt_tokens": length, "completion_tokens": 10}
        for second, length in enumerate(lengths)
    ]
    trace = read(json_lines(*rows))
    assert column(trace, "shares_with") == [None, None, "1", "2", "4", "3"]
    assert list(trace.reusable_tokens().values()) == [0, 0, 90_000, 500, 12_010, 91_000]
