"""Files as each version wrote them, on timed workers. They are never edited, and must keep opening."""

import json
from pathlib import Path

import msgspec
import pytest
from support.processes import succeed

from warmturn.api import UsageError, load_trace
from warmturn.common.files import Companion, prepare_companion
from warmturn.common.lines import load_document, open_lines
from warmturn.cost.lookup import load_calibration
from warmturn.gateway.teams_file import load_teams
from warmturn.jobs.reporting import load_probe, write_report
from warmturn.measure.pools import PoolSample
from warmturn.measure.records import Heartbeat
from warmturn.measure.stored import load_run
from warmturn.plan_formats.purchase import Purchase
from warmturn.plan_formats.ranking import Ranking
from warmturn.trace.profile import Profile

STORED = Path(__file__).parent / "stored" / "version-1"


def assert_kept(stored, opened, where="$"):
    """Every stored value is in what was opened, which may have gained fields."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert_kept(value, opened.get(name), f"{where}.{name}")
    elif isinstance(stored, list):
        for index, (value, other) in enumerate(zip(stored, opened, strict=True)):
            assert_kept(value, other, f"{where}[{index}]")
    else:
        assert stored == opened, where


def rows_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("calibration.json", lambda path: load_calibration(str(path))),
        ("transfer.json", load_probe),
        ("sweep_meta.json", load_probe),
        ("eviction.json", load_probe),
        ("run/metrics.jsonl.summary.json", lambda path: load_run(path).summary),
        ("plan.json", lambda path: load_document(path, Ranking, 1)),
        ("purchase.json", lambda path: load_document(path, Purchase, 1)),
        ("profile.json", lambda path: load_document(path, Profile, 1)),
    ],
)
def test_a_document_opens_whole(name, load):
    stored = json.loads((STORED / name).read_text())
    stored.pop("format", None)
    del stored["format_version"]
    assert_kept(stored, msgspec.to_builtins(load(STORED / name)))


def test_a_runs_records_open_whole():
    assert_kept(rows_in(STORED / "run" / "metrics.jsonl"), msgspec.to_builtins(load_run(STORED / "run").records))


def test_a_traces_requests_open_whole():
    requests = load_trace(STORED / "trace.jsonl").requests
    assert_kept(rows_in(STORED / "trace.jsonl")[1:], msgspec.to_builtins(requests))


@pytest.mark.parametrize(
    ("name", "kind"), [("replay-progress.jsonl", Heartbeat), ("d-pool-timeseries.jsonl", PoolSample)]
)
def test_a_time_series_opens_whole(name, kind):
    path = STORED / "companions" / name
    with open_lines(path) as lines:
        assert_kept(rows_in(path), msgspec.to_builtins(list(lines.rows(kind))))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("plan.html", Companion.PAGE),
        ("report.csv", Companion.CSV),
        ("replay-progress.jsonl", Companion.HEARTBEATS),
        ("d-pool-timeseries.jsonl", Companion.POOL_SAMPLES),
    ],
)
def test_a_companion_is_known_as_ours_and_as_no_other_kind(name, kind, tmp_path):
    copy = tmp_path / name
    copy.write_bytes((STORED / "companions" / name).read_bytes())
    prepare_companion(copy, kind)
    for other in set(Companion) - {kind}:
        with pytest.raises(UsageError, match="did not write it"):
            prepare_companion(copy, other)


@pytest.mark.parametrize("name", ["trace.jsonl", "served.jsonl"])
def test_a_trace_keeps_its_turns_and_a_later_version_is_named(name, tmp_path):
    text = (STORED / name).read_text()
    rows = list(map(json.loads, text.splitlines()[1:]))
    lengths = [(each.input_length, each.output_length) for each in load_trace(STORED / name).requests]
    assert lengths == [(row["input_length"], row["output_length"]) for row in rows]

    (tmp_path / name).write_text(text.replace('"format_version":1', '"format_version":99'))
    with pytest.raises(UsageError, match="line 1: `format_version` is 99, and this warmturn reads"):
        load_trace(tmp_path / name)


def test_runs_and_probes_are_reported(tmp_path):
    results = write_report([STORED], tmp_path / "report.html", tmp_path / "report.csv")
    assert sorted((len(run.records), run.summary.partial) for run in results.runs) == [(3, False), (12, False)]
    assert len({type(probe) for probe in results.probes}) == 3


def test_a_calibration_keeps_its_coefficients():
    path = STORED / "calibration.json"
    step_times = load_calibration(str(path)).step_times
    assert all(getattr(step_times, name) == value for name, value in json.loads(path.read_text())["step_times"].items())


def test_a_teams_file_keeps_its_teams():
    assert list(map(msgspec.structs.astuple, load_teams(STORED / "teams.toml"))) == [
        ("search", ("key-of-search", "next-key-of-search"), 3.0, "product"),
        ("checkout", ("key-of-checkout",), 0.5, "product"),
        ("legal", ("key-of-legal",), 1.0, None),
    ]


def test_a_fleet_file_keeps_its_layout(capsys):
    succeed("print-launch", "--fleet", STORED / "fleet.toml")
    printed = capsys.readouterr().out
    assert printed.count("vllm serve Qwen/Qwen3-Coder-30B-A3B-Instruct") == printed.count("NixlConnector") == 3
    assert "--decode-url http://127.0.0.1:31001" in printed
    assert "--port 8000 --mechanism pd-disaggregation --policy sticky" in printed
