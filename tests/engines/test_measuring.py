"""The replayer and the probes on real vLLM and SGLang."""

import json

import pytest
from support.engines import KV_BYTES_PER_TOKEN, sglang, started, vllm
from support.processes import free_port, succeed
from support.traces import session, trace_file

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="class", params=["vllm", "sglang"])
def engine(request, tmp_path_factory):
    """Each with a cache of about 3,000 tokens."""
    small = (
        vllm(cache_bytes=3072 * KV_BYTES_PER_TOKEN, context=2048)
        if request.param == "vllm"
        else sglang(cache_tokens=3072)
    )
    with started(tmp_path_factory.mktemp(request.param), small):
        small.name = request.param
        yield small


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
        pools = map(json.loads, (tmp_path / "d-pool-timeseries.jsonl").open())
        assert all(0 <= sample["used_share"] <= 1 for sample in pools)

    def test_eviction_takes_the_oldest_prefixes(self, engine, tmp_path):
        flags = ["--warm-prefixes", 8, "--prefix-len", 272, "--pressure-len", 1500, "--probe-output-len", 2]
        succeed("probe eviction", "--base-url", engine.url, "--output", tmp_path / "eviction.json", *flags)
        result = json.loads((tmp_path / "eviction.json").read_text())
        cached = [request["cached_tokens"] for request in result["probe_requests"]]
        assert (cached[0], cached[-1]) == (256, 0)
        assert [len(ids) for ids in result["output_ids"]] == [2] * 8
        assert result["probe"]["total_retractions"] == 0

    def test_a_prefill_on_the_same_worker_slows_decodes(self, engine, tmp_path):
        load = ["--decode-qps", 0.3, "--decode-prompt-tokens", 16, "--decode-output-tokens", 16, "--duration-s", 30]
        flags = ["--prefill-sizes", 1024, "--variants", "same,append", "--append-tokens", 128, "--injections", 1]
        flags += ["--start-delay-s", 17.2]
        succeed("probe interference", "--decode-endpoint", engine.url, "--out-dir", tmp_path, *load, *flags)
        same, append = json.loads((tmp_path / "sweep_meta.json").read_text())["windows"]
        assert same["interference_index"] > 1
        assert append["injection_cached_tokens"]["min"] >= 896


@pytest.mark.parametrize(("connector", "form"), [("nixl", "relayed"), ("mooncake", "transfer-id")])
def test_transfer_between_two_vllm_instances(tmp_path, connector, form):
    with started(tmp_path, vllm(connector, "kv_producer"), vllm(connector, "kv_consumer")) as (source, destination):
        flags = ["--src-port", source.port, "--dst-port", destination.port, "--sizes", "256,512,1024", "--repeats", 2]
        flags += ["--src-bp", source.bootstrap_port, "--dst-bp", destination.bootstrap_port]
        succeed("probe transfer", "--out", tmp_path / "transfer.json", *flags)
    result = json.loads((tmp_path / "transfer.json").read_text())
    assert (result["form"], result["kv_bytes_per_token"]) == (form, KV_BYTES_PER_TOKEN)
    for row in result["raw"]:
        assert row["cached_followup"] == row["input_tokens"] <= row["pulled_tokens"] + 1


def test_transfer_between_sglangs_prefill_and_decode_workers(tmp_path):
    port = free_port()
    with started(tmp_path, sglang("prefill", port), sglang("decode", port)) as (source, destination):
        flags = ["--src-port", source.port, "--dst-port", destination.port, "--src-bp", port, "--skip-verify"]
        succeed("probe transfer", "--out", tmp_path / "transfer.json", "--sizes", "256,1024", "--repeats", 2, *flags)
    result = json.loads((tmp_path / "transfer.json").read_text())
    assert result["kv_bytes_per_token"] == KV_BYTES_PER_TOKEN
    assert (result["form"], [size["n_ok"] for size in result["summary"]]) == ("concurrent", [2, 2])
