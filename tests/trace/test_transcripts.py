"""Coding agents' own session files. Those under sessions/ come from real clients, through support/session_files.py."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.samples import json_lines
from support.session_files import DATABASE, assert_has_turns_seen, restore

from warmturn.cli.main import run
from warmturn.common.errors import UsageError
from warmturn.common.packing import zstd
from warmturn.measure.stored import load_records
from warmturn.trace.load import load_trace

SESSIONS = Path(__file__).parent / "sessions"
VERSIONS = sorted(folder.name for folder in SESSIONS.iterdir() if folder.is_dir())
NEWEST = ["claude-code-2.1", "codex-0.177", "opencode-1.19"]


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def column(trace, field):
    return [getattr(request, field) for request in trace.requests]


@pytest.mark.parametrize("version", VERSIONS)
def test_the_turns_are_those_that_the_worker_saw(home, version):
    seen = restore(SESSIONS / version, home)
    trace = load_trace(home)
    if version == "claude-code-2.0":
        # It keeps no record of the call for a summary.
        seen = [turn for turn in seen if turn["input_length"] != 8248]
    assert_has_turns_seen(trace, seen)
    by_length = {turn["input_length"]: turn for turn in seen if turn["has_tools"]}
    steps = [step for step in trace.follow_ups() if all(each.input_length in by_length for each in step)]
    assert len(steps) >= 5
    errors_s = []
    for before, turn in steps:
        seen_before, seen_turn = by_length[before.input_length], by_length[turn.input_length]
        # The worker caches blocks of 16. It also keeps a turn that was interrupted, which adds a little.
        assert turn.shared_tokens == pytest.approx(seen_turn["cached_tokens"], rel=0.1)
        errors_s.append(abs(turn.arrival_s - before.arrival_s - seen_turn["arrival_s"] + seen_before["arrival_s"]))
    assert sorted(errors_s)[len(errors_s) // 2] < 0.5


@pytest.mark.parametrize(
    ("version", "after"),
    [
        # The fork is 10, and 11 was interrupted. 13 and 14 ask for the summary.
        ("claude-code-2.1", [0, 1, 2, 3, 4, 5, 3, 7, 8, 9, 10, 11, 12, 12, 12, 0]),
        # Its sub-agent runs beside 4. The fork is 11, and 13 asks for the summary.
        ("codex-0.177", [0, 1, 2, 3, 3, 5, 6, 4, 8, 9, 10, 10, 12, 13, 0]),
        # The fork is 9, and 11 asks for the summary.
        ("opencode-1.19", [0, 1, 2, 3, 4, 5, 3, 7, 8, 9, 10, 11, 0]),
    ],
)
def test_sub_agents_forks_and_compaction(home, version, after):
    restore(SESSIONS / version, home)
    trace = load_trace(home)
    assert [int(name or 0) for name in column(trace, "after")] == after
    *_, compacted, new_session = trace.requests
    owner = trace.requests[int(compacted.shares_with) - 1]
    assert (compacted.continues, compacted.shared_tokens) == (False, compacted.cached_tokens)
    assert owner.input_length > compacted.input_length
    assert (new_session.session_id, new_session.shares_with) == ("session-2", "1")
    # The worker took a second for each prompt, which is no pause.
    first, second = trace.requests[:2]
    assert second.arrival_s - first.arrival_s - second.think_s > 1


@pytest.mark.parametrize(
    ("version", "inner"),
    [
        ("claude-code-2.1", ".claude"),
        ("claude-code-2.1", ".claude/projects/-project"),
        ("codex-0.177", ".codex"),
        ("codex-0.177", ".codex/sessions"),
        ("opencode-1.19", ".local/share/opencode"),
        ("opencode-1.19", DATABASE),
    ],
)
def test_any_of_a_clients_folders_may_be_named(home, version, inner):
    restore(SESSIONS / version, home)
    files = set(home.rglob("*"))
    assert load_trace(home / inner) == load_trace(home)
    assert set(home.rglob("*")) == files


def test_a_teams_homes_with_all_else_that_they_hold(tmp_path):
    team = tmp_path / "team"
    for person, version in zip(("ann", "bo", "cy"), NEWEST, strict=True):
        restore(SESSIONS / version, team / person)
    trace = load_trace(team)
    assert (len(trace.requests), trace.origin.format) == (44, "Claude Code and Codex and OpenCode sessions")
    stray = json_lines(answer("stray", None, 5, 999))
    for name in ("ann/code/test.jsonl", "ann/.claude/plugins/test.jsonl", "node_modules/test.jsonl"):
        (team / name).parent.mkdir(exist_ok=True)
        (team / name).write_text(stray)
    (team / "ann/.claude/history.jsonl").write_text('{"display": "text", "sessionId": "s", "timestamp": 1}')
    (team / "ann/.claude/projects/-project/empty.jsonl").touch()
    (team / "ann/.claude/projects/-project/zeros.jsonl").write_bytes(bytes(100))
    (team / "settings.json").write_text("// A comment\n{}")
    (team / "loop").symlink_to(team)
    assert load_trace(team) == trace
    assert load_trace(Path(shutil.make_archive(tmp_path / "team", "gztar", tmp_path, "team"))) == trace


@pytest.mark.parametrize("version", VERSIONS)
def test_a_backup_adds_nothing(tmp_path, version):
    restore(SESSIONS / version, tmp_path / "now")
    requests = load_trace(tmp_path).requests
    restore(SESSIONS / version, tmp_path / "earlier")
    for file in (tmp_path / "earlier").rglob("*.jsonl"):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert load_trace(tmp_path).requests == requests


@pytest.mark.parametrize("version", NEWEST[:2])
@pytest.mark.parametrize(
    ("saved", "torn_count"),
    [
        (lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"), 0),
        (lambda content: content.replace(b'"text"', b'"\\ud83d"').replace(b'{"', b'{"cost": NaN, "'), 0),
        (zstd.compress, 0),
        (lambda content: content + b'{"type": "new", "timestamp": {"at": 1}}\n', 1),
        (lambda content: content + content[:50], 1),
        (lambda content: content.replace(b"\n", b"\n" + bytes(64) + b"\n", 1), 1),
    ],
    ids=["Windows", "half an emoji and NaN", "zstd", "a new kind of row", "a torn end", "zeros from a crash"],
)
def test_files_as_they_are_found(home, version, saved, torn_count):
    restore(SESSIONS / version, home)
    clean = load_trace(home)
    files = list(home.rglob("*.jsonl"))
    for file in files:
        file.write_bytes(saved(file.read_bytes()))
    trace = load_trace(home)
    assert trace.requests == clean.requests
    assert trace.origin.skipped_rows == clean.origin.skipped_rows + torn_count * len(files)


@pytest.mark.parametrize("version", NEWEST[:2])
def test_files_that_were_joined(home, read, version):
    restore(SESSIONS / version, home)
    assert read(b"".join(file.read_bytes() for file in sorted(home.rglob("*.jsonl*")))) == load_trace(home)


@pytest.mark.parametrize("version", VERSIONS)
def test_our_trace_has_no_text_name_id_or_date(home, version):
    restore(SESSIONS / version, home)
    assert run(["convert-trace", "--trace", str(home), "--output", str(home / "trace.jsonl")]) == 0
    assert load_trace(home / "trace.jsonl") == load_trace(home)
    for line in (home / "trace.jsonl").read_text().splitlines()[1:]:
        row = json.loads(line)
        texts = "".join(value for value in row.values() if isinstance(value, str))
        assert texts.replace("session-", "").replace("/agent-", "").isdecimal()
        assert row["arrival_s"] < 1000


def stamp(second):
    return f"2026-06-01T05:40:{second:06.3f}Z"


def prompt(name, parent, second, **fields):
    return {"type": "user", "sessionId": "s", "uuid": name, "parentUuid": parent, "timestamp": stamp(second), **fields}


def answer(name, parent, second, tokens, output_tokens=10, **fields):
    usage = {"input_tokens": tokens // 2, "cache_creation_input_tokens": tokens - tokens // 2}
    message = {"id": name.partition(".")[0], "usage": usage | {"output_tokens": output_tokens}}
    return prompt(name, parent, second, type="assistant", message=message, **fields)


def test_an_answer_of_several_blocks_with_results_between_is_one_turn(read):
    rows = [
        {"type": "summary", "summary": "text", "leafUuid": "x"},
        prompt("u1", None, 0),
        answer("a.1", "u1", 2, 0, output_tokens=0),
        answer("a.2", "a.1", 3, 1000, output_tokens=1),
        prompt("r1", "a.2", 4),
        answer("a.3", "r1", 5, 1000, output_tokens=90),
        prompt("r2", "a.3", 8),
        answer("b", "r2", 9, 1200),
    ]
    trace = read(json_lines(*rows))
    assert (column(trace, "input_length"), column(trace, "output_length")) == ([1000, 1200], [90, 10])
    assert (column(trace, "arrival_s"), column(trace, "think_s")) == ([0, 8], [None, 3])


def test_an_error_is_skipped_and_a_rewind_goes_on_from_its_own_turn(read):
    rows = [prompt("u1", None, 0), answer("a", "u1", 1, 1000), prompt("u2", "a", 2), answer("b", "u2", 3, 5000)]
    rows += [prompt("u3", "a", 4), answer("error", "u3", 5, 0), prompt("u4", "error", 6), answer("c", "u4", 7, 1100)]
    trace = read(json_lines(*rows))
    assert (column(trace, "after"), column(trace, "shared_tokens")) == ([None, "1", "1"], [0, 1000, 1000])
    assert trace.origin.skipped_rows == 1


def test_sub_agents_without_ids_in_their_sessions_file(read):
    side = {"isSidechain": True}
    rows = [prompt("u", None, 0), answer("a", "u", 1, 1000), prompt("x", None, 2, **side), prompt("y", None, 3, **side)]
    rows += [answer("x1", "x", 4, 300, **side), answer("y1", "y", 5, 400, **side), answer("x2", "x1", 6, 500, **side)]
    trace = read(json_lines(*rows))
    assert column(trace, "session_id") == ["session-1", "session-1/agent-1", "session-1/agent-2", "session-1/agent-1"]
    assert column(trace, "after") == [None, "1", "1", "2"]


def test_answers_alone_with_no_links_and_one_id_for_all(read):
    rows = [answer("same", None, second, 100 * second) | {"uuid": None} for second in (1, 2, 3)]
    assert column(read(json_lines(*rows)), "turn") == [1, 2, 3]


def test_a_file_that_is_longer_than_its_readers_memory(read, monkeypatch):
    rows = [prompt("u0", None, 0)]
    for turn in range(25):
        rows += [answer(f"a{turn}", f"u{turn}", 2 * turn + 1, 100 * turn + 100)]
        rows += [prompt(f"u{turn + 1}", f"a{turn}", 2 * turn + 2)]
    whole = read(json_lines(*rows))
    monkeypatch.setattr("warmturn.trace.transcripts.claude_code._RECENT_COUNT", 4)
    assert read(json_lines(*rows)) == whole


def codex_row(second, kind, **payload):
    return {"timestamp": stamp(second), "type": kind, "payload": payload}


def codex_count(second, tokens):
    usage = {"input_tokens": tokens, "output_tokens": 10}
    return codex_row(second, "event_msg", type="token_count", info={"last_token_usage": usage})


def codex_turn(sent_s, answered_s, tokens):
    return [
        codex_row(sent_s, "response_item", type="message", role="user"),
        codex_row(answered_s, "response_item", type="message", role="assistant"),
        codex_count(answered_s, tokens),
    ]


@pytest.mark.parametrize(
    "opening",
    [
        [codex_row(10, "session_meta", id="child", forked_from_id="top")],
        [codex_row(10, "session_meta", id="child"), codex_row(10, "session_meta", id="top")],
        [codex_row(10, "session_meta", id="child", source={"subagent": {"thread_spawn": {"parent_thread_id": "top"}}})],
    ],
)
def test_the_history_that_a_codex_fork_copies_is_no_traffic(home, opening):
    top = [codex_row(0, "session_meta", id="top"), *codex_turn(0, 1, 100), *codex_turn(2, 3, 200)]
    # The disk held up the second.
    copied = [*codex_turn(10, 10, 100), *codex_turn(10, 10.2, 200)]
    (home / "top.jsonl").write_text(json_lines(*top))
    (home / "child.jsonl").write_text(json_lines(*opening, *copied, *codex_turn(11, 12, 300)))
    trace = load_trace(home)
    assert (column(trace, "after"), column(trace, "shared_tokens")) == ([None, "1", "2"], [0, 100, 200])


def test_codex_sessions_with_equal_usage_are_both_traffic(read):
    rows = [row for name in "ab" for row in (codex_row(0, "session_meta", id=name), *codex_turn(0, 1, 100))]
    assert read(json_lines(*rows)).session_count() == 2


def test_early_codex_repeats_its_counts_and_writes_answers_after_them(read):
    rows = [codex_row(0, "session_meta", id="s"), codex_row(0, "turn_context")]
    for second, tokens in ((2, 100), (4, 200), (6, 300)):
        rows += [codex_count(second, tokens), codex_row(second, "response_item", type="function_call")]
        rows += [codex_row(second, "turn_context"), codex_count(second + 1, tokens)]
    assert column(read(json_lines(*rows)), "arrival_s") == [0, 2, 4]


def test_opencodes_exports_read_as_its_database(home, tmp_path):
    restore(SESSIONS / "opencode-1.19", home)
    (tmp_path / "exports").mkdir()
    with closing(sqlite3.connect(home / DATABASE)) as database:

        def records(table, field, owner):
            rows = database.execute(f"SELECT id, data FROM {table} WHERE {field} = ?", [owner])
            return [json.loads(data) | {"id": name} for name, data in rows]

        for name, parent, created in database.execute("SELECT id, parent_id, time_created FROM session"):
            messages = records("message", "session_id", name)
            export = {"info": {"id": name, "parentID": parent, "time": {"created": created}}}
            export["messages"] = [
                {"info": each, "parts": records("part", "message_id", each["id"])} for each in messages
            ]
            (tmp_path / "exports" / f"{name}.json").write_text(json.dumps(export, indent=2))
    assert load_trace(tmp_path / "exports") == load_trace(home)


def test_a_database_in_use_has_its_newest_rows_in_its_log(home):
    restore(SESSIONS / "opencode-1.19", home)
    output_tokens = sum(column(load_trace(home), "output_length"))
    with closing(sqlite3.connect(home / DATABASE)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        # Reasoning, which `output` leaves out.
        database.execute("UPDATE message SET data = json_set(data, '$.tokens.total', data ->> '$.tokens.total' + 100)")
        database.commit()
        assert sum(column(load_trace(home), "output_length")) == output_tokens + 13 * 100


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("DROP TABLE part", "is a database, but not OpenCode's"),
        ("UPDATE message SET data = '{'", "cannot be read as OpenCode's database"),
        ("UPDATE message SET data = printf('%.*c', 70000000, 'a') WHERE rowid = 1", "over the limit of 64 MiB"),
    ],
)
def test_a_bad_database_gets_one_line(home, statement, cause):
    restore(SESSIONS / "opencode-1.19", home)
    with closing(sqlite3.connect(home / DATABASE)) as database:
        database.executescript(statement)
    with pytest.raises(UsageError, match=cause):
        load_trace(home)


@pytest.mark.parametrize("version", NEWEST)
def test_a_replay_of_sessions_gets_the_reuse_that_they_had(host, home, tmp_path, version):
    restore(SESSIONS / version, home)
    flags = ["--router-url", host.timed_worker(speed_up=100).url, "--time-scale", "200", "--length-scale", "0.25"]
    assert run(["replay", "--trace", str(home), "--output", str(tmp_path / "run.jsonl"), *flags]) == 0
    records = {record.request_id: record for record in load_records(tmp_path / "run.jsonl")}
    follow_ups = [turn for _, turn in load_trace(home).follow_ups()]
    cached_tokens = sum(records[turn.request_id].cached_tokens for turn in follow_ups)
    assert cached_tokens == pytest.approx(0.25 * sum(turn.cached_tokens for turn in follow_ups), rel=0.02)
