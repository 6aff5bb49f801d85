"""`calibrate` and the probes on workers that demand a key."""

import asyncio
import json
import os

from support.http import call
from support.processes import running, succeed, wait_until_up

from warmturn.cli.main import run
from warmturn.common.network import free_port
from warmturn.fleet.settings import FleetSettings
from warmturn.jobs.probing.probes import own_fleet
from warmturn.worker.settings import ModelSettings


def test_keyed_workers_are_measured_with_their_own_key(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source_port, destination_port, bootstrap_port = (free_port() for _ in range(3))
    worker = ["worker", "--engine", "timed", "--max-cache-tokens", 1024]
    keyed = os.environ | {"WARMTURN_WORKER_API_KEY": "for-workers"}
    with (
        running(*worker, "--port", source_port, "--bootstrap-port", bootstrap_port, env=keyed) as source,
        running(*worker, "--port", destination_port, env=keyed) as destination,
    ):
        url = wait_until_up(source, source_port)
        wait_until_up(destination, destination_port)
        assert run(["calibrate", "--url", url]) == 2
        assert "WARMTURN_WORKER_API_KEY" in capsys.readouterr().err

        monkeypatch.setenv("WARMTURN_API_KEY", "for-clients")
        monkeypatch.setenv("WARMTURN_WORKER_API_KEY", "for-workers")
        ports = ["--src-port", source_port, "--dst-port", destination_port, "--src-bp", bootstrap_port]
        succeed("probe transfer --sizes 64 --repeats 1 --out link.json", *ports)
        succeed("probe eviction --warm-prefixes 2 --pressure-len 50 --base-url", url)
        succeed("calibrate --url", url)
    assert json.loads((tmp_path / "link.json").read_text())["raw"][0]["pulled_tokens"] == 48
    assert not any(b"for-workers" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_worker_that_a_probe_starts_works_whatever_keys_are_set(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMTURN_API_KEY", "for-clients")
    monkeypatch.setenv("WARMTURN_WORKER_API_KEY", "for-workers")
    succeed("probe eviction --engine timed --warm-prefixes 2 --pressure-len 50 --output", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["failed"] == 0


def test_a_worker_that_a_probe_starts_answers_nobody_else(tmp_path):
    async def status_without_a_key():
        async with own_fleet(FleetSettings(direct_workers=1), ModelSettings(engine="timed"), tmp_path / "out") as own:
            return call(f"{own.workers[0].url}/kv/sessions").status

    assert asyncio.run(status_without_a_key()) == 401
