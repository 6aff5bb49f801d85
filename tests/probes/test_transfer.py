import itertools
import json
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from support.http import assert_at_rest
from support.mocks import event, fixed, playing, streaming
from support.processes import free_port

from warmturn.cli.main import run
from warmturn.probes.results import TransferSize
from warmturn.probes.transfer import fit_link


def port(url):
    return urlsplit(url).port


@pytest.fixture
def probe(tmp_path):
    def run_probe(source, destination, *flags):
        flags = ["--out", tmp_path / "out.json", "--sizes", "64,256", "--repeats", 2, *flags]
        flags += ["--src-port", port(source.url), "--dst-port", port(destination.url)]
        status = run(["probe", "transfer", *map(str, flags)])
        return status, json.loads((tmp_path / "out.json").read_text()) if (tmp_path / "out.json").exists() else None

    return run_probe


@pytest.mark.parametrize("form", ["relayed", "transfer-id"])
def test_real_bytes_move_in_each_form(host, probe, checkpoint, tmp_path, form):
    options = {"model_path": checkpoint(), "device": "cpu", "kv_cache_bytes": "8MiB"}
    source, destination = host.worker(bootstrap_port=0, **options), host.worker(**options)
    # Nothing listens at the destination's bootstrap port.
    flags = ["--src-bp", port(source.bootstrap_url), "--dst-bp", free_port()] if form == "transfer-id" else []
    status, result = probe(source, destination, "--label", "near", *flags)

    assert (status, result["form"], result["config_label"], result["dst_engine_id"]) == (0, form, "near", None)
    assert result["src_engine_id"] == source.core.model.engine_id
    assert [(row["input_tokens"], row["pulled_tokens"], row["cached_followup"]) for row in result["raw"]] == [
        *[(64, 48, 64)] * 2,
        *[(256, 240, 256)] * 2,
    ]
    row, size = result["raw"][-1], result["summary"][-1]
    assert row["t_prefill_end_unix"] <= row["t_transfer_start_unix"] < row["t_transfer_end_unix"]
    assert size["gb_per_s"] == 240 * destination.core.model.layout.bytes_per_token / size["transfer_s_p50"] / 1e9
    assert size["transfer_s_min"] <= size["transfer_s_mean"] <= size["transfer_s_p90"] <= size["transfer_s_max"]
    assert "<svg" in (tmp_path / "out.html").read_text()
    assert_at_rest(source.url, destination.url)


def test_hosts_the_form_and_the_destinations_bootstrap_port_can_be_named(host, probe):
    source = host.timed_worker(host="127.0.0.2", bootstrap_port=0)
    destination = host.timed_worker(host="127.0.0.3", bootstrap_port=0)
    flags = ["--src-host", "127.0.0.2", "--dst-host", "127.0.0.3", "--src-bp", port(source.bootstrap_url)]
    flags += ["--dst-bp", port(destination.bootstrap_url)]
    result = probe(source, destination, *flags)[1]
    assert (result["dst_engine_id"], result["failed"], result["simulated"]) == (
        destination.core.model.engine_id,
        0,
        True,
    )
    assert probe(source, destination, *flags, "--form", "relayed")[1]["form"] == "relayed"


def test_a_silent_recompute_is_no_transfer(host, probe):
    status, result = probe(host.timed_worker(), host.timed_worker(dtype="float32"))
    assert (status, result["fit"], result["summary"][0]["transfer_s_p50"]) == (1, None, None)
    assert all(row["cached_followup"] == row["input_tokens"] and "pulled 0 of" in row["error"] for row in result["raw"])


@pytest.fixture
def pair(host):
    """Of another engine, whose destination keeps little."""
    models = fixed({"data": [{"id": "unknown", "owned_by": "other"}]})

    async def prefill(request):
        return web.json_response(
            {"choices": [{"text": "a", "finish_reason": "length"}], "kv_transfer_params": {"a": 1}}
        )

    usage = {"prompt_tokens_details": {"cached_tokens": 60}}
    answer = streaming(playing(event(text="a", finish_reason="length", usage=usage)))
    return [host.mock({"/v1/models": models, "/v1/completions": handler}) for handler in (prefill, answer)]


def test_less_than_nine_tenths_cached_fails_unless_the_check_is_skipped(probe, pair):
    status, result = probe(*pair)
    assert (status, [row["ok"] for row in result["raw"]]) == (1, [True, True, False, False])
    status, result = probe(*pair, "--skip-verify")
    assert (status, result["raw"][0]["t_followup_s"], result["summary"][0]["gb_per_s"]) == (0, None, None)


@pytest.mark.parametrize(("flags", "size"), [("--kv-bytes-per-token 7", 7), ("--model-path Qwen/Qwen3-8B", 147_456)])
def test_the_size_of_an_unknown_models_kv_can_be_given(probe, pair, flags, size):
    assert probe(*pair, "--skip-verify", *flags.split())[1]["summary"][0]["kv_bytes"] == 64 * size


def test_a_request_may_be_timed_out(host, probe, pair, capsys):
    silent = host.mock({"/v1/models": fixed({"data": [{"id": "m"}]}), "/v1/completions": streaming(playing(60))})
    assert probe(pair[0], silent, "--timeout-s", 0.1) == (1, None)
    assert "the first hand-off failed: transfer: timed out" in capsys.readouterr().err


def test_the_fit_finds_latency_and_bandwidth():
    def size(tokens, seconds):
        unmeasured = dict.fromkeys(TransferSize.__struct_fields__)
        return TransferSize(**unmeasured | {"moved_tokens": tokens, "transfer_s_p50": seconds})

    fit = fit_link([size(tokens, 0.004 + tokens * 1000 / 2e9) for tokens in (512, 4096, 65536)], 1000)
    assert (fit.latency_s, fit.gb_per_s) == pytest.approx((0.004, 2))
    assert fit_link([size(512, 0.2), size(1024, 0.1)], 1000) is None


def test_with_no_endpoint_it_starts_workers_and_takes_the_sizes_that_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(["probe", "transfer", "--engine", "timed", "--repeats", "1", "--form", "transfer-id"]) == 0
    (path,) = tmp_path.glob("outputs/probes/*/transfer.json")
    assert [size["input_tokens"] for size in json.loads(path.read_text())["summary"]] == [512, 1024, 2048, 4096]


def test_a_hand_off_that_is_half_recomputed_is_no_transfer(host, probe, pair):
    readings = itertools.count(0, 140)

    async def metrics(request):
        return web.Response(
            text=f'vllm:prompt_tokens_by_source_total{{source="external_kv_transfer"}} {next(readings)}'
        )

    routes = {"/v1/models": fixed({"data": [{"id": "m", "owned_by": "vllm"}]}), "/metrics": metrics}
    half = host.mock(routes | {"/v1/completions": streaming(playing(event(text="a", finish_reason="length")))})
    assert "pulled 140 of 256" in probe(pair[0], half, "--skip-verify")[1]["raw"][-1]["error"]
