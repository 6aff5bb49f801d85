"""Each example runs, and prints what the docs say that it does. Each benchmark loads."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example(example):
    printed = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    assert printed.strip() and any(printed in page.read_text() for page in ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("benchmark_file", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.stem)
def test_a_benchmark_still_finds_what_it_imports(benchmark_file, monkeypatch):
    monkeypatch.syspath_prepend(benchmark_file.parent)
    assert any(map(callable, runpy.run_path(str(benchmark_file)).values()))
