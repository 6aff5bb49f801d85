"""The README and the guides work as they are typed, and every link in the docs leads somewhere.

A page's `sh` blocks run in order, in one shell. One whose first line is `# Needs ...` is only parsed.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest
from support import agent_clients, session_files
from support.hosting import Host
from support.manual import GUIDES, PAGES, ROOT, anchors_of, blocks_of, links_of, shell_blocks_of
from support.namespaces import on_private_network
from support.orchard import CLIENTS
from support.processes import WARMTURN
from support.scripted import USUAL_ANSWER, scripted_fleet

from warmturn.cli.commands import app

AGENTS = {"Claude Code": "claude", "Codex": "codex", "OpenCode": "opencode"}
NEEDS = {"a network", "vLLM", "a GPU", "GPUs", "a cluster", "running servers", *AGENTS}

# Added to a command that would otherwise take minutes.
CHEAPER = {
    "plan": "--screen-turns 100 --confirm-turns 200 --seeds 1 --jobs 1",
    "sweep": "--jobs 1",
    "benchmark-live": "--max-requests 20 --time-scale 100",
}

# What each page tells its reader to look for.
PROMISED = {
    "README": [r"Ideal reuse +\d"],
    "deploying": ['"object":"text_completion"', '"state":"draining"', "vllm serve Qwen/"],
    "existing-servers": [r'(x-warmturn-worker: \S+)\n"cached_tokens":0\n\1\n"cached_tokens":1\d{3}\n'],
    "experimenting": ["18 runs", "sticky", "Report: outputs/sweep/", "Report: outputs/live/"],
    "sizing": [r"Ideal reuse +9\d", r"Workers +\d+ direct", "Serves", "Bound by", "--session-rate", "vllm serve Qwen/"],
    "slow-turns": [r'gate_binds\{bound="cache".*\} 1', '"first_byte_s":', "evicted them"],
}


def by_name(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def runnable_blocks_of(page):
    return [block for block in shell_blocks_of(page) if not block.needs]


@pytest.fixture
def home(tmp_path):
    """A user's home folder, with some sessions of Claude Code, and `warmturn` in its `bin`."""
    session_files.restore(ROOT / "tests/trace/sessions/claude-code-2.1", tmp_path)
    cases = "".join(f'{command}) set -- "$@" {flags};; ' for command, flags in CHEAPER.items())
    program = tmp_path / "bin" / "warmturn"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\ncase $1 in {cases}esac\nexec {shlex.join(WARMTURN)} "$@"\n')
    program.chmod(0o755)
    return tmp_path


def save_files(page, home):
    for block in blocks_of(page):
        if block.file_name:
            path = home / block.file_name.removeprefix("~/")
            path.parent.mkdir(exist_ok=True)
            path.write_text(block.text)


def type_in(blocks, home, **variables):
    """Returns what they printed. The last `wait` holds a page to stopping all that it started."""
    script = "".join(block.text for block in blocks) + "wait\n"
    inherited = {name: os.environ[name] for name in ("PYTHONPATH", "LANG") if name in os.environ}
    environment = inherited | variables | {"HOME": str(home), "PATH": f"{home}/bin:{os.environ['PATH']}"}
    transcript = home / "transcript.txt"
    with transcript.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    with suppress(subprocess.TimeoutExpired):
        shell.wait(280)
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    assert shell.wait() == 0, transcript.read_text()
    return transcript.read_text()


@pytest.mark.slow
@by_name(list(filter(runnable_blocks_of, GUIDES)))
def test_a_guide_runs_as_it_is_typed(page, home):
    if not all(map(shutil.which, ["curl", "jq", "openssl"])):
        pytest.skip("needs curl, jq and openssl")
    save_files(page, home)

    # The guides name fixed ports, which may be taken on this machine's own network.
    printed = on_private_network([], lambda _: type_in(runnable_blocks_of(page), home))

    for promise in PROMISED[page.stem]:
        assert re.search(promise, printed), f"{promise} is not in:\n{printed}"


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_that_is_set_up_as_the_guide_says_is_answered(agent, home):
    name = AGENTS[agent]
    variable, _, _ = CLIENTS[name]
    (home / "bin" / name).symlink_to(agent_clients.find_client(variable, name))
    page = ROOT / "docs/guides/agents.md"
    save_files(page, home)
    blocks = [block for block in shell_blocks_of(page) if block.needs == [agent]]

    def work(_):
        with Host() as host:
            options = {"port": 8000, "api_key": agent_clients.KEY}
            _, (worker,) = scripted_fleet(host, 1, router_options=options, model="coder")
            return type_in(blocks, home, WARMTURN_API_KEY=agent_clients.KEY), worker.turns

    printed, turns = on_private_network([], work)

    assert USUAL_ANSWER in printed
    assert {turn.body["model"] for turn in turns} == {"coder"}


@by_name(GUIDES)
def test_a_block_that_is_not_run_needs_what_a_test_lacks(page):
    blocks = blocks_of(page)
    assert {need for block in blocks for need in block.needs} <= NEEDS
    # Commands under any other label would be neither run nor parsed.
    assert all(block.language in ("sh", "text") or block.file_name for block in blocks)


@by_name(list(filter(shell_blocks_of, PAGES)))
def test_our_commands_on_a_page_parse(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    for block in shell_blocks_of(page):
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        for program, *arguments in block.commands():
            if program == "warmturn":
                app.parse_args(arguments, print_error=False, exit_on_error=False)
            elif program == "make":
                targets = [word for word in arguments if "=" not in word]
                assert set(targets) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@by_name(PAGES)
def test_every_link_leads_somewhere(page):
    for path, anchor in links_of(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page_of_the_docs():
    linked = {ROOT / path for path, _ in links_of(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) <= linked
