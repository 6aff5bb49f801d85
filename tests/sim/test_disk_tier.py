"""Sessions that come back after the device and the host have let go of them."""

import json

import pytest
from support.processes import succeed
from support.traces import session, trace_file

from warmturn.sim import search

MODEL, TOKEN_BYTES, TOKENS = "Qwen/Qwen3-8B", 147_456, 20_000
ENGINE = ["--engine", "vllm", "--kv-plugin", "--model-path", MODEL]
SMALL_MEMORY = ["--kv-cache-bytes", 65_000 * TOKEN_BYTES, "--host-cache-bytes", 70_000 * TOKEN_BYTES]


@pytest.fixture
def returns(tmp_path):
    def legs_of(*flags, apart_s=100):
        """Two sessions pause while four others pass through, and come back so far apart."""
        sleepers = [
            session(f"sleeper{index}", (TOKENS, TOKENS + 500), 1, start_s=100 * index, think_s=think_s)
            for index, think_s in enumerate((1000, 900 + apart_s))
        ]
        others = [session(f"other{index}", (TOKENS,), 1, start_s=200 + 100 * index) for index in range(4)]
        trace, output = trace_file(tmp_path, *sleepers, *others), tmp_path / "run.jsonl"
        succeed("simulate", "--trace", trace, *ENGINE, *SMALL_MEMORY, "--direct-workers", 1, "--output", output, *flags)
        records = [json.loads(line) for line in output.read_text().splitlines()]
        return [each["legs"][0] for each in records if each.get("input_length") == TOKENS + 500]

    return legs_of


def test_without_it_they_are_computed_afresh(returns):
    assert [leg["cached_tokens"] for leg in returns()] == [0, 0]


@pytest.mark.parametrize(("flags", "bytes_per_s"), [([], 6e9), (["--disk-gb-per-s", 1.5], 1.5e9)])
def test_a_read_takes_its_bytes_over_the_rate(returns, flags, bytes_per_s):
    legs = returns("--disk-cache-bytes", "1TB", *flags)
    assert [leg["disk_tokens"] for leg in legs] == pytest.approx([TOKENS] * 2, abs=64)
    assert [leg["pull_s"] for leg in legs] == pytest.approx([TOKENS * TOKEN_BYTES / bytes_per_s] * 2, rel=0.01)


def test_reads_share_the_bandwidth(returns):
    first, second = sorted(leg["pull_s"] for leg in returns("--disk-cache-bytes", "1TB", apart_s=0))
    assert second == pytest.approx(2 * first, rel=0.05)


def test_it_keeps_to_its_size(returns):
    assert [leg["cached_tokens"] for leg in returns("--disk-cache-bytes", 75_000 * TOKEN_BYTES)] == [0, 0]


@pytest.mark.slow
def test_a_plan_says_what_it_gains_whether_or_not_it_was_planned(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search, "_DAY_RUNS", 1)
    sessions = [session(name, range(TOKENS, TOKENS + 4000, 200), 20, think_s=4) for name in "abc"]
    flags = ["--trace", trace_file(tmp_path, *sessions, has_common_clock=False), *ENGINE, *SMALL_MEMORY]
    flags += ["--direct-workers", 1, "--mechanism", "kvcache-centric", "--screen-turns", 200, "--confirm-turns", 200]
    flags += ["--seeds", 1, "--jobs", 1, "--disk-gb-per-s", 20, "--output", tmp_path / "plan.json"]
    # A turn that is computed afresh is late.
    flags += ["--slo-ttft-s", 0.4, "--slo-ttft-prefill-factor", 0, "--attainment", 0.8, "--no-gate"]

    def plan(*more):
        succeed("plan", *flags, "--write-fleet", tmp_path / "fleet.toml", *more)
        ranking = json.loads((tmp_path / "plan.json").read_text())
        printed = " ".join(capsys.readouterr().out.split())
        return ranking["candidates"][0]["sessions_per_hour"], ranking["disk_gain"], printed

    rate, gain, printed = plan()
    assert gain["with_disk"] > 1.2 * gain["without_disk"] == 1.2 * rate
    assert "A disk tier of 4 TB at 20 GB/s for each worker (--disk-cache-bytes) would give" in printed
    assert "disk" not in (tmp_path / "fleet.toml").read_text().replace(tmp_path.name, "")

    rate, gain, printed = plan("--disk-cache-bytes", "1TB")
    assert rate == gain["with_disk"] > 1.2 * gain["without_disk"]
    assert "Its disk tier of 1 TB at 20 GB/s for each worker gives" in printed
    assert "SimpleCPUOffloadConnector" in printed
    assert 'disk-cache-bytes = "1TB"' in (tmp_path / "fleet.toml").read_text()
