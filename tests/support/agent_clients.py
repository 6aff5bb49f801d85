"""Claude Code, Codex and OpenCode, each set up to talk to one URL and to nothing else.

WARMTURN_CLAUDE_CODE, WARMTURN_CODEX and WARMTURN_OPENCODE name their commands. Otherwise PATH is searched.
"""

import json
import os
import shutil
import signal
import subprocess

import pytest
from support.http import eventually
from support.scripted import MODEL

KEY = "made-up-key"


def find_client(variable, command):
    return os.environ.get(variable) or shutil.which(command) or pytest.skip(f"install {command}, or set {variable}")


def claude_code(command, url, task, home, options=(), stop_when=None):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": MODEL,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return _run([command, "--print", *options, task], home, environment, stop_when)


def codex(command, url, task, home, options=(), stop_when=None):
    settings = home / ".codex"
    settings.mkdir(exist_ok=True)
    (settings / "config.toml").write_text(f"""
        model = "{MODEL}"
        model_provider = "router"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        [model_providers.router]
        name = "router"
        base_url = "{url}/v1"
        env_key = "ROUTER_KEY"
        wire_api = "responses"
    """)
    return _run([command, "exec", "--skip-git-repo-check", *options, task], home, {"ROUTER_KEY": KEY}, stop_when)


def opencode(command, url, task, home, options=(), stop_when=None, context_tokens=None):
    limit = {"limit": {"context": context_tokens, "output": 1000}} if context_tokens else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {MODEL: {"name": MODEL} | limit},
    }
    settings = {"provider": {"router": provider}, "model": f"router/{MODEL}", "autoupdate": False, "share": "disabled"}
    environment = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    }
    return _run([command, "run", *options, task], home, environment, stop_when)


def _run(arguments, home, environment, stop_when):
    """In `home`'s folder `project`, with none of the caller's settings or keys. At `stop_when` it gets Ctrl-C."""
    with subprocess.Popen(
        arguments,
        cwd=home / "project",
        env={"PATH": os.environ["PATH"], "HOME": str(home)} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as client:
        try:
            if stop_when:
                eventually(stop_when, 240)
                os.killpg(client.pid, signal.SIGINT)
            printed, errors = client.communicate(timeout=240)
        except BaseException:
            os.killpg(client.pid, signal.SIGKILL)
            raise
    assert stop_when or client.returncode == 0, printed + errors
    return printed
