"""Folders, archives and compressed files, and JSON in other layouts than a value on each line."""

import bz2
import gzip
import json
import lzma
import shutil
import tarfile

import pytest
from support.samples import AZURE, SAMPLES, json_lines
from support.traces import write_session

from warmturn.common.errors import UsageError
from warmturn.common.packing import zstd
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace, require_other_than_trace

JSON_FORMATS = [name for name, content in SAMPLES.items() if content.startswith("{")]
LOG = [{"timestamp": turn, "messages": ["word " * 100] * turn} for turn in (1, 2, 3)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder"


@pytest.mark.parametrize("packing", [gzip, bz2, lzma, zstd])
def test_any_usual_compression(read, packing):
    packed = packing.compress(AZURE.encode())
    assert read(packed) == read(AZURE)
    with pytest.raises(UsageError, match="damaged compressed file"):
        read(packed[:-9])


@pytest.mark.parametrize("name", JSON_FORMATS)
@pytest.mark.parametrize(
    "saved",
    [
        json.dumps,
        lambda rows: json.dumps(rows, indent=2),
        lambda rows: "\n".join(json.dumps(r, indent=2) for r in rows),
    ],
    ids=["an array", "an indented array", "indented rows"],
)
def test_rows_in_other_layouts(read, name, saved):
    assert read(saved([json.loads(line) for line in SAMPLES[name].splitlines()])) == read(SAMPLES[name])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_folder_that_holds_one_trace(read, folder, name):
    (folder / ("trace.jsonl" if name in JSON_FORMATS else "trace.csv")).write_text(SAMPLES[name])
    (folder / "manifest.json").write_text('{"rows": 5}')
    (folder / "README.md").write_text("A trace")
    assert load_trace(folder) == read(SAMPLES[name])


def test_a_log_that_was_rotated(read, folder):
    (folder / "log.1.jsonl.gz").write_bytes(gzip.compress(json_lines(*LOG[:2]).encode()))
    (folder / "log.jsonl").write_text(json_lines(LOG[2]))
    assert load_trace(folder) == read(json_lines(*LOG))
    (folder / "log.jsonl").write_text(json_lines(LOG[2], {"messages": ["a"]}))
    with pytest.raises(UsageError, match=r"log\.jsonl, line 2: .*`timestamp`"):
        load_trace(folder)


@pytest.mark.parametrize("other", ["Mooncake", "Dynamo"])
def test_files_with_clocks_of_their_own_are_not_joined(folder, other):
    (folder / "a.jsonl").write_text(SAMPLES["Mooncake"])
    (folder / "b.jsonl").write_text(SAMPLES[other])
    with pytest.raises(UsageError, match=r"a\.jsonl and .*b\.jsonl do not make one trace"):
        load_trace(folder)


def test_a_damaged_session_is_not_passed_over(folder):
    write_session(folder / "a.json")
    (folder / "b.json").write_text((folder / "a.json").read_text()[:-20])
    with pytest.raises(UsageError, match=r"b\.json"):
        load_trace(folder)


def test_an_earlier_output_is_no_input_and_an_input_is_no_output(folder):
    (folder / "log.jsonl").write_text(json_lines(*LOG))
    trace = load_trace(folder)
    write_trace(trace, folder / "ours.jsonl")
    assert load_trace(folder) == trace
    require_other_than_trace(folder / "ours.jsonl", folder)
    with pytest.raises(UsageError, match="would overwrite an input"):
        require_other_than_trace(folder / "log.jsonl", folder)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_as_its_folder(folder, tmp_path, kind):
    write_session(folder / "a.json")
    write_session(folder / "b.json")
    (folder / "._a.json").write_bytes(b"\x00\x05\xff")
    shutil.make_archive(tmp_path / "whole", kind, folder)
    (archive,) = tmp_path.glob("whole.*")
    assert load_trace(archive) == load_trace(folder)
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 8])
    with pytest.raises(UsageError, match="whole"):
        load_trace(archive)


def test_an_archives_links_and_outer_paths_are_not_followed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    session = write_session(tmp_path / "s.json")
    link = tarfile.TarInfo("link.json")
    link.type, link.linkname = tarfile.SYMTYPE, str(session)
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        archive.add(session, "../outside.json")
        archive.addfile(link)
    with pytest.raises(UsageError, match=r"odd\.tar has no sessions"):
        load_trace(tmp_path / "odd.tar")
    assert not list(folder.iterdir())
