import json

import pytest
from support.mocks import event, playing, streaming

from warmturn.cli.main import run
from warmturn.probes.interference import summarise_cell
from warmturn.probes.results import InterferenceRow

SHORT = "--duration-s 1 --start-delay-s 0.55 --injections 2 --injection-interval-s 0.2 --decode-qps 10"


@pytest.fixture
def probe(tmp_path):
    def run_probe(*flags):
        status = run(["probe", "interference", "--out-dir", str(tmp_path), *SHORT.split(), *map(str, flags)])
        return status, json.loads((tmp_path / "sweep_meta.json").read_text())

    return run_probe


def rows_of(cell):
    return [json.loads(line) for line in (cell / "metrics.jsonl").read_text().splitlines()]


def test_each_variant_injects_where_it_says(host, probe, tmp_path):
    decoder, other = (host.timed_worker(model_path="Qwen/Qwen3-8B", kv_cache_bytes="8GiB") for _ in range(2))
    flags = ["--decode-endpoint", decoder.url, "--prefill-endpoint", f"{other.url}/v1", "--prefill-sizes", 4096]
    flags += ["--variants", "different,same,append", "--append-tokens", 96, "--label", "mine"]
    status, sweep = probe(*flags, "--decode-prompt-tokens", 20, "--decode-output-tokens", 25)
    assert (status, sweep["label"], sweep["simulated"]) == (0, "mine", True)

    expected = {"different": (other.url, 0), "same": (decoder.url, 0), "append": (decoder.url, 4000)}
    for window, (variant, injected) in zip(sweep["windows"], expected.items(), strict=True):
        cell = tmp_path / variant / "p4096"
        assert json.loads((cell / "run_window.json").read_text()) == window
        decodes, prefills = (
            [row for row in rows_of(cell) if row["workload"] == name] for name in ("decode", "prefill")
        )
        assert [(row["input_length"], row["actual_output_tokens"]) for row in decodes] == [(20, 25)] * 10
        assert [(row["endpoint"], row["cached_tokens"]) for row in prefills] == [injected] * 2
        due_s = [row["t_dispatch_unix"] - row["lateness_s"] - window["t_start_unix"] for row in prefills]
        assert due_s == pytest.approx([0.55, 0.75], abs=0.005)
    # A timed worker sleeps at least this long for such a prefill.
    assert sweep["windows"][1]["longest_chunk_gap_s"] > 0.09
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        ([event(text="a"), 0.12, event(text="b", finish_reason="length", usage={"completion_tokens": 2})], None),
        ([event(token_ids=[1]), 0.12, event(token_ids=[2], finish_reason="length")], None),
        ([event(token_ids=[1, 2], finish_reason="length")], "no decode had timings"),
    ],
)
def test_tokens_are_timed_from_ids_or_text_and_a_cell_without_timings_is_an_error(host, probe, parts, error):
    server = host.mock({"/v1/completions": streaming(playing(*parts))})
    status, sweep = probe("--decode-endpoint", server.url, "--model", "m", "--prefill-sizes", 64)
    (window,) = sweep["windows"]
    assert (status, window["interference_index"] is None, sweep["model"]) == (bool(error), bool(error), "m")
    assert error is None or error in window["error"]


def test_the_index_sets_decodes_that_overlap_against_those_that_do_not():
    def row(workload, start_s, end_s, ttft_s=0.0, tpot_s=None):
        times = {"t_dispatch_unix": start_s, "t_finish_unix": end_s, "latency_s": end_s - start_s, "ttft_s": ttft_s}
        unsaid = dict.fromkeys(InterferenceRow.__struct_fields__)
        return InterferenceRow(**unsaid | times | {"workload": workload, "tpot_s": tpot_s})

    before, across = row("decode", 0, 4, tpot_s=0.01), row("decode", 4, 7, tpot_s=0.06)
    queued = row("decode", 5.5, 9, ttft_s=1, tpot_s=0.03)
    window = summarise_cell([before, across, queued, row("prefill", 5, 6)], {}, 0, 9)
    assert (window.interference_index, window.error) == (pytest.approx(3), None)
    assert "no decode overlapped" in summarise_cell([before, row("prefill", 5, 6)], {}, 0, 9).error


def test_with_no_endpoint_it_starts_workers_and_takes_the_sizes_that_fit(probe):
    status, sweep = probe("--engine", "timed", "--variants", "different")
    assert (status, [window["prefill_size"] for window in sweep["windows"]]) == (0, [1024, 2048])
    assert len({server["url"] for server in sweep["servers"]}) == 2


def test_an_append_that_finds_nothing_cached_is_an_error(host, probe):
    answer = playing(event(token_ids=[1]), 0.12, event(token_ids=[2], finish_reason="length"))
    flags = ["--decode-endpoint", host.mock({"/v1/completions": streaming(answer)}).url, "--model", "m"]
    status, sweep = probe(*flags, "--prefill-sizes", 64, "--variants", "append")
    assert (status, "did not find its context cached" in sweep["windows"][0]["error"]) == (1, True)
