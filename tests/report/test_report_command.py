"""`warmturn report` over real runs and probes, and its page in a real browser."""

import csv
import json
import shutil
from urllib.parse import urlsplit

import pytest
from support.browsers import dumped_page
from support.processes import succeed
from support.samples import AZURE
from support.traces import session, trace_file

from warmturn.cli.main import run

SCRIPT, FORMULA = "<script>document.title='run'</script>", "=1+1"
# The page forbids scripts, so it is measured from a frame around it.
FRAME = """<iframe src="report.html" style="width: %dpx; border: 0" onload="
    const page = this.contentDocument;
    document.body.textContent = JSON.stringify({
        title: page.title,
        scripts: page.scripts.length,
        text: page.body.innerText,
        fetched: this.contentWindow.performance.getEntriesByType('resource').length,
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        charts: [...page.querySelectorAll('svg')].map(chart => chart.getBoundingClientRect().height),
    })"></iframe>"""


@pytest.fixture(scope="module")
def results(module_host, tmp_path_factory):
    folder, first, second = tmp_path_factory.mktemp("results"), module_host.timed_worker(), module_host.timed_worker()
    trace, router = trace_file(folder, session("s", [100, 200])), module_host.router(direct=[first])
    for name, flags in {"a": [f"--label={SCRIPT}"], "b": [f"--label={FORMULA}"], "c": ["--length-scale=2"]}.items():
        succeed("replay", "--trace", trace, "--router-url", router.url, "--output", folder / name / "m.jsonl", *flags)
    ports = ["--src-port", urlsplit(first.url).port, "--dst-port", urlsplit(second.url).port]
    succeed("probe transfer --sizes 64,4096 --repeats 1", *ports, "--out", folder / "t.json", "--label", SCRIPT)
    eviction = "probe eviction --warm-prefixes 2 --pressure-len 50"
    succeed(eviction, "--base-url", first.url, "--output", folder / "e.json", "--label", FORMULA)
    interference = "probe interference --prefill-sizes 64 --duration-s 0.8 --injections 1 --start-delay-s 0.55"
    succeed(interference, "--decode-endpoint", first.url, "--out-dir", folder / "i", "--label", SCRIPT)
    succeed("report", folder, "--output", folder / "report.html")
    return folder


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_csv_has_a_row_for_everything_and_no_formula(results):
    rows = table(results / "report.csv")
    assert [(row["kind"], row["label"]) for row in rows] == [
        *[("run", label) for label in (SCRIPT, f"'{FORMULA}", "m")],
        *[("transfer", SCRIPT)] * 2,
        ("eviction", f"'{FORMULA}"),
        ("interference", SCRIPT),
    ]
    summary = json.loads((results / "a" / "m.jsonl.summary.json").read_text())
    assert (float(rows[0]["latency_s.p99"]), rows[0]["gb_per_s"]) == (summary["latency_s"]["p99"], "")
    assert {row["simulated"] for row in rows} == {"True"}


def test_only_runs_of_the_same_requests_are_ranked_together(results):
    page = (results / "report.html").read_text()
    assert (page.count("<h1"), page.count("on the same requests")) == (5, 1)


def test_timed_workers_that_were_started_by_hand_share_no_device(results):
    assert "take turns" not in (results / "report.html").read_text()


@pytest.mark.parametrize("width", [1200, 380])
def test_in_a_browser_labels_stay_text_and_charts_are_drawn(results, tmp_path, width):
    (results / "frame.html").write_text(FRAME % width)
    dumped = dumped_page((results / "frame.html").as_uri(), tmp_path, "--allow-file-access-from-files")
    seen = json.loads(dumped[dumped.index("{") : dumped.rindex("}") + 1].replace("&lt;", "<").replace("&gt;", ">"))

    assert (seen["title"].startswith("warmturn"), seen["scripts"], seen["fetched"], seen["overflow"]) == (True, 0, 0, 0)
    assert f"KV transfer, simulated speeds: {SCRIPT}" in seen["text"]
    assert f"Eviction, simulated speeds: {FORMULA}" in seen["text"]
    assert len(seen["charts"]) == 2 * 4 + 3 + 3
    assert min(seen["charts"]) > 40


def test_equal_labels_are_told_apart_and_a_killed_run_is_summed_up_again(results, tmp_path):
    for name in ("whole", "killed"):
        shutil.copytree(results / "c", tmp_path / name)
    records = tmp_path / "killed" / "m.jsonl"
    records.write_text(records.read_text()[:-30])
    succeed("report", tmp_path / "whole", records, "--output", tmp_path / "page.html", "--csv", tmp_path / "figures")
    assert [(row["label"], row["requests"], row["partial"]) for row in table(tmp_path / "figures")] == [
        ("m (whole)", "2", "False"),
        ("m (killed)", "1", "True"),
    ]
    assert "Mean time for a turn" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("t.json", '"format_version": 1', '"format_version": 2', "`format_version` is 2"),
        ("t.json", '"n_ok": 1', '"n_ok": []', "n_ok"),
        ("c/m.jsonl", '"turn":2', '"turn":"two"', "m.jsonl, line 2"),
        ("c/m.jsonl.summary.json", '"length_scale"', '"other"', "length_scale"),
    ],
)
def test_a_damaged_result_gets_one_line_and_no_page(results, tmp_path, capsys, file, old, new, cause):
    copy = shutil.copytree(results, tmp_path / "copy")
    (copy / file).write_text((copy / file).read_text().replace(old, new))
    assert run(["report", str(copy), "--output", str(tmp_path / "page.html")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "page.html").exists()


def test_a_file_beside_the_page_is_replaced_only_if_we_wrote_it(results, tmp_path, capsys):
    mine = tmp_path / "mine.csv"
    mine.write_text(AZURE)
    assert run(["report", str(results / "c"), "--output", str(tmp_path / "mine.html")]) == 2
    assert "mine.csv would be overwritten" in capsys.readouterr().err
    assert ([path.name for path in tmp_path.iterdir()], mine.read_text()) == (["mine.csv"], AZURE)

    succeed("report", results / "c", "--output", tmp_path / "mine.html", "--csv", mine)
    succeed("report", results / "t.json", "--output", tmp_path / "mine.html")
    assert {row["kind"] for row in table(mine)} == {"transfer"}


@pytest.mark.parametrize("taken", ["report.html", "report.csv"])
def test_a_report_with_no_name_takes_a_free_one(results, tmp_path, monkeypatch, capsys, taken):
    monkeypatch.chdir(tmp_path)
    (tmp_path / taken).write_text("mine")
    succeed("report", results / "t.json")
    assert "Report: report-2.html\nFigures: report-2.csv" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {taken, "report-2.html", "report-2.csv"}
    assert (tmp_path / taken).read_text() == "mine"
