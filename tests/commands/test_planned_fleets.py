"""A planned fleet starts with what the plan counted on, and its file says what it holds for."""

import json
import tomllib

import msgspec
import pytest
from support.http import complete
from support.processes import running, succeed, wait_until_up
from support.traces import session, trace_file

from warmturn import api
from warmturn.cli import main
from warmturn.common.network import free_port
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import find_profile
from warmturn.fleet.file import load_fleet
from warmturn.modelling.ideal_prefill import named_ideal_prefill
from warmturn.sim import search

MODEL = "Qwen/Qwen3-Coder-30B-A3B-Instruct"
QUICK = ("--screen-turns", 50, "--confirm-turns", 50, "--seeds", 1, "--jobs", 1, "--policy", "sticky")
ONE = ("--direct-workers", 1, "--mechanism", "pd-colo")


@pytest.fixture
def trace(tmp_path):
    return trace_file(tmp_path, session("a", [30_000, 31_000], think_s=3), has_common_clock=False)


@pytest.fixture
def planned(trace, tmp_path, monkeypatch):
    # No test here reads the rate.
    monkeypatch.setattr(search, "_DAY_RUNS", 1)

    def fleet_file(*flags):
        succeed("plan", "--trace", trace, *QUICK, *flags, "--write-fleet", tmp_path / "fleet.toml")
        return tmp_path / "fleet.toml"

    return fleet_file


@pytest.fixture
def calibration(tmp_path):
    def file_of(types, **changes):
        profile = find_profile("h200", MODEL, ServerConfig(types=types))
        profile = msgspec.structs.replace(profile, types=types, **changes)
        (tmp_path / "profile.json").write_bytes(msgspec.json.encode(profile))
        return tmp_path / "profile.json"

    return file_of


def commands_of(fleet, capsys):
    capsys.readouterr()
    succeed("print-launch", "--fleet", fleet)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        (
            "vllm",
            "--max-num-batched-tokens 8192 --max-num-seqs 512 --max-model-len 262144 "
            f"--kv-cache-memory-bytes {675_776 * 98_304} --enable-prefix-caching",
        ),
        (
            "sglang",
            "--chunked-prefill-size 8192 --max-running-requests 512 --context-length 262144 "
            "--mem-fraction-static 0.85 --max-total-tokens 675776",
        ),
        ("builtin", "--max-step-tokens 8192 --max-running-requests 128 --max-cache-tokens 675776"),
    ],
)
def test_a_plan_for_an_h200_launches_and_simulates_as_one(planned, trace, capsys, engine, flags):
    fleet = planned(*ONE, "--engine", engine, "--model-path", MODEL, "--hardware", "h200")
    assert flags in commands_of(fleet, capsys)
    assert load_fleet(fleet).planned_hardware == "h200"
    stated = tomllib.loads(fleet.read_text())
    assert (stated["model-path"], stated["hardware"], stated["kv-cache-dtype"]) == (MODEL, "h200", "auto")

    worker = api.simulate(api.load_trace(trace), fleet=fleet).summary.workers[0].profile
    assert (worker.hardware, worker.capacity_tokens) == ("H200", 675_776)
    assert main.run(["simulate", "--fleet", str(fleet), "--hardware", "h100"]) == 2
    assert "holds for H200, and --hardware h100 is H100" in capsys.readouterr().err


def test_each_role_gets_its_own_cache_and_a_context_that_fits_it(planned, capsys):
    split = ["--prefill-workers", 1, "--decode-tp-size", 2, "--mechanism", "pd-disagg"]
    fleet = planned(*split, "--engine", "vllm", "--model-path", MODEL, "--extra-server-args=--max-num-seqs 7")
    prefill, decode = [line for line in commands_of(fleet, capsys).splitlines() if "vllm serve" in line]
    assert f"--max-model-len 113664 --kv-cache-memory-bytes {113_728 * 98_304}" in prefill
    assert "--max-model-len 262144" in decode
    assert decode.count("--max-num-seqs") == 1


def test_a_plan_launches_the_types_and_limits_of_its_calibration(planned, calibration, trace, tmp_path, capsys):
    types = DataTypes(quantization="fp8", kv_cache_dtype="fp8")
    profile = calibration(types, engine="vllm", max_step_tokens=2048, context_tokens=65_536, cache_bytes=3 * 2**33)
    fleet = planned(*ONE, "--hardware", profile, "--output", tmp_path / "plan.json")
    commands = commands_of(fleet, capsys)
    for flag in ("--kv-cache-dtype fp8", "--quantization fp8", "batched-tokens 2048", "--max-model-len 65536"):
        assert flag in commands
    assert f"vllm serve {MODEL}" in commands
    assert f"--kv-cache-memory-bytes {3 * 2**33}" in commands
    settings = json.loads((tmp_path / "plan.json").read_text())["settings"]
    assert (settings["model"], settings["gpu"], settings["data_types"]) == (MODEL, "H200", "fp8 weights and fp8 KV")
    assert api.simulate(api.load_trace(trace), fleet=fleet).summary.workers[0].profile.capacity_tokens == 2**19

    profile.unlink()
    assert commands_of(fleet, capsys) == commands


def test_a_calibration_of_an_eager_vllm_holds_only_for_one(planned, calibration, trace, capsys):
    eager = calibration(DataTypes(), engine="vllm", is_eager=True)
    assert commands_of(planned(*ONE, "--hardware", eager), capsys).count("--enforce-eager") == 1

    def simulate(profile, arguments):
        return api.simulate(api.load_trace(trace), hardware=profile, extra_server_args=arguments)

    assert simulate(eager, "--enforce-eager").summary.requests == 2
    with pytest.raises(api.UsageError, match="was measured with --enforce-eager"):
        simulate(eager, "--no-enforce-eager")
    with pytest.raises(api.UsageError, match="needs a calibration of such a server"):
        simulate(calibration(DataTypes(), engine="vllm"), "--enforce-eager")


def test_a_planned_file_sets_the_ttft_target_of_a_live_run(planned, trace):
    fleet = planned(*ONE, "--engine", "vllm", "--model-path", "Qwen/Qwen3-8B", "--hardware", "h20")
    assert named_ideal_prefill(load_fleet(fleet), None).basis == "Qwen/Qwen3-8B on H20"


@pytest.mark.parametrize("engine", ["builtin", "vllm", "sglang"])
def test_a_plan_prints_commands_that_take_their_key_from_the_shell(planned, capsys, monkeypatch, engine):
    monkeypatch.setenv("WARMTURN_API_KEY", "for-clients")
    fleet = planned(*ONE, "--engine", engine)
    printed = capsys.readouterr().out
    commands = commands_of(fleet, capsys)
    assert '"${WARMTURN_WORKER_API_KEY:?}"' in commands
    assert commands.strip() in printed


def test_a_calibration_of_a_cpu_launches_on_one_with_its_cache(planned, calibration, capsys):
    profile = calibration(DataTypes(dtype="float32"), hardware="CPU, 2 cores", cache_bytes=3 * 2**33)
    commands = commands_of(planned(*ONE, "--hardware", profile), capsys)
    assert all(flag in commands for flag in ("--device cpu", "--dtype float32", f"--kv-cache-bytes {3 * 2**33}"))
    assert main.run(["simulate", "--hardware", str(profile), "--device", "cuda"]) == 2


def test_a_file_and_a_calibration_must_agree(calibration, trace, tmp_path):
    fleet = tmp_path / "fleet.toml"

    def simulate(text, profile):
        fleet.write_text(f'engine = "vllm"\nhardware = "h200"\n{text}')
        return api.simulate(api.load_trace(trace), fleet=fleet, hardware=profile)

    same_model = f'model-path = "{MODEL}"'
    assert simulate(same_model, calibration(DataTypes(), hardware="NVIDIA H200")).summary.requests == 2
    with pytest.raises(api.UsageError, match="holds for H200"):
        simulate(same_model, calibration(DataTypes(), hardware="NVIDIA H20"))
    with pytest.raises(api.UsageError, match="only for the data types that it measured"):
        simulate(same_model, calibration(DataTypes(kv_cache_dtype="fp8")))
    with pytest.raises(api.UsageError, match=f"was measured on {MODEL}"):
        simulate("", calibration(DataTypes()))


def test_a_context_that_the_engine_would_not_start_with_is_not_planned(trace, capsys):
    flags = ["--engine", "vllm", "--model-path", "Qwen/Qwen3-8B", "--extra-server-args=--max-model-len 128K"]
    assert main.run(["plan", "--trace", str(trace), *flags]) == 2
    assert "and Qwen/Qwen3-8B has 40960" in capsys.readouterr().err


def test_a_planned_file_is_served(planned, tmp_path):
    port = free_port()
    ports = ["--router-port", port, "--direct-port-base", free_port()]
    fleet = planned(*ONE, *ports, "--engine", "timed", "--model-path", MODEL, "--hardware", "h200")
    with running("serve", "--fleet", fleet, "--output-root", tmp_path) as server:
        assert complete(wait_until_up(server, port), [1] * 50).headers["x-warmturn-worker"] == "direct-0"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n" + "a." * 40_000 + "b = 1", "line 2: keys have no dots"),
        ("[" + '"a" . ' * 40_000 + "b]", "line 1: keys have no dots"),
        ('x = """\n"""\ny = {' + "'#'." * 40_000 + "b = 1}", "line 3: keys have no dots"),
        ("".join(f"[t{number}]\n" for number in range(100_001)), "over 100000 lines"),
        ("x = " + "[" * 100_000, "not valid TOML"),
        ("k" * 80_000 + " = 1", "line 1: k{100} is no key"),
    ],
    ids=["key", "table", "inline", "many", "nested", "long"],
)
def test_a_file_that_would_take_all_memory_is_refused(tmp_path, text, cause):
    (tmp_path / "fleet.toml").write_text(text)
    with pytest.raises(api.UsageError, match=cause):
        load_fleet(tmp_path / "fleet.toml")


def test_dots_in_strings_and_comments_are_no_keys(tmp_path):
    text = '# a.b.c\nhost = \'10.0.0.2\' # d.e.f\nmodel-path = """\n/a.b.\\"c.d"""\nlink-gb-per-s = 2.5\n'
    (tmp_path / "fleet.toml").write_text(text)
    assert load_fleet(tmp_path / "fleet.toml").model.model_path == '/a.b."c.d'


def test_under_pd_colo_workers_that_are_named_by_phase_keep_the_direct_ones_arguments_and_pins(planned, capsys):
    workers = ("--prefill-workers", 1, "--decode-workers", 1, "--mechanism", "pd-colo")
    fleet = planned("--engine", "vllm", *workers, "--direct-extra-server-args=--max-num-seqs=7")
    commands = commands_of(fleet, capsys)
    assert commands.count("--max-num-seqs=7") == commands.count("--kv-cache-memory-bytes") == 2


def test_a_programs_plan_reads_a_fleet_file_and_does_not_write_over_it(trace, tmp_path):
    fleet = tmp_path / "given.toml"
    fleet.write_text('engine = "vllm"\ndirect-workers = 2\n')
    with pytest.raises(api.UsageError, match="would overwrite an input"):
        api.plan(api.load_trace(trace), users=2, fleet=fleet, write_fleet=fleet)
    with pytest.raises(api.UsageError, match="plan finds the counts of workers"):
        api.plan(api.load_trace(trace), users=2, fleet=fleet)
