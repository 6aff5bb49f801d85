"""The replayer and the probes on real vLLM and SGLang."""

import json
import os
import subprocess

import pytest
from support.engines import KV_BYTES_PER_TOKEN, ON_GPU, fleet_flags, installed, served
from support.http import send
from support.processes import succeed, wait_until_up
from support.traces import session, trace_file

from warmturn.cli.main import run
from warmturn.common.network import free_port
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.lookup import load_calibration
from warmturn.measure.stored import load_run
from warmturn.worker.settings import DEFAULT_MODEL

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="class", params=["vllm", "sglang"])
def engine(request, tmp_path_factory):
    """Each with a cache of about 3,000 tokens."""
    kind, folder = "sglang" if request.param == "sglang" else "nixl", tmp_path_factory.mktemp(request.param)
    with served(folder, kind, cache_tokens=3072, context=2048, is_pair=False) as fleet:
        fleet.direct.name = request.param
        yield fleet.direct


class TestOneServer:
    @pytest.mark.parametrize("prompt_format", ["ids", "chat"])
    def test_replay_sends_the_recorded_lengths_and_hits_on_generated_tokens(self, engine, tmp_path, prompt_format):
        # The first answer ends just past a block of 128, so only its own KV can fill that block.
        trace = trace_file(tmp_path, session("a", [244, 330, 400], output=20), session("b", [150, 200], output=20))
        flags = ["--router-url", engine.url, "--prompt-format", prompt_format, "--pool-poll-interval-s", 0.5]
        succeed("replay", "--trace", trace, "--output", tmp_path / "run.jsonl", *flags)

        records = {each["request_id"]: each for each in map(json.loads, (tmp_path / "run.jsonl").open())}
        for record in records.values():
            assert abs(record["prompt_tokens"] - record["input_length"]) <= (0 if prompt_format == "ids" else 6)
            assert record["output_tokens"] == 20 and record["tpot_s"] > 0
        assert records["a2"]["cached_tokens"] >= (256 if prompt_format == "ids" else 128)
        summary = json.loads((tmp_path / "run.jsonl.summary.json").read_text())
        assert engine.name in summary["versions"]
        assert not summary["lengths_drifted"]
        pools = list(map(json.loads, (tmp_path / "d-pool-timeseries.jsonl").open()))
        assert all(0 <= sample["used_share"] <= 1 for sample in pools)
        assert any(sample["running_requests"] and sample["used_share"] for sample in pools)

    @pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
    @pytest.mark.parametrize(
        ("prompt_format", "habits"),
        [
            ("messages", ["--header-mode", "claude-code", "--habit", "moving-marks", "--habit", "side-calls"]),
            ("responses", ["--header-mode", "codex", "--habit", "title-call"]),
        ],
    )
    def test_replay_speaks_agents_apis(self, engine, tmp_path, prompt_format, habits, stream):
        trace = trace_file(tmp_path, session("a", [244, 330], output=20))
        flags = ["--router-url", engine.url, "--prompt-format", prompt_format, *habits, stream]
        succeed("replay", "--trace", trace, "--output", tmp_path / "run.jsonl", *flags)

        stored = load_run(tmp_path / "run.jsonl")
        assert [record.prompt_tokens for record in stored.records] == pytest.approx([244, 330], abs=6)
        assert stored.records[1].cached_tokens >= 128
        assert {record.ttft_s is not None for record in stored.records} == {stream == "--stream"}
        # In these APIs SGLang takes nothing that would keep an answer going.
        short_answers = sum(record.output_tokens < 20 for record in stored.records)
        assert stored.summary.cut_short == short_answers
        assert engine.name == "sglang" or stored.summary.can_be_ranked

    def test_eviction_takes_the_oldest_prefixes(self, engine, tmp_path):
        flags = ["--warm-prefixes", 8, "--prefix-len", 272, "--pressure-len", 1500, "--probe-output-len", 2]
        succeed("probe eviction", "--base-url", engine.url, "--output", tmp_path / "eviction.json", *flags)
        result = json.loads((tmp_path / "eviction.json").read_text())
        cached = [request["cached_tokens"] for request in result["probe_requests"]]
        assert (cached[0], cached[-1]) == (256, 0)
        assert [len(ids) for ids in result["output_ids"]] == [2] * 8
        assert result["probe"]["total_retractions"] == 0
        assert result["capacity_tokens"] == pytest.approx(3072, abs=128)

    def test_calibrate_reads_the_server_and_refuses_a_flag_that_contradicts_it(self, engine, tmp_path, capsys):
        flags = ["--url", engine.url, "--longest-s", "6", "--output", str(tmp_path / "profile.json")]
        assert run(["calibrate", *flags, "--tp-size", "9"]) == 2
        assert "reports 1, and --tp-size says 9" in capsys.readouterr().err
        succeed("calibrate", *flags)
        profile = load_calibration(flags[-1])
        assert (profile.model, profile.engine) == (DEFAULT_MODEL, engine.name)
        assert profile.hardware.startswith("NVIDIA") if ON_GPU else profile.hardware == "CPU"
        assert (profile.types, profile.tp_size, profile.context_tokens) == (DataTypes(dtype="float32"), 1, 2048)
        assert profile.kv_bytes_per_token == KV_BYTES_PER_TOKEN
        assert profile.cache_bytes / KV_BYTES_PER_TOKEN == pytest.approx(3072, abs=128)
        chunks_and_blocks = {"vllm": (2048, 128), "sglang": (4096, None)}
        assert (profile.max_step_tokens, profile.block_tokens) == chunks_and_blocks[engine.name]

    def test_calibrate_refuses_a_server_that_has_another_client(self, engine, tmp_path, capsys):
        body = {"model": DEFAULT_MODEL, "prompt": [300] * 20, "max_tokens": 2000, "ignore_eos": True, "stream": True}
        other = send(f"{engine.url}/v1/completions", body)
        other.getresponse().readline()
        status = run(["calibrate", "--url", engine.url, "--output", str(tmp_path / "profile.json")])
        other.close()
        assert (status, "serving others" in capsys.readouterr().err) == (2, True)

    def test_a_prefill_on_the_same_worker_slows_decodes(self, engine, tmp_path):
        load = ["--decode-qps", 0.3, "--decode-prompt-tokens", 16, "--decode-output-tokens", 200, "--duration-s", 30]
        flags = ["--prefill-sizes", 1024, "--variants", "same,append", "--append-tokens", 128, "--injections", 1]
        flags += ["--start-delay-s", 17.2]
        succeed("probe interference", "--decode-endpoint", engine.url, "--out-dir", tmp_path, *load, *flags)
        same, append = json.loads((tmp_path / "sweep_meta.json").read_text())["windows"]
        assert same["interference_index"] > 1
        assert append["injection_cached_tokens"]["min"] >= 896


@pytest.mark.parametrize(
    ("kind", "mechanism"),
    [("nixl", "pd-colo"), ("mooncake", "pd-disaggregation"), ("sglang", "pd-colo"), ("sglang", "pd-disaggregation")],
)
def test_benchmark_live(tmp_path, kind, mechanism):
    trace = trace_file(tmp_path, session("a", [300, 450, 600]), session("b", [280, 420]))
    flags = ["--trace", trace, "--use-trace-as-sample", "--length-scale", 1, "--mechanism", mechanism]
    fleet = fleet_flags(kind, is_pair=mechanism != "pd-colo", direct_workers=2)
    succeed("benchmark-live", *fleet, *flags, "--output-root", tmp_path / "runs")

    (folder,) = tmp_path.glob(f"runs/*/{mechanism}")
    summary, states = (
        json.loads((folder / name).read_text()) for name in ("metrics.jsonl.summary.json", "workers.json")
    )
    computed = {name: state.get("computed_tokens", 0) for name, state in states.items()}
    assert (summary["requests"], summary["failed"], summary["simulated"]) == (5, 0, False)
    assert summary["settings"]["engine"] in summary["versions"]
    if mechanism == "pd-colo":
        assert (summary["routes"], set(computed)) == ({"direct": 5}, {"direct-0", "direct-1"})
        assert min(computed.values()) >= 280 and not any(each.get("received_tokens") for each in states.values())
    else:
        assert summary["routes"] == {"prefill": 5}
        assert computed["decode-0"] <= 5 and computed["prefill-0"] >= 1000


@pytest.mark.parametrize("reports_hits", [False, True])
def test_vllm_outside_development_mode_is_refused_until_it_is_mended(tmp_path, capsys, reports_hits):
    port = free_port()
    command = [installed("WARMTURN_VLLM"), "serve", DEFAULT_MODEL, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--enforce-eager", "--max-model-len", "1024", "--max-num-batched-tokens", "512"]
    command += ["--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes", str(2048 * KV_BYTES_PER_TOKEN)]
    if reports_hits:
        command.append("--enable-prompt-tokens-details")
    file = tmp_path / "profile.json"
    with subprocess.Popen(command, env=os.environ | {"VLLM_API_KEY": "secret"}) as server:
        try:
            flags = ["calibrate", "--url", wait_until_up(server, port, 900), "--output", str(file)]
            flags += ["--api-key", "secret"]
            assert run(flags) == 2
            assert "VLLM_SERVER_DEV_MODE=1" in capsys.readouterr().err
            status = run(
                [*flags, "--tp-size", "1", "--max-step-tokens", "512", "--dtype", "float32", "--longest-s", "6"]
            )
        finally:
            server.terminate()
    if reports_hits:
        assert load_calibration(str(file)).cache_bytes == 2048 * KV_BYTES_PER_TOKEN
    else:
        assert (status, file.exists()) == (2, False)
        assert "--enable-prompt-tokens-details" in capsys.readouterr().err
