import json
from types import SimpleNamespace

import pytest

from warmturn.cli.main import run


@pytest.fixture
def replay(tmp_path):
    def run_replay(trace, *flags):
        output = tmp_path / "out" / "metrics.jsonl"
        status = run(["replay", "--trace", str(trace), "--output", str(output), *map(str, flags)])
        if status == 2:
            return SimpleNamespace(status=status)

        def lines(name):
            return [json.loads(line) for line in output.with_name(name).read_text().splitlines()]

        records = {each["request_id"]: each for each in lines(output.name)}
        summary = json.loads(output.with_name("metrics.jsonl.summary.json").read_text())
        return SimpleNamespace(status=status, records=records, summary=summary, lines=lines, folder=output.parent)

    return run_replay
