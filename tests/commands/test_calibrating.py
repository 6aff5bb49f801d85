"""`calibrate` writes what the worker is, or refuses."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from support import disguises
from support.disguises import CAPACITY_TOKENS, MODEL, relaying, sglang, vllm
from support.http import call, eventually, send
from support.mocks import fixed
from support.processes import succeed

from warmturn.cli.main import run
from warmturn.cost.configs import find_config
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.lookup import load_calibration, types_of
from warmturn.cost.steps import decode_seconds
from warmturn.probes import idleness, timings

KV_BYTES = 147_456
DRAFTS = 'vllm:spec_decode_num_drafts_total{engine="0"}'
DRAFTS_AT_A_POSITION = 'vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="0"}'
DESCRIBING = ("--tp-size", 2, "--max-step-tokens", 512, "--dtype", "bfloat16")


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(idleness, "_SETTLE_S", 0.3)
    monkeypatch.setattr(timings, "_DECODED_TOKENS", 12)
    monkeypatch.setattr(timings, "_MIXED_TOKENS", (64,))
    monkeypatch.setattr(timings, "_MIXED_REPEATS", 1)


def calibrate(*workers_and_flags):
    words = [word for each in workers_and_flags for word in (["--url", each.url] if hasattr(each, "url") else [each])]
    return run(["calibrate", *map(str, words)])


def profile_of(*workers_and_flags):
    assert calibrate(*workers_and_flags, "--output", "profile.json") == 0
    return load_calibration("profile.json")


@pytest.fixture
def refusal(capsys):
    def line_of(*workers_and_flags):
        assert calibrate(*workers_and_flags, "--output", "refused.json") == 2
        assert not Path("refused.json").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return line_of


def small_worker(host, **options):
    return host.timed_worker(**{"max_cache_tokens": 2048} | options)


def test_vllm_in_development_mode_is_read_whole(host, capsys):
    model_config = {"quantization": "fp8", "enforce_eager": True}
    config = {"parallel_config": {"tensor_parallel_size": 16}, "model_config": model_config}
    # An alias that names another model, and a cache that its blocks overstate.
    server = vllm(host, config=config, card={"id": "Qwen/Qwen3-32B"}, cache={"kv_cache_size_tokens": 2000})
    profile = profile_of(server)
    assert (profile.model, profile.engine, profile.hardware) == (MODEL, "vllm", "NVIDIA H200")
    assert (profile.tp_size, profile.kv_copies, profile.max_step_tokens) == (16, 2, 2048)
    assert profile.types == DataTypes(dtype="bfloat16", quantization="fp8")
    assert profile.is_eager
    assert profile.cache_bytes == 2 * 2000 * KV_BYTES
    assert max(point.cached_tokens for point in profile.points if point.kind == "prefill") == 512
    assert "25 GB/s after 5 ms, assumed" in capsys.readouterr().out


@pytest.mark.parametrize("is_async", [True, False])
def test_vllm_says_whether_it_schedules_ahead_and_is_timed_beside_decodes(host, capsys, is_async):
    profile = profile_of(vllm(host, config={"scheduler_config": {"async_scheduling": is_async}}))
    assert profile.step_times.has_async_scheduling == is_async
    assert {point.kind for point in profile.points} == {"prefill", "decode", "mixed_prefill", "mixed_step"}
    assert "Step, 64 new tokens after" in capsys.readouterr().out


def test_a_timed_worker_is_not_taken_to_schedule_ahead(host):
    assert not profile_of(small_worker(host)).step_times.has_async_scheduling


def test_sglang_is_read_whole(host):
    memory = [{"memory_usage": {"kvcache": 0.070}}]
    server = sglang(host, tp_size=4, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=-1, internal_states=memory)
    profile = profile_of(server, "--tp-size", 4, "--dtype", "bfloat16")
    assert (profile.tp_size, profile.hardware, profile.max_step_tokens) == (4, "NVIDIA H200", disguises.CONTEXT_TOKENS)
    assert profile.types == DataTypes(dtype="bfloat16", kv_cache_dtype="fp8_e4m3")
    assert profile.cache_bytes == CAPACITY_TOKENS * KV_BYTES // 2


def test_our_flags_stand_in_for_what_vllm_does_not_report(host, refusal):
    server = vllm(host, cache={"cache_dtype": "fp8"})
    line = refusal(server)
    assert "VLLM_SERVER_DEV_MODE=1" in line and "--tp-size and --max-step-tokens and --dtype" in line
    assert "does not report its data type" in refusal(server, *DESCRIBING[:4])
    profile = profile_of(server, *DESCRIBING, "--quantization", "fp8")
    assert (profile.tp_size, profile.max_step_tokens, profile.kv_bytes_per_token) == (2, 512, KV_BYTES // 2)
    assert profile.types == DataTypes(dtype="bfloat16", quantization="fp8", kv_cache_dtype="fp8")


def test_a_checkpoint_chooses_its_own_types_and_needs_no_quantization_flag(host, tmp_path, refusal):
    (tmp_path / "config.json").write_text(json.dumps(find_config(MODEL)))
    declared = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    server = vllm(host, config={"model_config": {"quantization": "modelopt"}}, card={"root": "nvidia/Qwen3-8B-FP8"})
    assert "give a copy of its config.json with --model-path" in refusal(server)
    assert "serves nvidia/Qwen3-8B-FP8" in refusal(server, "--model-path", MODEL)
    assert profile_of(server, "--model-path", tmp_path).types == DataTypes(dtype="bfloat16", kv_cache_dtype="fp8")


def without_hits(host):
    return relaying(host.timed_worker(model_path=MODEL).url, reports_hits=False)


def with_cold_caches(host):
    handlers = cycle([relaying(host.timed_worker(model_path=MODEL).url) for _ in range(2)])

    async def answer(request):
        return await next(handlers)(request)

    return answer


def vllm_with(part, **fields):
    return lambda host: vllm(host, config={part: fields})


@pytest.mark.parametrize(
    ("start", "flags", "cause"),
    [
        (lambda host: vllm(host, without_hits(host)), DESCRIBING, "--enable-prompt-tokens-details"),
        (lambda host: sglang(host, without_hits(host)), (), "--enable-cache-report"),
        (lambda host: vllm(host, with_cold_caches(host), config={}), (), "--enable-prefix-caching"),
        (lambda host: vllm(host, config={}, routes={"/metrics": fixed("", 404)}), (), "--disable-log-stats"),
        (lambda host: vllm(host, config={}, cache={"num_gpu_blocks": None}), (), "does not describe its cache"),
        (lambda host: vllm(host, config={}, card={"max_model_len": None}), (), "has no max_model_len"),
        (lambda host: sglang(host, routes={"/v1/loads": fixed("", 404)}), (), "--enable-metrics"),
        (lambda host: sglang(host, tp_size="four"), (), "/server_info cannot be read"),
        (lambda host: vllm(host, ranks=2), DESCRIBING, "2 data-parallel ranks"),
        (vllm_with("parallel_config", data_parallel_size=4), (), "4 data-parallel ranks"),
        (lambda host: sglang(host, dp_size=2), (), "2 data-parallel ranks"),
        (lambda host: sglang(host, dp_size=1, attn_dp_size=8), (), "8 data-parallel ranks"),
        (vllm_with("parallel_config", pipeline_parallel_size=2), (), "pipeline parallelism"),
        (vllm_with("parallel_config", enable_expert_parallel=True), (), "expert parallelism"),
        (vllm_with("speculative_config", method="ngram"), (), "speculative decoding"),
        (lambda host: vllm(host, line=f"{DRAFTS} 5"), DESCRIBING, "speculative decoding"),
        (lambda host: vllm(host, line=f"{DRAFTS_AT_A_POSITION} 0"), DESCRIBING, "speculative decoding"),
        (lambda host: sglang(host, speculative_algorithm="EAGLE"), (), "speculative decoding"),
        (lambda host: sglang(host, disaggregation_mode="prefill"), (), "--disaggregation-mode prefill"),
        (lambda host: vllm(host, config={}, cache={"cache_dtype": "nvfp4"}), (), "--kv-cache-dtype nvfp4"),
        (lambda host: host.router(direct=[host.timed_worker()]), (), "is a router"),
        (lambda host: sglang(host, routes={"/workers": fixed({"workers": []})}), (), "is a router"),
        (lambda host: host.mock({"/v1/models": fixed({"data": [{"id": "m", "owned_by": "x"}]})}), (), "is not a built"),
        (lambda host: sglang(host, tp_size=4), ("--tp-size", 1), "reports 4, and --tp-size says 1"),
        (sglang, ("--max-step-tokens", 8192), "reports 4096, and --max-step-tokens says 8192"),
        (sglang, ("--dtype", "float32"), "--dtype says float32"),
        (sglang, ("--quantization", "fp8"), "reports none, and --quantization says fp8"),
        (small_worker, ("--max-step-tokens", 100), "reports 8192"),
        (small_worker, ("--tp-size", 2), "reports 1"),
        (small_worker, ("--model-path", MODEL), "--model-path says"),
        (sglang, ("--model-path", "Qwen/Qwen3-32B"), f"serves {MODEL}"),
        (lambda host: sglang(host, model_path="/models/Qwen3-8B"), ("--model-path", "Qwen/Qwen3-32B"), "serves /mod"),
        (lambda host: sglang(host, internal_states=[{"memory_usage": {"kvcache": 0.281}}]), (), "would take"),
    ],
)
def test_what_would_be_a_guess_is_refused_with_its_mend(host, refusal, start, flags, cause):
    assert cause in refusal(start(host), *flags)


def test_vllms_rust_front_end_is_calibrated_although_it_always_has_a_count_of_drafts(host):
    server = vllm(host, config={}, card={"owned_by": "vllm-frontend-rs"}, line=f"{DRAFTS} 0")
    assert profile_of(server).engine == "vllm"


def test_an_older_sglang_shows_its_traffic_in_its_metrics(host, refusal):
    async def metrics(request):
        counts = server.core
        return web.Response(
            text=f"sglang:num_running_reqs {counts.running}\nsglang:num_requests_total {counts.requests}\n"
            f"sglang:prompt_tokens_total {counts.prompt_tokens}\n"
        )

    server = sglang(host, routes={"/v1/loads": fixed("", 404), "/metrics": metrics})
    assert profile_of(server).hardware == "hardware that sglang does not name"
    server.core.running = 1
    assert "is serving others" in refusal(server)


def test_a_worker_that_is_serving_others_is_refused(host, refusal):
    worker = host.timed_worker()
    other = send(f"{worker.url}/v1/completions", {"prompt": [1] * 20, "max_tokens": 5000, "ignore_eos": True})
    eventually(lambda: worker.core.scheduler.load().running_requests)
    assert "is serving others (1 requests in flight)" in refusal(worker)
    other.close()


def test_one_short_request_of_another_client_during_the_measurement_is_seen(host, refusal):
    worker = small_worker(host)

    def intrude():
        eventually(lambda: worker.core.scheduler.prompt_tokens.total > 1000, 60)
        return call(f"{worker.url}/v1/completions", {"prompt": [1, 2], "max_tokens": 1}).status

    with ThreadPoolExecutor() as pool:
        intrusion = pool.submit(intrude)
        assert "was serving others during the measurement" in refusal(worker)
    assert intrusion.result() == 200


def test_a_balancer_over_two_workers_is_seen_and_health_checks_are_not(host, refusal):
    relay = relaying(host.timed_worker(model_path=MODEL).url)

    async def every_other_goes_elsewhere(request):
        if balanced.core.requests % 2:
            balanced.core.prompt_tokens -= len((await request.json())["prompt"])
        return await relay(request)

    async def with_a_health_check(request):
        checked.core.requests += 1
        checked.core.prompt_tokens += 1
        return await relay(request)

    balanced = vllm(host, every_other_goes_elsewhere, config={})
    assert "stands for several workers" in refusal(balanced)
    checked = sglang(host, with_a_health_check)
    assert profile_of(checked).points


def test_a_batch_that_the_worker_would_queue_is_no_point(host):
    profile = profile_of(host.timed_worker(max_running_requests=2, max_cache_tokens=8192))
    assert max(point.batch for point in profile.points) == 2


def test_a_hybrid_model_is_calibrated(host):
    assert profile_of(small_worker(host, model_path="Qwen/Qwen3.5-0.8B", max_cache_tokens=None), "--longest-s", 0.2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_path": MODEL}, "model"),
        ({"dtype": "float32"}, "data type: 16-bit against 32-bit"),
        ({"hardware": "h20"}, "device"),
        ({"max_step_tokens": 512}, "chunk size: 8192 against 512"),
        ({"max_cache_tokens": 4096}, "context length: 2048 against 4096"),
    ],
)
def test_workers_that_are_not_alike_are_refused(host, refusal, options, cause):
    assert f"differ in their {cause}" in refusal(small_worker(host), small_worker(host, **options))


def test_caches_of_different_sizes_are_refused(host, refusal):
    assert "cache size: 2048 tokens against 4096" in refusal(sglang(host, max_total_num_tokens=2048), sglang(host))


def test_workers_that_are_alike_are_all_measured(host):
    workers = [small_worker(host), small_worker(host)]
    assert len(profile_of(*workers).points) >= 16
    assert all(worker.core.scheduler.prompt_tokens.total for worker in workers)


def test_a_link_holds_only_for_workers_like_those_that_it_was_measured_on(host, refusal, capsys):
    source, destination = (small_worker(host, link_gb_per_s=0.1) for _ in range(2))
    ports = ["--src-port", urlsplit(source.url).port, "--dst-port", urlsplit(destination.url).port]
    succeed("probe transfer --sizes 64,1024 --repeats 1 --out link.json", *ports)
    for options, cause in (({"model_path": MODEL}, "model"), ({"dtype": "float32"}, "data"), ({"hardware": "h20"}, "")):
        assert f"differ in their {cause}" in refusal(small_worker(host, **options), "--transfer", "link.json")
    assert profile_of(source, "--transfer", "link.json").is_link_measured
    assert "assumed: --transfer" not in capsys.readouterr().out


def link_with(transfers_s, followups_s):
    link = json.loads((Path(__file__).parents[1] / "stored" / "version-1" / "transfer.json").read_text())
    for size, tokens, *seconds in zip(link["summary"], (500, 1000), transfers_s, followups_s, strict=True):
        size.update(zip(("moved_tokens", "transfer_s_p50", "followup_s_p50"), (tokens, *seconds), strict=True))
    Path("link.json").write_text(json.dumps(link))
    return "--transfer", "link.json"


def test_a_link_gets_only_what_the_pull_adds_to_a_request(host, refusal):
    worker = small_worker(host)
    profile = profile_of(worker, *link_with((0.030, 0.036), (0.015, 0.020)))
    assert profile.link_latency_s == pytest.approx(0.014)
    assert profile.link_bytes_per_s == pytest.approx(500 * profile.kv_bytes_per_token / 0.001)
    assert "a larger pull takes no longer" in refusal(worker, *link_with((0.030, 0.034), (0.015, 0.020)))


def test_without_follow_ups_the_rest_of_a_hand_off_is_what_was_calibrated(host):
    profile = profile_of(small_worker(host), *link_with((2.0, 3.0), (None, None)))
    times = profile.step_times
    assert profile.link_latency_s == pytest.approx(1 - times.request_s - decode_seconds(times, 1, 0), abs=1e-3)
    assert profile.link_latency_s < 1


def test_a_link_from_the_first_release_is_checked_by_what_it_has(host, refusal):
    stored = Path(__file__).parents[1] / "stored" / "version-1" / "transfer.json"
    assert "moved 23040 bytes a token" in refusal(small_worker(host, dtype="float32"), "--transfer", stored)
    assert profile_of(small_worker(host), "--transfer", stored).is_link_measured


def test_a_second_calibration_keeps_the_first(host, capsys):
    worker = small_worker(host)
    assert calibrate(worker) == 0
    first = Path("calibration.json").read_bytes()
    assert calibrate(worker) == 0
    assert "Profile: calibration-2.json" in capsys.readouterr().out
    assert first == Path("calibration.json").read_bytes() != Path("calibration-2.json").read_bytes()


def test_a_started_workers_log_replaces_no_file():
    Path("profile.logs").mkdir()
    Path("profile.logs/direct-0.log").write_text("mine")
    profile = profile_of("--engine", "timed", "--kv-cache-bytes", "50MiB", "--max-step-tokens", 128)
    assert (profile.max_step_tokens, profile.engine) == (128, "timed")
    assert Path("profile.logs/direct-0.log").read_text() == "mine"


def test_only_a_worker_that_asks_gets_a_key_and_then_the_workers(host, refusal, monkeypatch):
    keyed = vllm(host, key="workers")
    unkeyed = vllm(host)
    assert "answers 401" in refusal(keyed)
    monkeypatch.setenv("WARMTURN_API_KEY", "clients")
    monkeypatch.setenv("WARMTURN_WORKER_API_KEY", "workers")
    assert profile_of(keyed, unkeyed, *DESCRIBING)
    assert (keyed.core.keys, unkeyed.core.keys) == ({"workers"}, set())


def test_published_calibrations_of_the_first_release_hold_for_16_bits():
    folder = os.environ.get("WARMTURN_MEASURED") or pytest.skip("set WARMTURN_CALIBRATIONS to a folder of them")
    files = list(Path(folder).glob("*.json"))
    assert files
    for file in files:
        assert types_of(load_calibration(str(file))) == DataTypes()
        succeed("simulate", "--hardware", file, "--length-scale", 0.05)
