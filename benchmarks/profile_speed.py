"""`warmturn profile` beside `json.load`, and how its time grows with a trace.

python benchmarks/profile_speed.py CLAUDE_CODE_FOLDER MOONCAKE_FILE
"""

import cProfile
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from warmturn.trace.agents import make_agent_trace
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace
from warmturn.trace.profile import profile_of
from warmturn.trace.settings import AgentTraceSettings

REPEATS = 3
# It keeps nothing, and is timed without its start. Ours is timed as a whole command.
JSON_LOAD = """
import json, pathlib, sys, time
started_s = time.perf_counter()
for path in pathlib.Path(sys.argv[1]).rglob("*.json"):
    json.load(path.open())
print(time.perf_counter() - started_s)
"""


def whole_command(folder):
    """Seconds and peak megabytes."""
    started_s = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "warmturn", "profile", "--trace", folder], stdout=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started_s, usage.ru_maxrss * 1024 / 1e6


def seconds_to_profile(path, times=1):
    started_s = time.perf_counter()
    for _ in range(times):
        requests = profile_of(load_trace(path), 2048).requests
    return (time.perf_counter() - started_s) / times, requests


def calls_to_profile(path):
    """A measure of work that no other load on the machine can change."""
    profiler = cProfile.Profile()
    profiler.runcall(seconds_to_profile, path)
    return pstats.Stats(profiler).total_calls


def growth(name, small, large):
    """In turns, and for equally long, so that a machine's slow spells fall on both."""
    pairs = [(seconds_to_profile(small, times=10), seconds_to_profile(large)) for _ in range(REPEATS)]
    (small_s, few), (large_s, many) = map(min, zip(*pairs, strict=True))
    print(f"{name}: {few} requests {small_s:.2f} s, {many} requests {large_s:.2f} s", end=": ")
    print(f"{large_s / small_s:.1f} times the time for {many / few:.1f} times the requests", end=", ")
    print(f"and {calls_to_profile(large) / calls_to_profile(small):.1f} times the function calls")


def generated(folder, **options):
    path = folder / "-".join(map(str, options.values()))
    write_trace(make_agent_trace(AgentTraceSettings(**options)), path)
    return path


def main(claude_code, mooncake):
    runs = [
        (*whole_command(claude_code), float(subprocess.check_output([sys.executable, "-c", JSON_LOAD, claude_code])))
        for _ in range(REPEATS)
    ]
    ours_s, megabytes, theirs_s = map(statistics.median, zip(*runs, strict=True))
    print(f"profile {ours_s:.2f} s and {megabytes:.0f} MB (target 600); json.load {theirs_s:.2f} s", end="; ")
    print(f"ratio {ours_s / theirs_s:.2f} (target 2)")
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), Path(mooncake).read_text().splitlines(keepends=True)
        (folder / "tenth").write_text("".join(rows[: len(rows) // 10]))
        growth("Mooncake", folder / "tenth", Path(mooncake))
        growth("More sessions", *(generated(folder, session_count=count) for count in (1000, 10_000)))
        growth("Longer sessions", *(generated(folder, session_count=8, turns_per_session=n) for n in (1500, 15_000)))


if __name__ == "__main__":
    main(*sys.argv[1:])
