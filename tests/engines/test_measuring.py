"""The replayer and the probes on real vLLM and SGLang."""

import json

import pytest
from support.engines import fleet_flags, served
from support.processes import succeed
from support.traces import session, trace_file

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


def test_vllm_is_calibrated_from_outside(tmp_path):
    file = tmp_path / "profile.json"
    with served(tmp_path, "nixl", is_pair=False) as fleet:
        # Only a description, which decides how often each head's KV is kept.
        succeed("calibrate", "--url", fleet.direct.url, "--tp-size", 9, "--longest-s", 6, "--output", file)
    profile = json.loads(file.read_text())
    assert (profile["origin"], profile["tp_size"], profile["kv_copies"]) == ("measured on vllm", 9, 3)
    assert (profile["kv_bytes_per_token"], profile["block_tokens"]) == (46_080, 128)
