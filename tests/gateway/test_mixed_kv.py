"""Workers of one model that cannot read each other's KV, as in a rollout. All serve, and no KV passes between them."""

import pytest
from support.gateways import ADMIN, assert_idle, engine, sglang, states, worker_of
from support.http import call, complete, eventually, info
from support.mocks import fixed

from warmturn.common.errors import UsageError

TICKET = {"kv_transfer_params": {"remote_engine_id": "p"}}


def prompt_of(index):
    return list(range(1000 * index, 1000 * index + 640))


def on(index):
    return {"x-smg-target-worker": str(index)}


def add(router, worker, role="direct"):
    reply = call(f"{router.url}/workers", {"url": worker.url, "role": role}, ADMIN)
    assert reply.status == 200, reply.content


def remove(router, name):
    call(f"{router.url}/workers/{name}", headers=ADMIN, method="DELETE")
    eventually(lambda: name not in states(router.url), 10)


def sessions_on(worker):
    return sorted(call(f"{worker.url}/kv/sessions").json["resident_tokens"])


@pytest.mark.parametrize("policy", ["cost", "default"])
def test_a_rollout_to_another_data_type_fails_no_turn_and_moves_kv_only_among_equals(host, caplog, policy):
    old, other_old = (host.timed_worker(speed_up=20, dtype="bfloat16") for _ in range(2))
    new = host.timed_worker(speed_up=20, dtype="float32")
    router = host.router(direct=[old, other_old], admin_key="admin", policy=policy, threshold=16)
    for index in (1, 2, 3):
        complete(router.url, prompt_of(index), 1, f"s{index}", on(0))
    add(router, new)
    assert "direct-0 and direct-2 cannot exchange KV, since they differ in weights and data type" in caplog.text
    crossed = complete(router.url, [*prompt_of(3), 7], 1, "s3", on(2))
    assert (crossed.route, crossed.cached_tokens) == ("direct", 0)
    assert complete(router.url, prompt_of(2), 1, "sibling", on(2)).route == "direct"

    remove(router, "direct-0")
    assert (sessions_on(other_old), sessions_on(new)) == (["s1", "s2"], ["s3", "sibling"])
    remove(router, "direct-1")
    assert worker_of(complete(router.url, [*prompt_of(1), 7], 1, "s1")) == "direct-2"
    assert "could not take" not in caplog.text
    assert [info(each.url)["failed_pulls"] for each in (old, other_old, new)] == [0, 0, 0]
    assert_idle(router)


@pytest.mark.parametrize("options", [{"policy": "cost"}, {"policy": "default"}, {"kvcache_admission_mode": "worker"}])
def test_each_decode_worker_is_handed_off_to_only_by_its_own_kind(host, options):
    old_prefill, old_decode = (host.timed_worker(dtype="bfloat16") for _ in range(2))
    new_prefill, new_decode = (host.timed_worker(dtype="float32") for _ in range(2))
    mechanism = "pd-disaggregation" if "policy" in options else "kvcache-centric"
    options = {"policy": "sticky", "threshold": 16} | options
    router = host.router([old_prefill], [old_decode], mechanism=mechanism, admin_key="admin", **options)

    def prefill_worker_for(index, target):
        reply = complete(router.url, prompt_of(index), 1, f"s{index}", on(target))
        return reply.headers["x-warmturn-prefill-worker"]

    add(router, new_decode, "decode")
    assert [prefill_worker_for(1, 0), prefill_worker_for(2, 1)] == ["prefill-0", None]
    add(router, new_prefill, "prefill")
    assert [prefill_worker_for(index, index % 2) for index in (4, 6, 7, 9)] == ["prefill-0"] * 2 + ["prefill-1"] * 2
    assert [info(each.url)["failed_pulls"] for each in (old_prefill, old_decode, new_prefill, new_decode)] == [0] * 4


def vllm(host, root="org/m", version="0.36.0", **cache):
    labels = {"block_size": 16, "cache_dtype": "auto", "engine": 0} | cache
    spelt = ",".join(f'{name}="{value}"' for name, value in labels.items())
    pages = {
        "/v1/models": fixed({"data": [{"id": "m", "owned_by": "vllm", "root": root}]}),
        "/version": fixed({"version": version}),
        "/metrics": fixed(f"vllm:cache_config_info{{{spelt}}} 1.0\n"),
    }
    return engine(host, "vllm", TICKET, pages=pages)


def route_to(router, target):
    reply = call(f"{router.url}/v1/completions", {"prompt": "x"}, on(target))
    return reply.headers["x-warmturn-route"] if reply.status == 200 else reply.status


@pytest.mark.parametrize(
    "change", [{"root": "org/m-tuned"}, {"version": "0.37.0"}, {"block_size": 32}, {"cache_dtype": "fp8"}], ids=str
)
def test_a_vllm_worker_of_another_kind_prefills_for_itself(host, change):
    router = host.router([vllm(host)], [vllm(host), vllm(host, **change)], mechanism="pd-disaggregation")
    assert [route_to(router, target) for target in (0, 1)] == ["prefill", "direct"]


def test_what_a_worker_does_not_state_is_taken_to_match(host):
    router = host.router([vllm(host)], [engine(host, "vllm")], mechanism="pd-disaggregation")
    assert route_to(router, 0) == "prefill"


@pytest.mark.parametrize(
    "change",
    [
        {"model_path": "org/m-tuned"},
        {"revision": "next"},
        {"version": "1.1.0"},
        {"page_size": 64},
        {"dtype": "float16"},
        {"kv_cache_dtype": "fp8_e4m3"},
    ],
    ids=str,
)
def test_an_sglang_decode_worker_waits_for_a_prefill_worker_of_its_kind(host, change):
    usual = {"model_path": "org/m", "version": "1.0.1", "page_size": 1, "dtype": "auto", "kv_cache_dtype": "auto"}
    old_prefill, old_decode = (sglang(host, role, info=usual) for role in ("prefill", "decode"))
    new_prefill, new_decode = (sglang(host, role, info=usual | change) for role in ("prefill", "decode"))
    router = host.router([old_prefill], [old_decode, new_decode], admin_key="admin", policy="default")
    assert {worker_of(call(f"{router.url}/v1/completions", {"prompt": text})) for text in "abc"} == {"decode-0"}
    add(router, new_prefill, "prefill")
    assert [route_to(router, 1), route_to(router, 1)] == ["prefill", "prefill"]
    eventually(lambda: (len(old_prefill.bodies), len(new_prefill.bodies)) == (3, 2))


def test_a_fleet_in_which_no_hand_off_could_work_does_not_start(host):
    prefill, decode = (host.timed_worker(dtype=dtype) for dtype in ("bfloat16", "float32"))
    with pytest.raises(UsageError, match="prefill-0 and decode-0 cannot exchange KV"):
        host.router([prefill], [decode])
    assert complete(host.router([prefill], [decode], mechanism="pd-colo").url, "x").route == "direct"


def test_workers_that_were_named_together_hand_off_although_their_folders_differ(host, caplog):
    prefill = vllm(host, root="/models/m")
    router = host.router([prefill], [vllm(host, root="/mnt/m")], mechanism="pd-disaggregation", admin_key="admin")
    assert "prefill-0 hands off to decode-0 as the flags ask, although they differ in weights" in caplog.text
    add(router, vllm(host, root="/mnt/m"), "decode")
    add(router, vllm(host, root="/mnt/m-tuned"), "decode")
    assert [route_to(router, target) for target in (0, 1, 2)] == ["prefill", "prefill", "direct"]
