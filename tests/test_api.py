import json
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
from support.http import complete
from support.processes import running, succeed, wait_until_up
from support.traces import session, trace_file

from warmturn import api
from warmturn.common.network import free_port

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def trace(tmp_path):
    return trace_file(tmp_path, session("a", [3000, 3500]), session("b", [2000, 2100]))


def test_a_simulation_gives_what_the_command_writes_and_prints_nothing(trace, tmp_path, capsys):
    run = api.simulate(api.load_trace(str(trace)), mechanism="pd-colo", direct_workers=2, slo_tpot_ms=1, hardware=None)
    assert capsys.readouterr() == ("", "")
    flags = ["--mechanism", "pd-colo", "--direct-workers", 2, "--slo-tpot-ms", 1]
    succeed("simulate", "--trace", trace, *flags, "--output", tmp_path / "run")
    assert msgspec.json.decode(msgspec.json.encode(run.records)) == list(map(json.loads, (tmp_path / "run").open()))
    assert run.summary.attainment == 0


def test_a_fleet_file_gives_the_workers_and_the_policy_unless_one_is_named(trace, tmp_path):
    fleet = tmp_path / "fleet.toml"
    fleet.write_text('model-path = "Qwen/Qwen3-8B"\nhardware = "h20"\ndirect-workers = 3\npolicy = "sticky"\n')
    summary = api.simulate(api.load_trace(trace), fleet=fleet).summary
    assert [worker.profile.hardware for worker in summary.workers] == ["H20"] * 3
    assert summary.label.endswith("sticky")
    assert api.simulate(api.load_trace(trace), fleet=str(fleet), policy="cost").summary.label.endswith("cost")
    with pytest.raises(api.UsageError, match="--direct-workers does not go with --fleet"):
        api.simulate(api.load_trace(trace), fleet=fleet, direct_workers=2)


def test_a_class_decides_where_each_turn_goes(trace):
    class Last(api.Policy):
        def pick(self, candidates, situation):
            return candidates[-1]

    run = api.simulate(api.load_trace(trace), policy=Last, direct_workers=3)
    assert {record.worker for record in run.records} == {"direct-2"}


@dataclass
class Nth(api.Policy):
    place: int = 0

    def pick(self, candidates, situation):
        return candidates[self.place]


def workers_of(runs):
    return [{record.worker for record in run.records} for run in runs]


def test_a_policy_may_be_an_instance_and_its_weights_a_dict_whose_whole_numbers_stay_whole(trace):
    ways = [{"policy": Nth(place=1)}, {"policy": Nth, "policy_weights": {"place": 2}}]
    ways += [{"policy": Nth(place=1), "policy_weights": "place=0"}]
    runs = [api.simulate(api.load_trace(trace), direct_workers=3, **way) for way in ways]
    assert workers_of(runs) == [{"direct-1"}, {"direct-2"}, {"direct-0"}]
    with pytest.raises(api.UsageError, match=r"place is a whole number, not 1\.5"):
        api.simulate(api.load_trace(trace), policy=Nth, policy_weights={"place": 1.5})


def test_a_sweep_gives_the_runs_of_simulate_and_prints_nothing(trace, capsys):
    loaded = api.load_trace(trace)
    runs = api.sweep(loaded, {"session_rate": [60, 600]}, seeds=2, seed=5, jobs=1)
    varied = [run.summary.settings["varied"] for run in runs]
    assert varied == [{"session_rate": rate, "seed": seed} for rate in (60, 600) for seed in (5, 6)]
    assert [run.records for run in runs] == [api.simulate(loaded, **each).records for each in varied]
    assert capsys.readouterr() == ("", "")


def test_a_sweep_takes_policies_that_no_other_process_can_import(trace):
    class Local(Nth):
        pass

    runs = api.sweep(api.load_trace(trace), {"policy": [Local(1), Local(2)]}, seeds=1, jobs=2, direct_workers=3)
    assert workers_of(runs) == [{"direct-1"}, {"direct-2"}]


def test_runs_are_saved_for_the_command_or_reported_at_once(trace, tmp_path):
    runs = [api.simulate(api.load_trace(trace), direct_workers=count) for count in (1, 2)]
    api.save(runs[0], tmp_path / "saved" / "run.jsonl")
    succeed("report", tmp_path / "saved", "--output", tmp_path / "one.html")
    assert "Slowest turns of kvcache-centric, cost" in (tmp_path / "one.html").read_text()
    api.report(runs, tmp_path / "both.html")
    assert "kvcache-centric, cost (2)" in (tmp_path / "both.html").read_text()
    assert '"direct_workers"' in (tmp_path / "both.csv").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"direct_worker": 2}, "--direct-worker is no key"),
        ({"session_rate": "fast"}, "--session-rate: Expected `float"),
        ({"engine": "vllm", "disk_gb_per_s": 6}, "--disk-gb-per-s needs --disk-cache-bytes"),
        ({"policy": "fastest"}, "takes one of default, sticky"),
        ({"policy": "no_such_module:Mine"}, "PYTHONPATH"),
        ({"policy": "json:loads"}, "no subclass"),
    ],
)
def test_a_mistake_is_named(trace, options, cause):
    with pytest.raises(api.UsageError, match=cause):
        api.simulate(api.load_trace(trace), **options)


def test_the_router_serves_a_policy_from_another_module(host):
    port, workers = free_port(), [f"--direct-url={host.timed_worker().url}" for _ in range(2)]
    policy = ["--policy", "own_policy:StayUnlessQueued", "--policy-weights", "longest-queue-s=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])}
    with running("route", *workers, *policy, "--port", port, env=environment) as router:
        url = wait_until_up(router, port)
        chosen = [complete(url, [ord(name)] * 50, session=name).headers["x-warmturn-worker"] for name in "abba"]
    assert chosen == ["direct-0", "direct-1", "direct-1", "direct-0"]
