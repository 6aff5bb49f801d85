"""CPU time and peak memory of `warmturn profile` on a team's transcripts, at each size.

python benchmarks/transcript_reading.py 1 10

It writes that many GB under the temporary folder, in the rows that the clients write, and removes them. Six in ten
sessions are Claude Code's, three are Codex's, and one is OpenCode's. Every size is read from the disk.
"""

import argparse
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

USERS = 300
MONTH_S = 30 * 86_400
START_S = 1_790_000_000
CODE = 'def step(self, items):\n    """Größe → size."""\n    return [item["name"] for item in items]\n' * 4000
SCHEMA = """
    CREATE TABLE session (id text PRIMARY KEY, parent_id text, time_created integer);
    CREATE TABLE message (id text PRIMARY KEY, session_id text, data text);
    CREATE TABLE part (id text PRIMARY KEY, message_id text, data text);
    CREATE INDEX message_session ON message (session_id);
    CREATE INDEX part_message ON part (message_id, id);
"""


class Turn(NamedTuple):
    sent_s: float
    answered_s: float
    input_length: int
    cached_tokens: int
    output_length: int
    tool_output: str


def make_turns(generator, tool_bytes):
    time_s = START_S + generator.uniform(0, MONTH_S)
    cached_tokens, input_length = 12_000, 15_000
    for _ in range(generator.randint(5, 150)):
        output_length = generator.randint(20, 900)
        tool_output = CODE[: int(generator.expovariate(1 / tool_bytes))]
        yield Turn(time_s, time_s + output_length / 60, input_length, cached_tokens, output_length, tool_output)
        time_s += output_length / 60 + generator.expovariate(1 / 20)
        cached_tokens = input_length
        input_length += output_length + len(tool_output) // 4


def new_id(generator):
    return str(uuid.UUID(int=generator.getrandbits(128)))


def stamp(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds")


def claude_code_rows(generator, session, turns):
    """A tool's result, then an answer of two blocks."""
    common = {"isSidechain": False, "cwd": "/home/user/project", "sessionId": session, "version": "2.1.0"}
    above = None
    for turn in turns:
        usage = {"input_tokens": 3, "cache_read_input_tokens": turn.cached_tokens, "output_tokens": turn.output_length}
        usage["cache_creation_input_tokens"] = turn.input_length - turn.cached_tokens - 3
        answer = {"id": f"msg_{new_id(generator)}", "role": "assistant", "usage": usage}
        answer["content"] = [{"type": "text", "text": CODE[: turn.output_length]}]
        result = {"role": "user", "content": [{"type": "tool_result", "content": turn.tool_output}]}
        for time_s, message in ((turn.sent_s, result), (turn.answered_s - 0.1, answer), (turn.answered_s, answer)):
            row = {"parentUuid": above, "uuid": new_id(generator), "type": message["role"], "message": message}
            above = row["uuid"]
            yield common | row | {"timestamp": stamp(time_s)}


def codex_rows(generator, session, turns):
    yield {"timestamp": stamp(turns[0].sent_s), "type": "session_meta", "payload": {"id": session}}
    total_tokens = 0
    for turn in turns:
        total_tokens += turn.input_length
        usage = {"input_tokens": turn.input_length, "cached_input_tokens": turn.cached_tokens}
        usage["output_tokens"] = turn.output_length
        counts = {"last_token_usage": usage, "total_token_usage": {"input_tokens": total_tokens}}
        for time_s, kind, payload in (
            (turn.sent_s, "response_item", {"type": "function_call_output", "output": turn.tool_output}),
            (turn.answered_s, "response_item", {"type": "function_call", "arguments": CODE[: 2 * turn.output_length]}),
            (turn.answered_s, "event_msg", {"type": "token_count", "info": counts}),
        ):
            yield {"timestamp": stamp(time_s), "type": kind, "payload": payload}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.write_bytes(msgspec.json.Encoder().encode_lines(list(rows)))


def write_opencode(path, session, turns):
    earlier_bytes = path.stat().st_size if path.exists() else 0
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path)
    database.executescript("PRAGMA synchronous = OFF;" + ("" if earlier_bytes else SCHEMA))
    database.execute("INSERT INTO session VALUES (?, NULL, ?)", (session, 1000 * turns[0].sent_s))
    for number, turn in enumerate(turns):
        tokens = {"input": turn.input_length - turn.cached_tokens, "output": turn.output_length}
        tokens["cache"] = {"read": turn.cached_tokens, "write": 0}
        message = {"role": "assistant", "tokens": tokens, "time": {"created": round(1000 * turn.sent_s)}}
        part = {"type": "tool", "state": {"output": turn.tool_output, "time": {"start": 1000 * turn.answered_s}}}
        name = f"{session}-{number}"
        database.execute("INSERT INTO message VALUES (?, ?, ?)", (name, session, json.dumps(message)))
        database.execute("INSERT INTO part VALUES (?, ?, ?)", (name, name, json.dumps(part)))
    database.commit()
    database.close()
    return path.stat().st_size - earlier_bytes


def generate(folder, size_bytes, tool_bytes):
    """Returns the turns and their prompt tokens."""
    generator = random.Random(0)
    turn_count = input_tokens = 0
    while size_bytes > 0:
        home, session = folder / f"user-{generator.randrange(USERS)}", new_id(generator)
        turns = list(make_turns(generator, tool_bytes))
        draw = generator.random()
        if draw < 0.6:
            path = home / f".claude/projects/project/{session}.jsonl"
            size_bytes -= write_rows(path, claude_code_rows(generator, session, turns))
        elif draw < 0.9:
            path = home / f".codex/sessions/rollout-{session}.jsonl"
            size_bytes -= write_rows(path, codex_rows(generator, session, turns))
        else:
            size_bytes -= write_opencode(home / ".local/share/opencode/opencode.db", session, turns)
        turn_count += len(turns)
        input_tokens += sum(turn.input_length for turn in turns)
    return turn_count, input_tokens


def evict(folder):
    """A small size would otherwise come from the page cache, and a large one from the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(gigabytes, tool_bytes):
    with tempfile.TemporaryDirectory() as name:
        team, output = Path(name) / "team", Path(name) / "profile.json"
        written = generate(team, gigabytes * 1e9, tool_bytes)
        evict(team)
        command = [sys.executable, "-m", "warmturn", "profile", "--trace", team, "--output", output]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        profile = json.loads(output.read_text())
    assert (profile["requests"], profile["input_tokens"]) == written
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"{gigabytes:g} GB, {profile['requests']:,} turns: {cpu_s:.1f} CPU s, {cpu_s / gigabytes:.1f} a GB", end="; ")
    print(f"{usage.ru_stime:.1f} s of that in the kernel", end="; ")
    print(f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB at the peak (target 1,000)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", type=float, nargs="+")
    parser.add_argument("--tool-bytes", type=int, default=3000, help="A tool's mean output. Less makes more turns")
    arguments = parser.parse_args()
    for size in arguments.gigabytes:
        measure(size, arguments.tool_bytes)
