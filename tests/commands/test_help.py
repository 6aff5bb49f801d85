"""`--help`, and the reference that is made from the same flags."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import run, succeed

from warmturn.cli import main
from warmturn.cli.commands import COMMANDS, app
from warmturn.cli.flags import flags_of_command
from warmturn.routing.config import Mechanism
from warmturn.routing.policies.catalogue import POLICIES

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    def printed(*words):
        succeed(*words)
        return capsys.readouterr().out

    return printed


def described_in(text):
    return re.findall(r"(?m)^  (--[\w-]+|[A-Z]+)(?: [A-Z]+)?(?:  |\n {30})", text)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_examples_that_parse_and_a_few_flags_and_names_all_the_others(help_of, name):
    summary, examples, common, *groups = help_of(name, "--help").split("\n\n")
    assert " ".join(summary.split()) == COMMANDS[name].summary
    title, *lines = examples.splitlines()
    assert title == "Examples:" and lines
    for line in lines:
        assert line.startswith(f"  warmturn {name}")
        app.parse_args(shlex.split(line)[1:], print_error=False, exit_on_error=False)
    assert described_in(common) == COMMANDS[name].common_flags.split()
    assert len(described_in(common)) < 10
    others = {flag.name for flag in flags_of_command(COMMANDS[name])} - set(described_in(common))
    assert others <= set(" ".join(groups).split())


@pytest.mark.parametrize("name", ["print-launch", "print-values", "serve", "benchmark-live"])
def test_the_fleet_of_each_example_can_be_launched(name, capsys):
    for example in COMMANDS[name].examples:
        if "--fleet" not in example:
            succeed("print-launch", *example.replace("--trace sessions/", "").split())
            assert "# router, on 127.0.0.1" in capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_all_describes_each_flag_once(help_of, name):
    flags = flags_of_command(COMMANDS[name])
    assert sorted(described_in(help_of(name, "--help=all"))) == sorted(flag.name for flag in flags)
    assert [flag.name for flag in flags if len(flag.meaning.split()) < 3] == []


def test_help_for_one_group_or_flag_has_its_default_and_choices(help_of):
    assert described_in(help_of("replay", "--help=Targets"))[0] == "--slo-ttft-s"
    dtype = " ".join(help_of("worker", "--help=dtype").split())
    assert dtype.endswith("One of auto, bfloat16, float16, float32. [default: auto]")
    assert "[default: 8000, or a free one in" in " ".join(help_of("serve", "--help=router_port").split())
    assert help_of("route", "--help=gate").split()[:2] == ["--no-gate", "Turn"]


def test_help_names_every_mechanism_and_policy(help_of):
    words = re.findall(r"[\w-]+", help_of("route", "--help=routing"))
    assert {*Mechanism, *POLICIES} <= set(words)


def test_a_key_after_a_mistyped_flag_is_not_repeated(capsys):
    for words in (["route", "--api-kye=hunter2"], ["--api-key=hunter2", "route"]):
        assert main.run(words) == 2
        assert "hunter2" not in capsys.readouterr().err


def test_the_first_help_lists_every_command_and_imports_none():
    done = run("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(f"\n  {name}  " in done.stdout for name in COMMANDS)
    assert set(re.findall(r"warmturn\.(\w+)", done.stderr)) == {"cli", "common"}


def test_no_commands_help_imports_a_heavy_library():
    script = """
import sys
from warmturn.cli.main import COMMANDS, run
for name in COMMANDS:
    assert run([*name.split(), "--help"]) == 0
print(*sys.modules, file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"aiohttp", "matplotlib", "numpy", "torch", "zmq"}.isdisjoint(done.stderr.split())


def test_the_reference_has_the_flags_of_the_source():
    script = REPOSITORY / "scripts" / "update-flag-reference"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
