"""Each engine's hand-off when it goes wrong, and with several ranks. `test_recorded.py` has it going right."""

import logging
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from support.gateways import ADMIN, assert_idle, engine, sglang, worker_of
from support.http import call, eventually, send
from support.mocks import fixed
from support.threads import metric

from warmturn.common.errors import UsageError
from warmturn.common.network import free_port
from warmturn.wire.kv import PLUGIN_PORT_METRIC

CHAT = {"messages": [{"role": "user", "content": "word " * 100}]}
PD = {"mechanism": "pd-disaggregation"}


def usage(cached_tokens):
    return {"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached_tokens}}}


TICKET = {"kv_transfer_params": {"remote_request_id": "r", "opaque": [1]}}


@pytest.mark.parametrize(
    ("path", "limits", "field"),
    [
        ("/v1/chat/completions", {"max_completion_tokens": 50, "min_tokens": 9, "stop": "x"}, "max_tokens"),
        ("/v1/responses", {"max_output_tokens": 50, "stream": True}, "max_output_tokens"),
        ("/v1/messages", {"max_tokens": 50, "stop_sequences": ["x"]}, "max_tokens"),
    ],
)
def test_vllms_prefill_leg_asks_for_one_token_and_the_other_gets_all_fields_and_the_ticket(host, path, limits, field):
    """unified-cache-management 1295, smg 1622 and vllm-project/router 161"""
    prefill, decode, kept = engine(host, "vllm", TICKET), engine(host, "vllm"), CHAT | {"unknown": {"a": 1}}
    smuggled = {"kv_transfer_params": {"remote_host": "elsewhere"}, "bootstrap_host": "elsewhere"}
    assert call(host.router([prefill], [decode], **PD).url + path, kept | limits | smuggled).status == 200
    hold = {"do_remote_decode": True, "do_remote_prefill": False}
    assert prefill.bodies == [kept | {field: 1, "ignore_eos": True, "kv_transfer_params": hold}]
    assert decode.bodies == [kept | limits | TICKET]


def test_a_prefill_that_yields_no_ticket_does_not_pass_for_a_hand_off(host):
    """smg 1622"""
    router = host.router([engine(host, "vllm", {"kv_transfer_params": None})], [engine(host, "vllm")], **PD)
    assert call(f"{router.url}/v1/chat/completions", CHAT).route == "direct"
    assert b'outcome="failed",route="prefill"' in call(f"{router.url}/metrics").content


def test_transferred_tokens_are_no_cache_hits(host):
    """llm-d-router 1012"""
    router = host.router([engine(host, "vllm", TICKET | usage(32))], [engine(host, "vllm", usage(99))], **PD)
    assert call(f"{router.url}/v1/chat/completions", CHAT).cached_tokens == 32


def test_vllms_prefill_worker_is_never_given_a_handle_to_the_decode_workers_blocks(host):
    """vllm 43094: they are matched by count, so rewritten history would give wrong output"""
    prefill, decode = (
        engine(host, "vllm", TICKET),
        engine(host, "vllm", {"kv_transfer_params": {"remote_block_ids": []}}),
    )
    router = host.router([prefill], [decode], threshold=1)
    for turns in (1, 2):
        reply = call(f"{router.url}/v1/chat/completions", {"messages": CHAT["messages"] * turns}, {"x-session-id": "s"})
    assert (reply.route, "x-warmturn-source-worker" in reply.headers) == ("prefill", False)
    assert set(prefill.bodies[1]["kv_transfer_params"]) == {"do_remote_decode", "do_remote_prefill"}


@pytest.mark.parametrize("busy", ["prefill", "decode"])
def test_a_client_that_leaves_aborts_its_leg_and_no_ticket_is_used_twice(host, busy):
    """dynamo 13855. vLLM frees the blocks of a leg that is aborted."""
    legs = {name: engine(host, "vllm", TICKET, delay_s=60 * (name == busy)) for name in ("prefill", "decode", "spare")}
    router = host.router([legs["prefill"]], [legs["decode"], legs["spare"]], **PD)
    connection = send(f"{router.url}/v1/chat/completions", CHAT)
    eventually(lambda: legs[busy].bodies)
    assert call(f"{router.url}/workers").json["workers"][0]["requests_in_flight"] == 1, "P is needed until it is read"
    connection.close()
    eventually(lambda: legs[busy].cancelled)
    assert_idle(router)
    assert [len(leg.bodies) for leg in legs.values()] == [1, busy == "decode", 0]


def test_a_ticket_that_reached_nobody_is_used_up_by_a_short_leg(host):
    """dynamo 13855"""
    dead, spare = engine(host, "vllm"), engine(host, "vllm")
    router = host.router([engine(host, "vllm", TICKET)], [dead, spare], threshold=1)
    dead.stop()
    reply = call(f"{router.url}/v1/chat/completions", CHAT | {"max_tokens": 500})
    assert (worker_of(reply), reply.headers["x-warmturn-reason"]) == ("decode-1", "seed")
    eventually(lambda: sorted(body["max_tokens"] for body in spare.bodies) == [1, 500])


@pytest.mark.parametrize(
    ("body", "route"),
    [
        ({"prompt": ["a", "b"]}, "direct"),
        ({"prompt": [[1], [2]]}, "direct"),
        ({"n": 2}, "direct"),
        ({"prompt": [1]}, "prefill"),
    ],
)
def test_on_vllm_several_sequences_never_share_a_ticket(host, body, route):
    router = host.router([engine(host, "vllm", TICKET)], [engine(host, "vllm")], **PD)
    assert call(f"{router.url}/v1/completions", body).route == route


def test_an_anthropic_answer_is_corrected_in_its_usage_only(host):
    used = {"usage": {"cached_tokens": 7, "prompt_tokens": 5_000_000_000}}
    answer = {
        "content": [{"input": used}],
        "usage": {"input_tokens": 1, "cache_read_input_tokens": 99, "output_tokens": 2},
    }
    router = host.router([engine(host, "vllm", TICKET)], [engine(host, "vllm", answer)], **PD)
    corrected = {"input_tokens": 100, "cache_read_input_tokens": 0, "output_tokens": 2}
    assert call(f"{router.url}/v1/messages", CHAT).json == answer | {"usage": corrected}
    assert metric(router.url, "warmturn_tokens_total", kind="prompt", route="prefill") == 100


def test_mooncakes_engine_id_is_asked_for_again_after_a_restart(host):
    ranks, decode = {"0": {"engine_id": "first"}}, engine(host, "vllm")

    async def query(request):
        assert not request.headers.get("Authorization")
        return web.json_response(ranks)

    prefill, port = engine(host, "vllm"), urlsplit(host.mock({"/query": query}).url).port
    router = host.router([prefill], [decode], bootstrap_port=(port,), health_interval_s=0.02, worker_api_key="k", **PD)

    def engine_id():
        call(f"{router.url}/v1/chat/completions", CHAT)
        assert (
            decode.bodies[-1]["kv_transfer_params"]["transfer_id"]
            == prefill.bodies[-1]["kv_transfer_params"]["transfer_id"]
        )
        return decode.bodies[-1]["kv_transfer_params"]["remote_engine_id"]

    assert engine_id() == "first"
    ranks["0"]["engine_id"] = "second"
    eventually(lambda: engine_id() == "second")


@pytest.mark.parametrize("failing", ["prefill", "decode"])
def test_when_one_of_sglangs_legs_fails_the_other_is_cancelled(host, failing):
    """sglang 9726"""
    legs = {
        mode: sglang(host, mode, **({"status": 500, "delay_s": 0.1} if mode == failing else {"delay_s": 60}))
        for mode in ("prefill", "decode")
    }
    router = host.router([legs["prefill"]], [legs["decode"]], **PD)
    assert call(f"{router.url}/v1/chat/completions", CHAT).status == 500
    del legs[failing]
    eventually(lambda: [leg.cancelled for leg in legs.values()] == [1])
    assert_idle(router)


def test_sglangs_decode_worker_cannot_stand_in_for_a_prefill_worker_and_the_router_says_so(host, caplog):
    """sglang 14284"""
    with caplog.at_level(logging.WARNING):
        router = host.router([sglang(host, "prefill")], [sglang(host, "decode")], admin_key="admin")
    assert "cannot prefill" in caplog.text and "--disaggregation-decode-enable-radix-cache" in caplog.text
    assert call(f"{router.url}/v1/chat/completions", CHAT).headers["x-warmturn-reason"] == "decode-cannot-prefill"
    call(f"{router.url}/workers/prefill-0/drain", b"", ADMIN)
    refused = call(f"{router.url}/v1/chat/completions", CHAT)
    assert (refused.status, "decode workers cannot prefill" in refused.json["error"]["message"]) == (503, True)


def test_on_sglang_small_appends_go_to_direct_workers_where_there_are_any(host):
    router = host.router([sglang(host, "prefill")], [sglang(host, "decode")], [sglang(host, None)], threshold=200)
    small, large = (call(f"{router.url}/v1/chat/completions", {"messages": [text]}) for text in ("a", "b" * 9000))
    assert [(each.route, worker_of(each)) for each in (small, large)] == [
        ("direct", "direct-0"),
        ("prefill", "decode-0"),
    ]


def test_impossible_combinations_are_refused(host):
    prefill, decode = sglang(host, "prefill"), sglang(host, "decode")
    refusals = {
        "pd-colo needs workers that do both phases": {"prefill": [prefill], "decode": [decode], "mechanism": "pd-colo"},
        "was started as a decode worker": {"direct": [decode]},
        "since they differ in engine": {"prefill": [engine(host, "vllm")], "decode": [decode]},
        "--engine says vllm": {"decode": [decode], "engine": "vllm"},
        "name its dialect with --engine": {"direct": [engine(host, "other")]},
        "check --bootstrap-port": {
            "prefill": [relayed := engine(host, "vllm", pages={"/query": fixed("", 404)})],
            "decode": [engine(host, "vllm")],
            "bootstrap_port": (urlsplit(relayed.url).port,),
        },
    }
    for cause, options in refusals.items():
        with pytest.raises(UsageError, match=cause):
            host.router(**options)
    assert call(f"{host.router(direct=[engine(host, 'other')], engine='vllm').url}/generate", {}).status == 200


@pytest.mark.parametrize(("stated_tokens", "capacity_tokens"), [("None", 1600), ("1200", 1200)])
def test_vllms_ranks_are_workers_that_each_have_their_share_of_its_blocks(host, stated_tokens, capacity_tokens):
    cache = f'block_size="16",num_gpu_blocks="200",kv_cache_size_tokens="{stated_tokens}"'
    page = "".join(f'vllm:cache_config_info{{engine="{rank}",{cache}}} 1\n' for rank in (0, 1))
    server = engine(host, "vllm", pages={"/metrics": fixed(page)})
    router = host.router(direct=[server], policy="default")
    assert [worker_of(call(f"{router.url}/v1/chat/completions", CHAT)) for _ in range(2)] == [
        "direct-0.0",
        "direct-0.1",
    ]
    assert [headers["x-data-parallel-rank"] for headers in server.headers] == ["0", "1"]
    assert [spec.capacity_tokens for spec in router.core.workers.specs.values()] == [capacity_tokens] * 2


def test_sglangs_attention_ranks_are_workers_too(host):
    server = sglang(host, "null", info={"attn_dp_size": 4})
    router = host.router(direct=[server], policy="default")
    for _ in range(4):
        call(f"{router.url}/v1/chat/completions", CHAT)
    assert [body["routed_dp_rank"] for body in server.bodies] == [0, 1, 2, 3]


def test_vllm_with_its_rust_front_end_is_known(host):
    router = host.router(direct=[engine(host, "vllm-frontend-rs")])
    assert call(f"{router.url}/v1/chat/completions", CHAT).status == 200


def test_sglangs_legs_share_a_room_and_name_their_ranks(host):
    prefill, decode = sglang(host, "prefill", dp_size=3), sglang(host, "decode", dp_size=2, delay_s=0.05)
    router = host.router([prefill], [decode], policy="default", **PD)
    for _ in range(3):
        call(f"{router.url}/v1/chat/completions", CHAT)
    assert [body["routed_dp_rank"] for body in prefill.bodies] == [0, 1, 2]
    assert [(body["routed_dp_rank"], body["disagg_prefill_dp_rank"]) for body in decode.bodies] == [
        (0, 0),
        (1, 1),
        (0, 2),
    ]
    rooms = [[(body["bootstrap_port"], body["bootstrap_room"]) for body in leg.bodies] for leg in (prefill, decode)]
    assert rooms[0] == rooms[1] and len(set(rooms[0])) == 3 and rooms[0][0][0] == 9001


def test_vllm_replicas_pull_from_each_others_host_tiers_and_drop_nothing(host):
    replicas = [engine(host, "vllm"), engine(host, "vllm")]
    router = host.router(direct=replicas, policy="default", host_tier_port=(5710, 5711))
    replies = [call(f"{router.url}/v1/chat/completions", CHAT, {"x-session-id": "s"}) for _ in range(2)]
    assert [reply.route for reply in replies] == ["direct", "move"]
    (source,) = replicas[1].bodies[0]["kv_transfer_params"].values()
    assert source == {"kv_request_id": source["kv_request_id"], "remote_host": "127.0.0.1", "remote_port": 5710}
    assert replicas[0].bodies == [CHAT]


def test_sglang_is_told_the_routers_session_and_not_the_clients(host):
    worker = sglang(host, None, info={"kv_events": {"endpoint_port_base": free_port()}})
    router = host.router(direct=[worker])
    for body in (CHAT, CHAT | {"session_params": {"id": "theirs"}}):
        call(f"{router.url}/generate", body, {"x-session-id": "s"})
    assert [body.get("session_id") for body in worker.bodies] == ["s", "s"]
    assert "session_params" not in worker.bodies[1]


def test_tokens_are_counted_by_any_worker_that_is_up(host):
    workers = [engine(host, "vllm", {"input_tokens": 7}) for _ in range(2)]
    router = host.router(direct=workers, health_interval_s=3600)
    workers[0].stop()
    assert call(f"{router.url}/v1/messages/count_tokens", {"messages": []}).json == {"input_tokens": 7}
    assert workers[1].bodies == [{"messages": []}]
    workers[1].stop()
    assert call(f"{router.url}/v1/messages/count_tokens", {}).status == 503


def test_the_log_says_of_each_new_worker_whether_kv_can_move_to_it(host, caplog):
    with_plugin = engine(host, "vllm", pages={"/metrics": fixed(f'{PLUGIN_PORT_METRIC}{{engine="0"}} 9001\n')})
    said = [
        (with_plugin, "it has our plug-in, so a session can move"),
        (engine(host, "vllm"), "our plug-in was not found, so a session cannot move"),
        (host.timed_worker(), "a session can move"),
    ]
    with caplog.at_level(logging.INFO, logger="warmturn"):
        for worker, words in said:
            host.router(direct=[worker], mechanism="pd-colo")
            assert f"is up, at {worker.url}; {words}" in caplog.text
