import json

import pytest
from support.traces import claude_code_session, write_session

from warmturn.common.errors import UsageError
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace

HEADER = '{"format": "warmturn-trace", "format_version": 1}\n'
ROW = {"request_id": "a", "session_id": "s", "turn": 1, "arrival_s": 0, "input_length": 9, "output_length": 1}


def test_a_claude_code_session_with_a_sub_agent_a_shrink_and_a_return(tmp_path):
    requests = load_trace(write_session(tmp_path / "s.json")).requests
    fields = ("request_id", "arrival_s", "after", "think_s", "continues", "shares_with", "shared_tokens")
    assert [tuple(getattr(request, field) for field in fields) for request in requests] == [
        ("s#1", 0, None, None, False, None, 0),
        ("s#2", 10, "s#1", 8, True, "s#1", 192),
        ("s/agent-1#1", 15.5, "s#2", 2.5, False, None, 0),
        ("s/agent-1#2", 19.5, "s/agent-1#1", 3, True, "s/agent-1#1", 128),
        ("s#3", 30, "s#2", 17, False, "s#1", 64),
        ("s#4", 40, "s#3", 6, False, "s#2", 256),
    ]


def test_files_of_a_folder_share_nothing_though_their_ids_are_equal(tmp_path):
    write_session(tmp_path / "a.json")
    write_session(tmp_path / "b.JSON")
    (tmp_path / ".checkpoints").mkdir()
    write_session(tmp_path / ".checkpoints" / "a.json")
    (tmp_path / "._a.json").write_bytes(b"\x00\x05\xff")
    trace = load_trace(tmp_path)
    assert (trace.session_count(), len(trace.families())) == (4, 2)
    assert all(each.shares_with[0] == each.request_id[0] for each in trace.requests if each.shares_with)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, is_ours):
    path = write_session(tmp_path / "s.json")
    trace = load_trace(path)
    if is_ours:
        write_trace(trace, path)
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert load_trace(path) == trace


def without(field):
    session = claude_code_session()
    del session["requests"][2]["requests"][1][field]
    return json.dumps(session)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "line 1: neither"),
        ('{"requests": [], "block_size": 64}', "has no requests"),
        ('{"requests": [\n\n oops', "line 3: JSON is malformed"),
        (without("in"), r"field `in` - at `\$.requests\[2\].requests\[1\]`"),
        (json.dumps(claude_code_session()).replace('"out": 0', '"out": -1'), r"at `\$.requests\[3\].out`"),
        pytest.param('{"requests": ' + '[{"t": 0, "requests": ' * 5000, "nested too deeply", id="nesting"),
        (HEADER.replace("1", "2"), "line 1: `format_version` is 2"),
        (HEADER + json.dumps(ROW | {"input_length": "many"}), r"line 2: .*input_length"),
        (HEADER + json.dumps(ROW | {"input_length": 10**9}), r"line 2: .*<= 10000000.*input_length"),
        (HEADER + json.dumps(ROW | {"after": "z"}), "line 2: `after` names 'z'"),
        (HEADER + json.dumps(ROW | {"shared_tokens": 3}), "line 2: `shared_tokens`"),
        (HEADER + json.dumps(ROW | {"continues": True}), "line 2: `continues`"),
        (HEADER + json.dumps(ROW) + "\n\n" + json.dumps(ROW), "line 4: `request_id` 'a' is used twice"),
        ("é".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_that_says_where(tmp_path, content, cause):
    path = tmp_path / "bad.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError, match=f"bad.json.*{cause}") as failure:
        load_trace(path)
    assert "\n" not in str(failure.value)
