"""Files as each version wrote them, on timed workers. They are never edited, and must keep opening."""

import json
from pathlib import Path

import pytest
from support.processes import succeed

from warmturn.api import UsageError, load_trace
from warmturn.cost.lookup import load_calibration
from warmturn.runs.reporting import write_report

STORED = Path(__file__).parent / "stored" / "version-1"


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
    assert [(len(run.records), run.summary.partial) for run in results.runs] == [(3, False)]
    assert len({type(probe) for probe in results.probes}) == 3


def test_a_calibration_keeps_its_coefficients():
    path = STORED / "calibration.json"
    step_times = load_calibration(str(path)).step_times
    assert all(getattr(step_times, name) == value for name, value in json.loads(path.read_text())["step_times"].items())


def test_a_fleet_file_keeps_its_layout(capsys):
    succeed("print-launch", "--fleet", STORED / "fleet.toml")
    printed = capsys.readouterr().out
    assert printed.count("vllm serve Qwen/Qwen3-Coder-30B-A3B-Instruct") == printed.count("NixlConnector") == 3
    assert "--decode-url http://127.0.0.1:31001" in printed
    assert "--port 8000 --mechanism pd-disaggregation --policy sticky" in printed
