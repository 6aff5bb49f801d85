import json
import signal
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from support.disguises import vllm
from support.http import assert_at_rest, eventually
from support.mocks import event, playing, streaming
from support.processes import running

from warmturn.cli.main import run
from warmturn.common.network import free_port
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

    assert (status, result["form"], result["config_label"]) == (0, form, "near")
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


def test_servers_of_different_types_are_refused(host, probe, capsys):
    assert probe(host.timed_worker(), host.timed_worker(dtype="float32")) == (2, None)
    assert "differ in their data type: 16-bit against 32-bit" in capsys.readouterr().err


def vllm_pair(host, pulled_tokens=256, ticket=True, **options):
    """The destination says that it pulled so much of each prompt, and keeps little."""

    async def prefill(request):
        choices = [{"text": "a", "finish_reason": "length"}]
        return web.json_response({"choices": choices, "kv_transfer_params": {"a": 1} if ticket else None})

    async def pull(body, headers):
        destination.core.pulled_tokens += min(pulled_tokens, len(body["prompt"]))
        yield event(text="a", finish_reason="length", usage={"prompt_tokens_details": {"cached_tokens": 60}})

    destination = vllm(host, streaming(pull), **options)
    return vllm(host, prefill, **options), destination


def test_less_than_nine_tenths_cached_fails_unless_the_check_is_skipped(host, probe):
    pair = vllm_pair(host, config={})
    status, result = probe(*pair)
    assert (status, [row["ok"] for row in result["raw"]]) == (1, [True, True, False, False])
    status, result = probe(*pair, "--skip-verify")
    assert (status, result["raw"][0]["t_followup_s"], result["kv_bytes_per_token"]) == (0, None, 147_456)


def test_a_hand_off_that_is_half_recomputed_is_no_transfer(host, probe):
    status, result = probe(*vllm_pair(host, pulled_tokens=140, config={}), "--skip-verify")
    assert (status, result["fit"], result["summary"][-1]["transfer_s_p50"]) == (1, None, None)
    assert "pulled 140 of 256" in result["raw"][-1]["error"]


UNKNOWN = {"id": "unknown", "root": "/model"}


@pytest.mark.parametrize(
    ("options", "flags", "size"),
    [
        ({"card": UNKNOWN}, "--kv-bytes-per-token 7", 7),
        ({"card": UNKNOWN, "config": {}}, "--model-path Qwen/Qwen3-8B", 147_456),
        ({}, "--dtype float32", 294_912),
        ({"cache": {"cache_dtype": "fp8"}}, "", 73_728),
    ],
)
def test_the_size_of_kv_is_read_or_given(host, probe, options, flags, size):
    assert probe(*vllm_pair(host, **options), "--skip-verify", *flags.split())[1]["summary"][0]["kv_bytes"] == 64 * size


@pytest.mark.parametrize(
    ("options", "flags", "cause"),
    [
        ({}, "", "VLLM_SERVER_DEV_MODE=1, or give --dtype"),
        ({"card": UNKNOWN, "config": {}}, "", "--model-path"),
        ({"config": {}}, "--model-path Qwen/Qwen3-32B", "--model-path says"),
        ({"config": {}}, "--kv-bytes-per-token 7", "keeps 147456 bytes a token"),
        ({"config": {}}, "--dtype float32", "--dtype says float32"),
    ],
)
def test_a_size_of_kv_that_is_unknown_or_contradicted_is_refused(host, probe, capsys, options, flags, cause):
    assert probe(*vllm_pair(host, **options), *flags.split()) == (2, None)
    assert cause in capsys.readouterr().err


def test_bootstrap_ports_name_the_engines_and_get_no_key(host, probe):
    keys = []

    def bootstrap(engine_id):
        async def query(request):
            keys.append(request.headers.get("Authorization"))
            return web.json_response({"0": {"engine_id": engine_id}})

        return port(host.mock({"/query": query}).url)

    flags = ["--src-bp", bootstrap("one"), "--dst-bp", bootstrap("two"), "--api-key", "secret", "--skip-verify"]
    result = probe(*vllm_pair(host, ticket=False, config={}, key="secret"), *flags)[1]
    assert (result["src_engine_id"], result["dst_engine_id"], keys) == ("one", "two", [None, None])


def test_a_request_may_be_timed_out(host, probe, capsys):
    silent = vllm(host, streaming(playing(60)), config={})
    assert probe(vllm_pair(host, config={})[0], silent, "--timeout-s", 0.3, "--skip-verify") == (1, None)
    assert "the first hand-off failed: transfer: timed out" in capsys.readouterr().err


def test_an_interrupted_probe_keeps_the_earlier_result_and_its_own_rows(host, probe, tmp_path):
    source, destination = host.timed_worker(), host.timed_worker()
    probe(source, destination)
    earlier = [(tmp_path / name).read_bytes() for name in ("out.json", "out.html")]
    tokens_before = source.core.scheduler.prompt_tokens.total
    flags = ["--src-port", port(source.url), "--dst-port", port(destination.url), "--out", tmp_path / "out.json"]
    with running("probe", "transfer", *flags, "--sizes", 64, "--repeats", 10_000) as process:
        eventually(lambda: source.core.scheduler.prompt_tokens.total > tokens_before + 4 * 64, 60)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert [(tmp_path / name).read_bytes() for name in ("out.json", "out.html")] == earlier
    unfinished = json.loads((tmp_path / "out.partial.json").read_text())
    assert unfinished["partial"] and len(unfinished["raw"]) >= 3


def test_the_fit_finds_latency_and_bandwidth():
    def size(tokens, seconds):
        unmeasured = dict.fromkeys(TransferSize.__struct_fields__)
        return TransferSize(**unmeasured | {"moved_tokens": tokens, "transfer_s_p50": seconds})

    fit = fit_link([size(tokens, 0.004 + tokens * 1000 / 2e9) for tokens in (512, 4096, 65536)], 1000)
    assert (fit.latency_s, fit.gb_per_s) == pytest.approx((0.004, 2))
    assert fit_link([size(512, 0.2), size(1024, 0.1)], 1000) is None
    pull = fit_link([size(512, 0.030), size(1024, 0.036)], 1000, lambda each: 0.010 + each.moved_tokens / 102_400)
    assert (pull.latency_s, pull.tokens_per_s) == pytest.approx((0.014, 512_000))


def test_with_no_endpoint_it_starts_workers_and_takes_the_sizes_that_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(["probe", "transfer", "--engine", "timed", "--repeats", "1", "--form", "transfer-id"]) == 0
    (path,) = tmp_path.glob("outputs/probes/*/transfer.json")
    assert [size["input_tokens"] for size in json.loads(path.read_text())["summary"]] == [512, 1024, 2048, 4096]
