"""The ways in which other tools write the public formats."""

import json

import pytest
from support.samples import AZURE, SAMPLES, bailian_row, dynamo_row, json_lines, tracelab_row
from support.traces import call_entry

from warmturn.common.errors import UsageError


def column(trace, field):
    return [getattr(request, field) for request in trace.requests]


def claude_code(*entries):
    return json.dumps({"block_size": 64, "requests": entries})


def sub_agent(at_s, *entries):
    return {"t": at_s, "type": "subagent", "requests": entries}


def calls_at(*times_s):
    return [call_entry(at_s, [20 + n for n in range(turn)]) for turn, at_s in enumerate(times_s, 1)]


@pytest.mark.parametrize(
    ("start_s", "written", "meant"),
    [
        (600, (600, 605), (600, 605)),
        (600, (0, 5), (600, 605)),
        (600, (0, 700), (600, 1300)),
        (600, (602.5, 605), (602.5, 605)),
        (600.4, (600, 605), (600, 605)),
        (600, (2.5, 5), (602.5, 605)),
        (1, (0, 5), (1, 6)),
        (1, (1, 5), (1, 5)),
    ],
)
def test_a_sub_agent_counts_from_its_own_start_or_the_sessions(read, start_s, written, meant):
    trace = read(claude_code(call_entry(0, [1]), sub_agent(start_s, *calls_at(*written))))
    assert column(trace, "arrival_s") == [0, *meant]
    assert column(trace, "think_s") == [None, meant[0], meant[1] - meant[0]]


@pytest.mark.parametrize(("first_s", "inner_s"), [(0, 50), (600, 650)])
def test_a_nested_sub_agent_is_on_its_files_clock(read, first_s, inner_s):
    nested = sub_agent(inner_s, call_entry(inner_s if first_s else 0, [30]))
    trace = read(claude_code(call_entry(0, [1]), sub_agent(600, call_entry(first_s, [20]), nested)))
    assert column(trace, "arrival_s") == [0, 600, 650]


def test_calls_that_are_listed_out_of_order_keep_their_times(read):
    trace = read(claude_code(call_entry(0, [1]), call_entry(20, [1, 2, 3]), call_entry(10, [1, 2])))
    assert column(trace, "arrival_s") == [0, 10, 20]


def test_agents_that_are_interleaved_in_one_list_each_wait_for_their_own_answer(read):
    entries = [
        call_entry(0, [1], api_time=2),
        call_entry(10, [1, 2], api_time=20, think_time=8),
        call_entry(11, [1, 7], api_time=25, think_time=0),
        call_entry(40, [1, 2, 3], api_time=9, think_time=4),
        call_entry(41, [1, 7, 8], api_time=9, think_time=0),
    ]
    trace = read(claude_code(*entries))
    assert column(trace, "after") == [None, "trace#1", "trace#1", "trace#2", "trace#3"]
    assert column(trace, "think_s") == [None, 8, 9, 10, 5]


def test_ids_that_stand_for_one_block_match_only_along_a_whole_path(read):
    trace = read(claude_code(call_entry(0, [1, 2, 3]), call_entry(5, [1, 9, 3]), call_entry(9, [2, 3])))
    assert column(trace, "shared_tokens") == [0, 64, 0]


def turn(tokens, hash_ids=None, session="a", **times):
    return {"session_id": session, "input_length": tokens, "output_length": 40, "hash_ids": hash_ids, **times}


@pytest.mark.parametrize("delay", ["delay", "delay_ms"])
def test_whole_prompts_with_delays(read, delay):
    trace = read(json_lines(turn(1024, [1, 2], timestamp=0), turn(1536, [1, 2, 3], **{delay: 2500})))
    assert column(trace, "input_length") == [1024, 1536]
    assert (column(trace, "think_s"), trace.prefers_think_time) == ([None, 2.5], True)


@pytest.mark.parametrize("later", [{"delay": 2000}, {"timestamp": 2000}])
def test_per_turn_lengths_are_known_by_their_fresh_ids(read, later):
    rows = [
        turn(1024, [1, 2], timestamp=0),
        turn(1100, [3, 4, 5], **later),
        turn(600, [1, 6], session="b", timestamp=9000),
    ]
    trace = read(json_lines(*rows))
    assert column(trace, "input_length") == [1024, 2164, 600]
    assert column(trace, "shared_tokens") == [0, 1024, 512]
    assert (trace.requests[1].continues, trace.requests[1].think_s) == (True, 2)
    assert trace.origin.format == "Mooncake with per-turn lengths"


def test_per_turn_lengths_with_neither_ids_nor_a_clock(read):
    trace = read(json_lines(turn(300), turn(150, delay=2), turn(20)))
    assert column(trace, "input_length") == [300, 490, 550]
    assert (column(trace, "think_s"), trace.has_common_clock) == ([None, 0.002, 0], False)


@pytest.mark.parametrize("wrap", [lambda body: body, lambda body: {"payload": body}])
@pytest.mark.parametrize("later", [{"timestamp": 2000}, {"delay": 2000}])
def test_rows_with_messages_count_milliseconds_and_state_their_answers(read, wrap, later):
    first = {"session_id": "s", "timestamp": 0, "output_length": 50} | wrap({"messages": ["a"]})
    second = {"session_id": "s", "output_length": 30, **later} | wrap({"messages": ["a", "b"]})
    trace = read(json_lines(first, second))
    assert (column(trace, "output_length"), column(trace, "think_s")) == ([50, 30], [None, 2])


def test_a_stated_block_size_is_followed(read):
    rows = [turn(200, [1, 2], None, timestamp=0, block_size=100), turn(300, [1, 2, 3], None, timestamp=1)]
    assert column(read(json_lines(*rows)), "shared_tokens") == [0, 200]


def test_of_two_block_sizes_that_fit_the_publishers_rounding_decides(read):
    rows = [turn(90, [1, last], None, timestamp=0) for last in (2, 3)]
    assert column(read(json_lines(*rows)), "shared_tokens") == [0, 64]


def test_a_bailian_root_needs_no_parent(read):
    root = bailian_row(1, -1, 0, [1])
    del root["parent_chat_id"]
    trace = read(json_lines(root, bailian_row(2, 1, 1, [1, 2])))
    assert (column(trace, "after"), trace.origin.missing_parents) == ([None, "1"], 0)


def dynamo_events():
    return [json.loads(line)["event"] for line in SAMPLES["Dynamo"].splitlines()]


def test_dynamo_events_with_nothing_around_them(read):
    events = [event | {"event_time_unix_ms": 1} for event in dynamo_events()]
    assert read(json_lines(*events)) == read(SAMPLES["Dynamo"])


@pytest.mark.parametrize("chain", ["trajectory_id", "program_id"])
def test_dynamo_chains_under_their_earlier_names(read, chain):
    events = dynamo_events()
    for event in events:
        if agent := event.get("agent_context"):
            names = {chain: agent["session_id"], f"parent_{chain}": agent["parent_session_id"]}
            event["agent_context"] = {"session_id": "the whole run", **names}
    assert read(json_lines(*({"event": event} for event in events))) == read(SAMPLES["Dynamo"])


def test_a_dynamo_row_with_only_what_a_replay_needs_and_its_copy(read):
    replay = {"trace_block_size": 2, "input_length": 4, "input_sequence_hashes": [11, 22]}
    request = {"request_id": "r", "request_received_ms": 1000, "output_tokens": 3, "replay": replay}
    row = {"event": {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}}
    trace = read(json_lines(row, row))
    assert (column(trace, "input_length"), trace.origin.skipped_rows) == ([4], 1)


def test_a_tracelab_pause_lasts_until_the_last_tool_is_done(read):
    kinds = {13: "tool_result", 33: "tool_result", 35: "text"}
    events = [{"event_type": kind, "timestamp": f"2026-06-01T05:40:{second}Z"} for second, kind in kinds.items()]
    second = tracelab_row(13, 150, 100) | {"timing_events": events, "round_id": "r"}
    trace = read(json_lines(tracelab_row(10, 100, 0), second, second))
    assert (column(trace, "think_s"), trace.origin.skipped_rows) == ([None, 21], 1)


def test_burstgpt_failures_and_empty_cells_join_no_session(read):
    rows = ["1,x,100,20", "2,x,140,0", "3,x,0,0", "4,NaN,10,5", "5,NaN,20,5", "6,x,140,5"]
    trace = read("\n".join(["Timestamp,Session ID,Request tokens,Response tokens", *rows]))
    assert (column(trace, "after"), trace.origin.skipped_rows) == ([None, None, None, None, "1"], 1)


def with_few_hashes():
    row = dynamo_row("s", 0, [1])
    row["event"]["request"]["input_tokens"] = 160
    return json_lines(row)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (claude_code(sub_agent(600, *calls_at(0)), sub_agent(700, *calls_at(700))), "use one clock"),
        (claude_code(call_entry(0, ["one"])), r"`hash_ids` is not a list of integers - at `\$.requests\[0\]`"),
        (json_lines(turn(300), turn(500, delay=2)), "could be the whole prompt or what the turn adds"),
        (json_lines(turn(9 * 10**6), turn(2 * 10**6)), "add up to over"),
        (json_lines(turn(300, timestamp=0), turn(300, session="b")), "line 2: some sessions start with"),
        (json_lines(turn(300, session=None)), "needs a `timestamp`"),
        (json_lines(turn(300, timestamp=1_779_163_050)), "could be Unix seconds"),
        (json_lines(turn(300, timestamp=0), turn(400, timestamp=5, wait_for=["r1"])), "line 2: `wait_for`"),
        (json_lines({"timestamp": 0, "text_input": "Hello", "output_length": 4}), "`text_input`"),
        (json_lines(turn(20, [1], timestamp=0), turn(20, [2], timestamp=0, block_size=4)), "line 2: `block_size`"),
        (with_few_hashes(), "`input_sequence_hashes` does not have one for each 16"),
        (AZURE.replace("Tokens\n", "Tokens,NumImages\n") + ",2", "line 3: `NumImages`"),
    ],
)
def test_what_could_mean_two_things_is_refused(read, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(content)


@pytest.mark.parametrize(("scope", "shared_tokens"), [("local", [0, 0, 192]), ("global", [0, 128, 192])])
def test_block_ids_may_hold_across_sessions(read, scope, shared_tokens):
    sessions = [[call_entry(0, [1, 2, 3])], [call_entry(0, [1, 2, 4]), call_entry(5, [1, 2, 4, 3])]]
    trace = read(json_lines(*({"block_size": 64, "hash_id_scope": scope, "requests": each} for each in sessions)))
    assert column(trace, "shared_tokens") == shared_tokens


def test_vidurs_table(read):
    trace = read("arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,4808,10\n5e-05,3180.0,8\n4.314579,110,27\n")
    assert (trace.origin.format, column(trace, "arrival_s")) == ("Vidur", [0, 0.00005, 4.314579])
    assert (column(trace, "input_length"), column(trace, "output_length")) == ([4808, 3180, 110], [10, 8, 27])


def copilot_call(second, prompt, cached=0, model="Model A"):
    tokens = {"prompt": prompt, "completion": 50, "cached": cached}
    return {
        "timestamp": f"2026-06-01T00:00:{second:02}.1234567Z",
        "duration_ms": 2000,
        "model": model,
        "tokens": tokens,
    }


def test_copilots_sessions(read):
    first = [copilot_call(0, 1000), copilot_call(3, 300, model="tool-model"), copilot_call(6, 1200, 900)]
    second = [copilot_call(20, None), copilot_call(30, 800, 500)]
    trace = read(json_lines({"session_id": "s", "turns": [{"llm_calls": first}, {"llm_calls": second}]}))
    assert (column(trace, "after"), column(trace, "think_s")) == ([None, "1", "1", "3"], [None, 1, 4, 22])
    assert (column(trace, "shared_tokens"), column(trace, "turn")) == ([0, 0, 1000, 500], [1, 1, 2, 3])
    assert trace.origin.skipped_rows == 1


@pytest.mark.parametrize("seconds", ["1,200.125", "1.200,125", "1 200,125", "1.200125E+03"])
def test_seconds_as_a_spreadsheet_shows_them(read, seconds):
    trace = read(f"arrived_at;num_prefill_tokens;num_decode_tokens\n0;5;5\n{seconds};5;5")
    assert column(trace, "arrival_s") == [0, 1200.125]
