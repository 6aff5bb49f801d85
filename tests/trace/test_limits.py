"""Under a cap of 2 GB, a huge or hostile file gets a result or one line."""

import gzip
import subprocess
import sys
import tarfile

import pytest

MB = 10**6
LOG_START = '{"timestamp": 1, "messages": ["\N{GRINNING FACE}'
SESSION_START = '{"block_size": 64, "note": "\N{GRINNING FACE}'
TRANSCRIPT_START = '{"type": "user", "sessionId": "s"}\n{"type": "user", "toolUseResult": '
ROLLOUT_START = '{"type": "event_msg", "payload": {}}\n{"type": "event_msg", "payload": '
CALL = '{"t": 0, "in": 10, "out": 1}'
ROW = '{"timestamp": 0, "input_length": 1, "output_length": 1}\n'
# The cap is on what is mapped beyond the libraries, whose share depends on the machine's cores.
LOAD = """
import resource, sys
from pathlib import Path
from warmturn.cli.main import run
import warmturn.jobs.traces
mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + int(sys.argv[1]),) * 2)
sys.exit(run(sys.argv[2:]))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")


def profile(folder, start, filler, size_mb, end, cap_mb=1700):
    """Gzip members may follow one another, so one is written many times."""
    member = gzip.compress(filler.encode() * (MB // len(filler)))
    path = folder / "trace.gz"
    path.write_bytes(gzip.compress(start.encode()) + member * size_mb + gzip.compress(end.encode()))
    return profile_under_cap(path, cap_mb)


def profile_under_cap(path, cap_mb=1700):
    command = [sys.executable, "-c", LOAD, str(cap_mb * MB), "profile", "--trace", path]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("start", "filler", "size_mb", "end", "cause"),
    [
        (LOG_START, "a", 600, '"]}', "limit of 512 MiB"),
        (LOG_START, "a", 70, '"]}', "limit of 64 MiB"),
        (LOG_START, "a", 60, '"]}', "limit of 10000000 tokens"),
        (LOG_START + '",', "[],", 60, "1]}", "objects and lists"),
        (LOG_START + '",', '"ab",', 60, "1]}", "8000000 values"),
        (LOG_START + '",', '{"type":"file"},', 20, "1]}", "limit of 10000000 tokens"),
        (LOG_START + '",', "[", 1, "", "nested too deeply"),
        ('{"block_size": 64,\n"requests": [', '{"t":0},', 100, "]}", "objects and lists"),
        ("\N{GRINNING FACE}", ";", 60, "", "limit of 1 MiB"),
        (TRANSCRIPT_START + '"', "a", 70, '"}', "limit of 64 MiB"),
        (TRANSCRIPT_START, "[", 1, "", "nested too deeply"),
        (ROLLOUT_START, "[", 1, "", "nested too deeply"),
        ("[", '{"t":0},', 60, "]", "objects and lists"),
        ("[", ROW.strip() + ",", 100, "{}]", "limit of 64 MiB"),
        ("", "\n", 5000, "", "blank lines in a row"),
    ],
)
def test_past_a_limit_a_file_is_refused_in_one_line(tmp_path, start, filler, size_mb, end, cause):
    result = profile(tmp_path, start, filler, size_mb, end)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr[-2000:]
    assert cause in result.stderr


def test_a_session_just_within_the_limit_is_read(tmp_path):
    result = profile(tmp_path, SESSION_START, "a", 530, f'", "requests": [{CALL}]}}')
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.parametrize("cap_mb", [30, 40])
@pytest.mark.parametrize(
    ("header", "row"), [("", ROW), ("arrived_at,num_prefill_tokens,num_decode_tokens\n", "1,900,900\n")]
)
def test_more_rows_than_memory_holds_are_refused_in_one_line(tmp_path, header, row, cap_mb):
    result = profile(tmp_path, header, row, 1000, "", cap_mb)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr[-2000:]
    assert "does not fit in memory" in result.stderr


def test_a_file_that_is_too_large_is_refused_unread(tmp_path):
    with (tmp_path / "sparse.jsonl").open("wb") as file:
        file.truncate(17 * 2**30)
    result = profile_under_cap(tmp_path / "sparse.jsonl")
    assert (result.returncode, result.stderr.count("\n"), "limit of 16 GiB" in result.stderr) == (2, 1, True)


@pytest.mark.parametrize(("kind", "cause"), [(tarfile.REGTYPE, "16 GiB"), (tarfile.GNUTYPE_LONGNAME, "1 MiB")])
def test_an_archive_is_refused_for_the_sizes_that_it_states(tmp_path, kind, cause):
    member = tarfile.TarInfo("session.jsonl")
    member.type, member.size = kind, 17 * 2**30
    (tmp_path / "huge.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(10_240))
    result = profile_under_cap(tmp_path / "huge.tar")
    assert (result.returncode, result.stderr.count("\n"), f"limit of {cause}" in result.stderr) == (2, 1, True)
