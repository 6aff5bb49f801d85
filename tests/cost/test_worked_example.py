"""The worked example of docs/planning.md is what the cost model computes."""

import re

import pytest
from support.manual import ROOT

from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import find_profile
from warmturn.cost.steps import decode_seconds, intake_seconds, prefill_seconds

PAGE = (ROOT / "docs/planning.md").read_text()
PROFILE = find_profile("h200", "Qwen/Qwen3-Coder-30B-A3B-Instruct", ServerConfig())
TIMES = PROFILE.step_times
SECONDS = {"": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def test_its_coefficients_are_the_estimates():
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) ?(ms|µs|ns|) \|", PAGE, re.MULTILINE)
    shown = {name: float(number) * SECONDS[unit] for name, number, unit in rows if hasattr(TIMES, name)}
    assert len(shown) == 12
    assert shown == pytest.approx({name: getattr(TIMES, name) for name in shown}, rel=0.005)


def test_its_results_are_the_formulas():
    prefill_s = prefill_seconds(TIMES, 50_000, 2000)
    intake_s = intake_seconds(TIMES, 52_000)
    assert f"| {1000 * decode_seconds(TIMES, 16, 16 * 50_000):.1f} ms |\n" in PAGE
    assert f"| {1000 * prefill_s:.1f} ms |\n" in PAGE
    assert f"= {1000 * (intake_s + prefill_s):.0f} ms." in PAGE
    assert f"{intake_s + prefill_seconds(TIMES, 0, 52_000, 8192):.2f} s." in PAGE
    assert f"= {round(PROFILE.cache_bytes // PROFILE.kv_bytes_per_token, -3):,}\n" in PAGE
