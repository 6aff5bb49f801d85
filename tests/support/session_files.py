"""Session files that real clients write, beside what the worker behind the router saw of the same turns.

This writes one folder of tests/trace/sessions again, with all text and paths replaced:

    PYTHONPATH=tests python -m support.session_files claude "$(which claude)" tests/trace/sessions/claude-code-2.1
"""

import json
import re
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

from support.hosting import Host
from support.namespaces import on_private_network
from support.orchard import CLIENTS, MAIN_TASK, plant_orchard
from support.scripted import scripted_fleet
from support.scripted_apis import Answer

LONG_TASK = "Write at length."
KEPT_FILES = (
    ".claude/projects/**/*.json*",
    ".codex/sessions/**/*.jsonl",
    ".local/share/opencode/storage/session/*/*.json",
    ".local/share/opencode/storage/message/*/*.json",
    ".local/share/opencode/storage/part/*/*.json",
)
DATABASE = ".local/share/opencode/opencode.db"
# The fields that hold kinds, ids, times and versions. Every other string is replaced.
_KEPT_FIELD = re.compile(
    r"(sub)?type|role|(.*_)?(uu)?id|.*(Id|ID|Uuid|UUID)|requestRef|timestamp|(cli_)?version|source|trigger|stop_reason"
    r"|finish|mode|agent|status|history_mode"
)
_DEEPEST_LEVEL = 5


class Recorder:
    """The scripted model, which notes each turn that it answers."""

    def __init__(self, model):
        self.model = model
        self.writes_at_length = False
        self.seen = []

    def __call__(self, turn):
        is_long = self.writes_at_length and bool(turn.body.get("tools"))
        content = "word " * 10_000 if is_long else self.model(turn)
        self.seen.append((time.time(), turn, None if is_long else len(Answer(content).tokens)))
        return content

    def interrupt(self, ask, options):
        """Ctrl-C, once an answer has begun to stream."""

        def is_streaming():
            return any(tokens is None and time.time() > arrival_s + 1.5 for arrival_s, _, tokens in self.seen)

        self.writes_at_length = True
        ask(LONG_TASK, options, stop_when=is_streaming)
        self.writes_at_length = False

    def turns(self):
        """An interrupted one has no output length."""
        return [
            {
                "arrival_s": round(arrival_s - self.seen[0][0], 3),
                "input_length": turn.prompt_tokens,
                "output_length": output_tokens,
                "cached_tokens": turn.cached_tokens,
                "has_tools": bool(turn.body.get("tools")),
            }
            for arrival_s, turn, output_tokens in self.seen
        ]


def _go_on_in_claude_code(ask, recorder, home):
    ask("A second question.", ["--continue"])
    ask("A question in a fork.", ["--continue", "--fork-session"])
    recorder.interrupt(ask, ["--continue"])
    ask("A question after the break.", ["--continue"])
    ask("/compact", ["--continue"])
    ask("A question after compaction.", ["--continue"])


def _go_on_in_codex(ask, recorder, home):
    thread = min(home.glob(".codex/sessions/**/*.jsonl")).stem[-36:]
    ask("A second question.", ["resume", thread])
    if "fork" in ask("--help", []):
        ask("A question in a fork.", ["fork", thread])
    recorder.interrupt(ask, ["resume", thread])
    ask("A question after the break.", ["resume", thread])
    limit = recorder.seen[-1][1].prompt_tokens - 1000
    ask("A question after compaction.", ["-c", f"model_auto_compact_token_limit={limit}", "resume", thread])


def _go_on_in_opencode(ask, recorder, home):
    if (home / DATABASE).exists():
        ask("A question in a fork.", ["--continue", "--fork"])
    recorder.interrupt(ask, ["--continue"])
    ask("A question after the break.", ["--continue"])
    ask("A question after compaction.", ["--continue"], context_tokens=recorder.seen[-1][1].prompt_tokens + 900)


_GO_ON = {"claude": _go_on_in_claude_code, "codex": _go_on_in_codex, "opencode": _go_on_in_opencode}


def record(client, command, home):
    """A tool loop with a sub-agent, which is resumed, forked, interrupted and compacted. Then a new session."""
    _, run_client, model_class = CLIENTS[client]
    recorder = Recorder(model_class(plant_orchard(home / "project")))

    def work(_):
        with Host() as host:
            router, _ = scripted_fleet(host, 1, script=recorder, prefill_s=1.0, token_s=0.01)
            run = partial(run_client, command, router.url, home=home)

            def ask(task, options, **more):
                return run(task, options=options, **more)

            ask(MAIN_TASK, [])
            _GO_ON[client](ask, recorder, home)
            ask(f"{MAIN_TASK} Once more.", [])

    on_private_network([], work)
    return recorder.turns()


def assert_has_turns_seen(trace, seen):
    """Every turn of an agent that was answered, once, and nothing that was not sent."""
    read = Counter((each.input_length, each.output_length, each.cached_tokens) for each in trace.requests)

    def counts(turns):
        return Counter((turn["input_length"], turn["output_length"] or 0, turn["cached_tokens"]) for turn in turns)

    assert counts(turn for turn in seen if turn["has_tools"] and turn["output_length"]) <= read <= counts(seen)


def without_text(value, field="", level=0):
    if isinstance(value, str):
        return value if _KEPT_FIELD.fullmatch(field) and re.fullmatch(r"[\w:.-]*", value) else "text"
    if isinstance(value, list):
        return [without_text(each, field, level + 1) for each in value[:2] if level < _DEEPEST_LEVEL]
    if isinstance(value, dict):
        kept = (name for name in value if level < _DEEPEST_LEVEL and re.fullmatch(r"\w+", name))
        return {name: without_text(value[name], name, level + 1) for name in kept}
    return value


def _rewritten(text):
    return json.dumps(without_text(json.loads(text)), separators=(",", ":"))


def _dump_without_text(database):
    """SQL for the three tables that hold sessions."""
    with closing(sqlite3.connect(database)) as original, closing(sqlite3.connect(":memory:")) as copy:
        for table in ("session", "message", "part"):
            copy.execute(original.execute("SELECT sql FROM sqlite_master WHERE name = ?", [table]).fetchone()[0])
            rows = original.execute(f"SELECT * FROM {table}")
            columns = [column[0] for column in rows.description]
            for row in rows:
                cells = [
                    _rewritten(cell) if column == "data" else without_text(cell, column)
                    for column, cell in zip(columns, row, strict=True)
                ]
                copy.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(cells))})", cells)
        return "\n".join(copy.iterdump()) + "\n"


def save(home, turns, folder):
    """`files.json` maps each path in the home folder to its rows, and `seen.json` has the turns."""
    files = {}
    for path in sorted(path for pattern in KEPT_FILES for path in home.glob(pattern)):
        name = re.sub(r"projects/[^/]+", "projects/-project", path.relative_to(home).as_posix())
        texts = [path.read_text()] if path.suffix == ".json" else path.read_text().splitlines()
        files[name] = list(map(_rewritten, texts))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    entries = (f"{json.dumps(name)}: [\n" + ",\n".join(rows) + "\n]" for name, rows in files.items())
    (folder / "files.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
    (folder / "seen.json").write_text("[\n" + ",\n".join(map(json.dumps, turns)) + "\n]\n")
    if (home / DATABASE).exists():
        (folder / "opencode.sql").write_text(_dump_without_text(home / DATABASE))


def restore(folder, home):
    """Puts a saved folder's files where the client had them, and returns the turns that the worker saw."""
    for name, rows in json.loads((folder / "files.json").read_text()).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        indent = 2 if name.endswith(".json") else None
        (home / name).write_text("".join(json.dumps(row, indent=indent) + "\n" for row in rows))
    if (folder / "opencode.sql").exists():
        (home / DATABASE).parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(home / DATABASE)) as database:
            database.executescript((folder / "opencode.sql").read_text())
    return json.loads((folder / "seen.json").read_text())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save(Path(scratch), record(sys.argv[1], sys.argv[2], Path(scratch)), Path(sys.argv[3]))
