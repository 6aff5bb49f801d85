"""A short seeded round of each. For a long one, see support/fuzzing.py."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.samples import AZURE

from warmturn import api
from warmturn.wire.prometheus import MetricsPage

ROUNDS = {"traces": 1500, "fleets": 600, "calibrations": 100, "streams": 1500, "transfers": 100}


@pytest.mark.parametrize("target", ROUNDS)
def test_spoilt_input_is_refused_in_the_parsers_own_way(target):
    command = [sys.executable, "-m", "support.fuzzing", target, str(ROUNDS[target])]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_time_with_thousands_of_digits_is_refused_with_its_line(tmp_path):
    (tmp_path / "trace").write_text(AZURE.replace("23:59:58", f"23:{'9' * 5000}:58"))
    with pytest.raises(api.UsageError, match="line 2"):
        api.load_trace(tmp_path / "trace")


def test_a_metrics_page_with_an_endless_timestamp_tells_nothing():
    assert MetricsPage(b"load 4 " + b"9" * 400).total("load") is None
