"""The package as a user installs it: outside the checkout, with no extra. It needs a package index."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

REPOSITORY = Path(__file__).parents[1]
# Nothing may be found through the checkout.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


def output_of(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(REPOSITORY, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git", ".venv", "outputs"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "--all"], ["commit", "--message", "All"], ["clean", "-dfX"]):
        output_of(*git, *words, cwd=folder)
    return folder


def requirement_for(source, clone, folder):
    if source == "git":
        return f"git+{clone.as_uri()}"
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, clone, cwd=folder)
    (wheel,) = folder.glob("warmturn-*.whl")
    return wheel


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_with_no_extra_the_main_job_runs_on_timed_workers(clone, tmp_path, source):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv" / "bin"
    output_of(programs / "pip", "install", requirement_for(source, clone, tmp_path), cwd=tmp_path)
    (package,) = tmp_path.glob("venv/lib/*/site-packages/warmturn")
    assert files_in(package) == files_in(clone / "src" / "warmturn")
    assert not package.with_name("torch").exists()

    printed = output_of(programs / "warmturn", "benchmark-live", "--engine", "timed", cwd=tmp_path)
    (page,) = tmp_path.glob("outputs/live/*/report.html")
    assert str(page.relative_to(tmp_path)) in printed
    summaries = [json.loads(path.read_text()) for path in page.parent.glob("*/metrics.jsonl.summary.json")]
    assert len(summaries) > 1
    for summary in summaries:
        assert summary["requests"] > 0 and summary["failed"] == 0
        assert summary["label"] in page.read_text()

    on_real_workers = [programs / "warmturn", "benchmark-live"]
    refused = subprocess.run(on_real_workers, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert refused.returncode == 2 and "`worker` extra" in refused.stderr
