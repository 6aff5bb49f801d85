"""The commands that write and profile traces."""

import json
from dataclasses import replace

import pytest
from support.processes import succeed
from support.traces import session, trace_file, trace_of, write_session

from warmturn.cli.main import run
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace
from warmturn.trace.model import Origin


@pytest.fixture
def written(tmp_path):
    def write(command, *flags):
        succeed(command, "--output", tmp_path / "written.jsonl", *flags)
        return load_trace(tmp_path / "written.jsonl")

    return write


@pytest.fixture
def profile(tmp_path):
    def profile_with(*flags):
        succeed("profile", "--output", tmp_path / "profile.json", *flags)
        return json.loads((tmp_path / "profile.json").read_text())

    return profile_with


def test_a_sample_is_one_in_a_hundred_whole_sessions_and_follows_its_seed(written, tmp_path):
    trace = trace_file(tmp_path, *(session(f"s{index}-", [10, 30, 50]) for index in range(300)))
    sample = written("sample-sessions", "--trace", trace)
    assert (sample.session_count(), len(sample.requests)) == (3, 9)
    assert (
        sample
        == written("sample-sessions", "--trace", trace)
        != written("sample-sessions", "--trace", trace, "--seed=1")
    )


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", "abc"),
        ("--start-time-s 50", "bcd"),
        ("--target-duration-s 150", "ab"),
        ("--min-turns 2", "ab"),
        ("--max-requests 1", "c"),
        ("--profile small-append", "ac"),
        ("--min-initial-input-tokens 4000", "c"),
        ("--max-initial-input-tokens 100", "b"),
        ("--max-append-input-tokens 100", "ac"),
        ("--max-output-tokens 10", "ab"),
        ("--min-overlap-ratio 0.5", "ac"),
    ],
)
def test_each_filter_of_sample_sessions(written, tmp_path, flags, kept):
    sessions = [session("a", [3000, 3050]), session("b", [100, 5000], start_s=100)]
    sessions += [session("c", [9000], output=99, start_s=200), session("d", [10], start_s=620)]
    trace = trace_file(tmp_path, *sessions)
    sample = written("sample-sessions", "--trace", trace, "--session-sample-rate", 1, *flags.split())
    assert {request.session_id for request in sample.requests} == set(kept)


def test_normalizing_keeps_times_and_sessions_and_fixes_lengths(written, tmp_path):
    source = write_session(tmp_path / "s.json")
    lengths = ["--initial-input-length", 100, "--append-input-length", 7, "--output-length", 3]
    fixed = written("normalize-trace-lengths", "--trace", source, *lengths)
    assert [(each.request_id, each.arrival_s, each.think_s) for each in fixed.requests] == [
        (each.request_id, each.arrival_s, each.think_s) for each in load_trace(source).requests
    ]
    assert [each.input_length for each in fixed.requests] == [100, 110, 100, 110, 120, 130]
    assert list(fixed.reusable_tokens().values()) == [0, 103, 0, 103, 113, 123]
    shortened = written("normalize-trace-lengths", "--trace", source, "--max-requests", 2)
    assert [(each.input_length, each.output_length) for each in shortened.requests] == [(10_000, 1000), (12_000, 1000)]


def test_a_small_append_trace(written):
    assert len(written("make-small-append-trace").requests) == 24
    flags = "--session-count 2 --turns-per-session 2 --inter-turn-gap-s 5 --session-stagger-s 2 --output-length 4"
    trace = written("make-small-append-trace", *flags.split(), "--initial-input-length", 50, "--append-input-length", 6)
    assert [(each.arrival_s, each.input_length, each.think_s) for each in trace.requests] == [
        (0, 50, None),
        (2, 50, None),
        (5, 60, 5),
        (7, 60, 5),
    ]


def test_a_profile_gives_reuse_with_and_without_answers(profile, tmp_path):
    trace = trace_file(tmp_path, session("s", [1000, 1200, 5000], output=150, think_s=3, gap_s=10))
    found = profile("--trace", trace, "--direct-max-uncached-tokens", 100)
    assert [found[key] for key in ("requests", "sessions", "input_tokens", "output_tokens")] == [3, 1, 7200, 450]
    assert (found["ideal_reuse"], found["ideal_reuse_with_generated"]) == (2200 / 7200, 2500 / 7200)
    assert found["direct_share"] == {"turns": 0, "tokens": 0}
    assert found["direct_share_with_generated"] == {"turns": 0.5, "tokens": 50 / 3700}
    assert (found["append_tokens"]["max"], found["gap_s"]["p50"], found["pause_s"]["p50"]) == (3650, 10, 3)
    assert [point["reuse"] * 7200 for point in found["reuse_by_cache_size"]] == pytest.approx([2024, 2200, 2200, 2200])


def test_a_profile_says_what_it_inferred_and_leaves_null_what_it_cannot_tell(profile, tmp_path, capsys):
    (tmp_path / "a").write_text('{"timestamp": 0, "input_length": 5, "output_length": 1, "hash_ids": [0]}')
    assert profile("--trace", tmp_path / "a")["origin"]["sessions"] == "inferred"
    assert "1 inferred session (a sub-agent counts as one)" in capsys.readouterr().out
    (tmp_path / "b").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03,5,1")
    found = profile("--trace", tmp_path / "b")
    assert [found[key] for key in ("sessions", "ideal_reuse", "direct_share", "reuse_by_cache_size")] == [None] * 4


def test_a_run_against_the_ideal_and_against_another(host, profile, tmp_path, capsys):
    trace = trace_file(tmp_path, session("s", [320, 400], output=33))
    warm = host.router(direct=[host.timed_worker()])
    cold = host.router(direct=[host.timed_worker(), host.timed_worker()], mechanism="pd-colo", policy="default")
    for name, router, flags in [("warm", warm, []), ("cold", cold, []), ("scaled", warm, ["--length-scale", 0.5])]:
        succeed("replay", "--trace", trace, "--router-url", router.url, "--output", tmp_path / name, *flags)

    overall = profile("--trace", trace, "--metrics", tmp_path / "warm")["run"]["overall"]
    assert overall == {
        "requests": 2,
        "achieved": 352 / 720,
        "ideal": 320 / 720,
        "ideal_with_generated": 353 / 720,
        "missed_tokens": 1,
    }
    compared = profile("--baseline-metrics", tmp_path / "warm", "--candidate-metrics", tmp_path / "cold")["comparison"]
    assert [pair["cached_tokens"] for pair in compared["pairs"]] == [[0, 0], [352, 0]]
    assert compared["changes"]["cached_tokens"]["lower_share"] == 0.5
    assert compared["simulated"]

    assert run(["profile", f"--baseline-metrics={tmp_path}/warm", f"--candidate-metrics={tmp_path}/scaled"]) == 2
    assert "has other lengths" in capsys.readouterr().err
    assert run(["profile", f"--trace={write_session(tmp_path / 'other.json')}", f"--metrics={tmp_path}/warm"]) == 2
    assert "is not a run of" in capsys.readouterr().err
    assert profile("--trace", trace, "--metrics", tmp_path / "scaled")["run"]["overall"]["requests"] == 2
    same_ids = trace_file(tmp_path, session("s", [321, 400]))
    assert run(["profile", f"--trace={same_ids}", f"--metrics={tmp_path}/warm"]) == 2


def test_no_output_lands_on_a_file_that_is_read_through_its_folder(host, tmp_path, capsys):
    (tmp_path / "sessions").mkdir()
    source, records = write_session(tmp_path / "sessions" / "s.json"), tmp_path / "run" / "metrics.jsonl"
    succeed("replay --no-pace", "--trace", source, "--router-url", host.timed_worker().url, "--output", records)
    contents = source.read_bytes(), records.read_bytes()
    assert run(["sample-sessions", f"--trace={source.parent}", f"--output={source}"]) == 2
    assert run(["profile", f"--metrics={records.parent}", f"--output={records}"]) == 2
    assert (source.read_bytes(), records.read_bytes()) == contents


def test_no_output_lands_on_another_name_of_a_session(tmp_path):
    (tmp_path / "sessions").mkdir()
    source = write_session(tmp_path / "sessions" / "s.json")
    content = source.read_bytes()
    (tmp_path / "link").hardlink_to(source)
    assert run(["profile", f"--trace={source.parent}", f"--output={tmp_path / 'link'}"]) == 2
    assert source.read_bytes() == content


@pytest.mark.parametrize("command", ["profile", "sample-sessions --session-sample-rate 1", "normalize-trace-lengths"])
def test_an_output_keeps_its_link_and_mode_and_outlives_a_bad_trace(tmp_path, command):
    private = tmp_path / "private"
    private.write_text("earlier")
    private.chmod(0o600)
    (tmp_path / "link").symlink_to(private)
    (tmp_path / "bad").write_text("{")
    assert run([*command.split(), f"--trace={tmp_path / 'bad'}", f"--output={tmp_path / 'link'}"]) == 2
    assert private.read_text() == "earlier"

    succeed(command, "--trace", write_session(tmp_path / "s.json"), "--output", tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert ("warmturn-" in private.read_text(), private.stat().st_mode & 0o777) == (True, 0o600)


def test_a_teams_sessions_are_sampled_from_any_time_and_then_share_no_clock(written, tmp_path):
    days = trace_of(*(session(f"s{day}-", [10, 30], start_s=day * 86_400, gap_s=5) for day in range(4)))
    write_trace(replace(days, origin=Origin("Claude Code sessions", "inferred")), tmp_path / "team.jsonl")
    flags = ["--trace", tmp_path / "team.jsonl", "--session-sample-rate", 1]

    sample = written("sample-sessions", *flags)
    assert ([each.arrival_s for each in sample.requests], sample.has_common_clock) == ([0, 5] * 4, False)
    window = written("sample-sessions", *flags, "--target-duration-s", 90_000)
    assert ([each.arrival_s for each in window.requests], window.has_common_clock) == ([0, 5, 86_400, 86_405], True)


def test_a_sample_of_any_other_trace_says_what_the_usual_window_left_out(written, tmp_path, caplog):
    trace = trace_file(tmp_path, session("a", [10]), session("b", [10], start_s=700))
    assert written("sample-sessions", "--trace", trace, "--session-sample-rate", 1).session_count() == 1
    assert "1 of 2 sessions start too late" in caplog.text
