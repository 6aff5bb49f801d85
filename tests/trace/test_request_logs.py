"""Request logs as proxies and gateways write them."""

import json

import pytest
from support.samples import json_lines

from warmturn.common.errors import UsageError
from warmturn.report.profiles import profile_sections
from warmturn.trace.profile import profile_of

SPLIT_USAGE = {"input_tokens": 100, "cache_creation_input_tokens": 900, "cache_read_input_tokens": 8000}
MESSAGE_START = {"type": "message_start", "message": {"id": "msg_1", "usage": SPLIT_USAGE | {"output_tokens": 1}}}
TEXT_DELTA = {"type": "content_block_delta", "delta": {"text": 'data: {"usage": {"input_tokens": 5}}\u2028'}}
RESPONSES_USAGE = {"input_tokens": 9000, "input_tokens_details": {"cached_tokens": 8000}, "output_tokens": 200}
CHAT_USAGE = {"prompt_tokens": 9000, "prompt_tokens_details": {"cached_tokens": 8000}, "completion_tokens": 200}


def message_delta(**usage):
    return {"type": "message_delta", "usage": {"output_tokens": 200, **usage}}


STREAMS = {
    "messages": [MESSAGE_START, TEXT_DELTA, message_delta(), {"type": "message_stop"}],
    "messages, repeated at the end": [MESSAGE_START, message_delta(output_tokens=90), message_delta(**SPLIT_USAGE)],
    "messages, zeros at the end": [MESSAGE_START, message_delta(input_tokens=0, cache_read_input_tokens=0)],
    "messages, zeros at the start": [
        {"type": "message_start", "message": {"usage": {"input_tokens": 0, "output_tokens": 0}}},
        message_delta(**SPLIT_USAGE),
    ],
    "responses": [
        {"type": "response.created", "response": {"id": "resp_1", "usage": None, "error": None}},
        {"type": "response.completed", "response": {"id": "resp_1", "usage": RESPONSES_USAGE}},
    ],
    "chat": [{"usage": CHAT_USAGE | {"completion_tokens": 1}}, {"usage": CHAT_USAGE}, {"usage": None}],
}


def as_sse(events, newline="\n"):
    frames = (f"event: {each.get('type')}\ndata: {json.dumps(each, ensure_ascii=False)}\n\n" for each in events)
    return ("".join(frames) + ": ping\n\ndata: [DONE]\n\n").replace("\n", newline)


SPELLINGS = {
    "objects": list,
    "text of a list": json.dumps,
    "server-sent events": as_sse,
    "with carriage returns": lambda events: as_sse(events, "\r\n"),
    "frames": lambda events: [as_sse([each]) for each in events],
    "lines": lambda events: json_lines(*events),
    "named": lambda events: [{"event": each.get("type"), "data": json.dumps(each)} for each in events],
    "in an HTTP response": lambda events: {"status_code": 200, "body": as_sse(events)},
}


def body(turn):
    return {"messages": [{"role": "user", "content": f"{n} " * 100} for n in range(turn)]}


def answered(turn, second):
    usage = {"prompt_tokens": 100 * turn, "completion_tokens": 10}
    return {"timestamp": second, "body": body(turn), "response": {"usage": usage}}


def lengths(trace):
    return [(each.input_length, each.output_length) for each in trace.requests]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("stream", STREAMS)
def test_a_streams_usage_is_found_however_it_was_logged(read, stream, spelling):
    trace = read(json_lines({"timestamp": 1, "body": body(1), "response": SPELLINGS[spelling](STREAMS[stream])}))
    assert (lengths(trace), trace.requests[0].cached_tokens) == ([(9000, 200)], 8000)
    assert not trace.origin.has_estimated_lengths


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_tokens": 9000, "completion_tokens": 200},
        {"usage": {"prompt_tokens": "9000", "completion_tokens": 200.0}},
        {"response": {"choices": [{"message": {"content": [{"text": "a"}]}}], "usage": CHAT_USAGE}},
        {"response_body": json.dumps({"usage": CHAT_USAGE})},
        {"usage": CHAT_USAGE | {"cache_read_input_tokens": 8000}},
        {"usage": {"input_tokens": 9000}, "response": STREAMS["messages"]},
    ],
)
def test_usage_in_other_fields(read, fields):
    assert lengths(read(json_lines({"timestamp": 1, "request": {"body": body(1)}, **fields}))) == [(9000, 200)]


def test_a_stream_that_broke_off_has_no_answer_of_one_token(read):
    trace = read(json_lines({"timestamp": 1, "body": body(1), "response": [MESSAGE_START]}))
    assert (lengths(trace), trace.origin.has_estimated_lengths) == ([(9000, 256)], True)


@pytest.mark.parametrize(
    "failure",
    [
        {"status": 429},
        {"status_code": "503 Service Unavailable"},
        {"status": "failure"},
        {"error": "timed out"},
        {"response": {"status_code": 429, "body": "Too Many Requests"}},
        {"response": {"type": "error", "error": {"type": "rate_limit_error"}}},
        {"response": '{"object": "error", "code": 400}'},
        {"response": as_sse([MESSAGE_START, {"type": "error", "error": {"type": "overloaded_error"}}])},
        {"response": [{"type": "response.failed", "response": {"usage": RESPONSES_USAGE}}]},
        {"response": {"choices": [{"finish_reason": "abort"}], "usage": CHAT_USAGE}},
        {"response": {"object": "response", "status": "cancelled", "usage": RESPONSES_USAGE}},
        {"response": None},
        {"response": "upstream connect error"},
    ],
)
def test_a_failed_attempt_is_no_turn(read, failure):
    rows = []
    for turn in (1, 2, 3):
        rows += [{"timestamp": 10 * turn - 1, "body": body(turn), **failure}, answered(turn, 10 * turn)]
    trace = read(json_lines(*rows))
    assert (lengths(trace), trace.session_count()) == ([(100, 10), (200, 10), (300, 10)], 1)
    assert [each.arrival_s for each in trace.requests] == [0, 10, 20]
    assert not trace.origin.has_estimated_lengths
    caveats = [caveat for section in profile_sections(profile_of(trace, 2048), "log") for caveat in section.caveats]
    assert any(caveat.startswith("3 rows are no turns") for caveat in caveats)


@pytest.mark.parametrize(
    "other",
    [
        {"path": "/v1/models", "body": None},
        {"method": "GET", "path": "/health", "timestamp": None},
        {"body": {"messages": []}},
        {"body": {"model": "m"}},
        {"body": {"messages": "no list"}},
        {"body": '{"messages": [{"role": "us'},
        {"path": "/v1/messages/count_tokens?beta=true", "body": body(5)},
        {"body": body(5), "response": {"input_tokens": 500}},
        {"request": {"url": "http://localhost/v1/embeddings", "body": {"input": "text"}}},
        {"body": {"input": "text"}, "response": {"data": [{"object": "embedding"}], "usage": {"prompt_tokens": 1}}},
        answered(1, 1),
    ],
)
def test_other_calls_and_copies_are_no_turns(read, other):
    trace = read(json_lines({"timestamp": 1} | other, answered(1, 1)))
    assert (lengths(trace), trace.origin.skipped_rows) == ([(100, 10)], 1)


def test_a_prompt_that_was_answered_twice_counts_twice(read):
    at_once = [answered(1, 1) | {"request_id": name} for name in "ab"]
    unanswered = [{"timestamp": 9, "body": body(2)}] * 2
    assert len(read(json_lines(*at_once, answered(1, 5), *unanswered)).requests) == 5


def test_a_log_of_failures_alone_says_so(read):
    with pytest.raises(UsageError, match="has no requests: its 1 rows failed"):
        read(json_lines(answered(1, 1) | {"status": 500}))


@pytest.mark.parametrize(
    ("first", "second"),
    [({}, {"previous_response_id": "resp_1"}), ({"conversation": "c"}, {"conversation": {"id": "c"}})],
)
def test_a_history_that_the_server_kept_is_part_of_the_prompt(read, first, second):
    rows = [
        {"timestamp": 1, "body": {"input": "first", **first}, "response": STREAMS["responses"]},
        {"timestamp": 2, "body": {"input": "x" * 400, **second}},
    ]
    follow_up = read(json_lines(*rows)).requests[1]
    assert (follow_up.input_length, follow_up.turn) == (9300, 2)
    assert (follow_up.shared_tokens, follow_up.continues) == (9000, True)


def test_turns_whose_history_is_missing_share_nothing(read):
    rows = [{"timestamp": 1, "input": "go on " * 50, "previous_response_id": name} for name in "ab"]
    trace = read(json_lines(*rows))
    assert ([each.shared_tokens for each in trace.requests], trace.origin.missing_parents) == ([0, 0], 2)


def test_only_the_billing_line_of_a_system_prompt_is_dropped(read):
    row = {"timestamp": 1, "system": "x-anthropic-billing-header: 1\n" + "r" * 400, "messages": ["four"]}
    assert read(json_lines(row)).requests[0].input_length == 101


def test_a_list_of_prompts_counts_as_one(read):
    def row(prompt):
        return json_lines({"timestamp": 1, "body": {"prompt": prompt}})

    assert read(row(["word" * 50])) == read(row(["word" * 20, "word" * 30])) == read(row("word" * 50))
    assert read(row([[7] * 50])) == read(row([7] * 50))


@pytest.mark.parametrize(
    ("clean", "written"),
    [('"timestamp"', '"cost": NaN, "rate": -Infinity, "timestamp"'), ("0 0 0", "0 \\ud83d 0")],
)
def test_json_as_python_and_javascript_write_it(read, clean, written):
    content = json_lines(answered(1, 1), answered(2, 2))
    assert read(content.replace(clean, written)) == read(content)


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    "torn",
    [b'{"timestamp": 3, "bo', b'{"body": {"messages": [{}', '{"body": "é'.encode()[:-1], b'ens": 10}}}', b"null"],
)
def test_a_torn_line_is_skipped_and_counted(read, torn, place):
    lines = json_lines(answered(1, 1), answered(2, 2)).encode().splitlines()
    trace = read(b"\n".join([*lines[:place], torn, *lines[place:]]))
    assert (lengths(trace), trace.origin.skipped_rows) == ([(100, 10), (200, 10)], 1)


def test_a_log_with_usage_and_no_text(read):
    rows = [answered(turn, turn) | {"body": None, "session_id": "s"} for turn in (1, 2)]
    trace = read(json_lines(*rows))
    assert ([each.shared_tokens for each in trace.requests], trace.origin.sharing) == ([0, 100], "inferred")
