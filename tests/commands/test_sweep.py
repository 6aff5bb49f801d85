import csv
import json
import statistics

import pytest
from support.processes import succeed
from support.samples import AZURE
from support.traces import session, trace_file

from warmturn import api
from warmturn.cli.main import run
from warmturn.measure.stored import load_run
from warmturn.measure.sweeps import sweep_of
from warmturn.report.sweeps import GOODPUT, sweep_section

MECHANISMS = "pd-disaggregation,pd-colo,kvcache-centric"


@pytest.fixture
def trace(tmp_path):
    return trace_file(tmp_path, session("a", [3000, 3500]), session("b", [2000, 2100]), has_common_clock=False)


def swept(tmp_path, *flags):
    succeed("sweep", *flags, "--output-root", tmp_path / "sweeps")
    (folder,) = (tmp_path / "sweeps").iterdir()
    return folder


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def runs_in(folder):
    return [load_run(each) for each in sorted(folder.glob("run-*"))]


@pytest.mark.parametrize("command", ["sweep", "benchmark-live --engine timed"])
def test_runs_are_not_written_into_the_folder_that_is_the_trace(tmp_path, capsys, command):
    (tmp_path / "azure.csv").write_text(AZURE)
    assert run([*command.split(), "--trace", str(tmp_path), "--output-root", str(tmp_path / "runs")]) == 2
    assert "name another --output-root" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["azure.csv"]


def test_81_runs_make_nine_curves_a_small_page_and_a_column_for_all_that_varied(trace, tmp_path, capsys):
    vary = ["session-rate=600,60,6000", f"mechanism={MECHANISMS}", "policy=cost,sticky,default"]
    folder = swept(tmp_path, "--trace", trace, "--jobs", 1, *(f"--vary={each}" for each in vary))
    printed = capsys.readouterr()
    assert "81/81 session-rate 6000, kvcache-centric, default, seed 2" in printed.err
    assert printed.out.count("pd-colo, sticky, session-rate") >= 3
    rows = rows_of(folder / "report.csv")
    assert len({(row["session_rate"], row["mechanism"], row["policy"], row["seed"]) for row in rows}) == 81
    page = (folder / "report.html").read_text()
    assert (page.count("<svg"), page.count("<details"), len(page) < 3_000_000) == (2, 81, True)

    curves = sweep_of([each.summary for each in runs_in(folder)]).curves
    assert [[point.place for point in points] for points in curves.values()] == [[60, 600, 6000]] * 9
    wanted = ("60.0", "pd-colo", "cost")
    rates = [
        float(row["goodput_rps"]) for row in rows if (row["session_rate"], row["mechanism"], row["policy"]) == wanted
    ]
    spread = curves["pd-colo, cost"][0].mean_of(GOODPUT.of)
    assert (spread.mean, spread.deviation) == pytest.approx((statistics.fmean(rates), statistics.stdev(rates)))
    assert spread.deviation > 0


def test_other_processes_give_what_simulate_does(trace, tmp_path):
    flags = ["--trace", trace, "--no-gate", "--session-rate=60", "--extra-server-args", "--prefill-order shortest"]
    folder = swept(tmp_path, *flags, "--vary", "direct-workers=1,2", "--seeds", 1, "--seed", 4, "--jobs", 2)
    succeed("simulate", *flags, "--direct-workers", 2, "--seed", 4, "--output", tmp_path / "one.jsonl")
    assert (folder / "run-2" / "metrics.jsonl").read_text() == (tmp_path / "one.jsonl").read_text()
    settings = json.loads((folder / "run-2" / "metrics.jsonl.summary.json").read_text())["settings"]
    assert (settings["gate"], settings["extra_server_args"]) == (False, "--prefill-order shortest")
    assert "Each point has one seed" in (folder / "report.html").read_text()


def test_values_may_be_empty_or_hold_commas_and_a_flag_goes_to_the_mechanisms_that_use_it(trace, tmp_path):
    flags = ["--vary", 'policy-weights=,"load-gap=8,least-match=0.5"', "--vary", "mechanism=pd-colo,kvcache-centric"]
    flags += ["--policy", "cache-aware", "--kvcache-direct-max-uncached-tokens", 7, "--seeds", 1, "--jobs", 1]
    settings = [each.summary.settings for each in runs_in(swept(tmp_path, "--trace", trace, *flags))]
    assert [(each["policy_weights"], each["kvcache_direct_max_uncached_tokens"]) for each in settings] == [
        (weights, threshold) for weights in (None, "load-gap=8,least-match=0.5") for threshold in (None, 7)
    ]


def test_what_varied_stays_text_and_keeps_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1", "<script>$x^$"]
    for name in names:
        trace_file(tmp_path, session("<script>", [100, 200])).rename(name)
    flags = ["--engine", "vllm", "--vary", "extra-server-args=--api-key hush", "--seeds", 1, "--jobs", 1]
    folder = swept(tmp_path, "--vary", f"trace={','.join(names)}", *flags)
    assert [row["trace"] for row in rows_of(folder / "report.csv")] == ["'=1+1", names[1]]
    page = (folder / "report.html").read_text()
    assert ("<script" in page, "&lt;script&gt;$x^$</text>" in page) == (False, True)
    assert not any("hush" in file.read_text() for file in folder.rglob("*.*"))


def test_runs_made_one_by_one_get_the_same_curves(trace):
    loaded = api.load_trace(trace)
    points = [(workers, rate, seed) for workers in (1, 2) for rate in (60, 600) for seed in (0, 1)]
    summaries = [
        api.simulate(loaded, direct_workers=workers, session_rate=rate, seed=seed).summary
        for workers, rate, seed in points
    ]
    curves = sweep_of(summaries).curves
    assert {name: [len(point.summaries) for point in curve] for name, curve in curves.items()} == {
        "direct-workers 1": [2, 2],
        "direct-workers 2": [2, 2],
    }
    assert "it ties with direct-workers" in sweep_section(sweep_of(summaries)).verdict
    assert sweep_of(summaries[::4]) is None


def test_two_sweeps_share_a_curve_only_if_all_else_is_alike(trace):
    def curves(*cards):
        loads = zip(cards, ([60, 90], [600, 900]), strict=True)
        options = {"seeds": 1, "jobs": 1, "model_path": "Qwen/Qwen3-8B"}
        sweeps = [api.sweep(api.load_trace(trace), {"session_rate": x}, hardware=card, **options) for card, x in loads]
        return list(sweep_of([each.summary for runs in sweeps for each in runs]).curves)

    assert curves("h100", "h100") == ["all runs"]
    assert curves("h100", "h200") == ["hardware h100", "hardware h200"]


def test_curves_with_other_targets_get_no_verdict(trace):
    runs = api.sweep(api.load_trace(trace), {"slo_tpot_ms": [1, 50]}, seeds=2, jobs=1)
    assert sweep_section(sweep_of([each.summary for each in runs])).verdict is None


def test_a_run_that_fails_is_named_and_those_before_it_stay(trace, tmp_path, capsys):
    flags = ["--trace", trace, "--vary", "length-scale=1,500", "--seeds", 1, "--jobs", 1]
    assert run(["sweep", *map(str, flags), "--output-root", str(tmp_path / "sweeps")]) == 2
    assert "(with length-scale 500, seed 0)" in capsys.readouterr().err.splitlines()[-1]
    succeed("report", tmp_path / "sweeps", "--output", tmp_path / "page.html")
    assert [row["length_scale"] for row in rows_of(tmp_path / "page.csv")] == ["1.0"]


def test_a_report_names_the_eviction_that_made_a_turn_slow(tmp_path, capsys):
    trace = trace_file(tmp_path, session("a", [1500, 1900], think_s=100), session("b", [1800], start_s=50))
    flags = ["--direct-workers", 1, "--extra-server-args=--max-cache-tokens 2000", "--output", tmp_path / "run.jsonl"]
    succeed("simulate", "--trace", trace, *flags)
    succeed("report", tmp_path / "run.jsonl", "--output", tmp_path / "page.html")
    printed = capsys.readouterr().out
    (line,) = [line for line in printed.splitlines() if line.split()[:1] == ["a2"]]
    assert all(words in line for words in ("prefill ", "direct-0 evicted them between 0.", " s and 100."))
    assert "uncached tokens" not in printed, "cost has no threshold"


def test_replay_names_the_flag_that_a_router_url_excludes(trace, tmp_path, host, capsys):
    flags = ["--trace", trace, "--output", tmp_path / "run", "--router-url", host.timed_worker().url]
    assert run(["replay", *map(str, flags), "--mechanism", "kvcache-centric"]) == 2
    assert "leave out --mechanism, and name the run with --label" in capsys.readouterr().err
