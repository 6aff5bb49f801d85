"""Our plug-in inside unmodified vLLM. Tokens and log-probabilities are held against the same prompt computed afresh."""

import random
import time
import uuid

import pytest
from support.engines import KV_BYTES_PER_TOKEN, ON_GPU, assert_unpinned, plugin_figure, served
from support.exchanges import converse, use_other_apis
from support.gateways import worker_of
from support.http import call, complete, eventually, send

from warmturn.wire.prometheus import MetricsPage

pytestmark = pytest.mark.timeout(1200)

# vLLM's, on a CPU.
BLOCK = 128
GPT2, GPT2_BYTES_PER_TOKEN = "distilbert/distilgpt2", 6 * 2 * 768 * 4


def prompt_of(length, seed):
    return random.Random(seed).choices(range(1000, 9000), k=length)


def checked(fleet, url, prompt, **fields):
    reply = complete(url, prompt, 8, logprobs=0, **fields)
    afresh = complete(fleet.decode.url, prompt, 8, logprobs=0, cache_salt=uuid.uuid4().hex)
    assert (reply.token_ids, afresh.cached_tokens) == (afresh.token_ids, 0)
    found, expected = (each.json["choices"][0]["logprobs"]["token_logprobs"] for each in (reply, afresh))
    assert found == pytest.approx(expected, abs=1e-3)
    return reply


def assert_moved(worker, before, byte_count):
    eventually(lambda: plugin_figure(worker, "pulled_bytes_total") - before == byte_count)


@pytest.fixture(scope="class")
def pair(tmp_path_factory):
    """Each with room for 16 blocks, one of which vLLM keeps back."""
    with served(tmp_path_factory.mktemp("plugin"), "auto", cache_tokens=16 * BLOCK, context=1536) as fleet:
        fleet.pull = {"remote_host": "127.0.0.1", "remote_port": int(plugin_figure(fleet.prefill, "kv_port"))}
        yield fleet


class TestPair:
    def test_a_hand_off_and_then_one_that_moves_only_what_each_lacks(self, host, pair):
        router = host.router([pair.prefill], [pair.decode], mechanism="pd-disaggregation")
        prompt, before = prompt_of(3 * BLOCK + 124, seed=1), plugin_figure(pair.decode, "pulled_bytes_total")
        first = checked(pair, router.url, prompt, session="s")
        assert (first.route, first.cached_tokens) == ("prefill", 0)
        assert_moved(pair.decode, before, 3 * BLOCK * KV_BYTES_PER_TOKEN)

        # The answer has filled a fourth block, which only the decode worker has.
        second = checked(pair, router.url, prompt + first.token_ids + prompt_of(200, seed=2), session="s")
        assert second.cached_tokens == 4 * BLOCK
        assert_moved(pair.prefill, 0, BLOCK * KV_BYTES_PER_TOKEN)
        assert_moved(pair.decode, before, 4 * BLOCK * KV_BYTES_PER_TOKEN)
        assert_unpinned(pair.prefill, pair.decode)

    def test_every_api_hands_off(self, host, pair):
        router = host.router([pair.prefill], [pair.decode], mechanism="pd-disaggregation")
        assert {reply.route for reply in [*converse(router.url, "owls"), *use_other_apis(router.url)]} == {"prefill"}
        assert plugin_figure(pair.decode, "failed_pulls_total") == 0
        assert_unpinned(pair.prefill, pair.decode)

    def test_the_router_moves_a_session_from_an_idle_source(self, host, pair):
        router = host.router(direct=[pair.prefill, pair.decode], policy="default")
        prompt, before = prompt_of(5 * BLOCK + 9, seed=3), plugin_figure(pair.decode, "pulled_bytes_total")
        dropped = plugin_figure(pair.prefill, "dropped_blocks_total")
        first = checked(pair, router.url, prompt, session="mover")
        moved = checked(pair, router.url, [*prompt, *first.token_ids, 77], session="mover")
        assert (moved.route, moved.cached_tokens) == ("move", 5 * BLOCK)
        assert_moved(pair.decode, before, 5 * BLOCK * KV_BYTES_PER_TOKEN)
        eventually(lambda: plugin_figure(pair.prefill, "dropped_blocks_total") - dropped == 5)
        assert_unpinned(pair.prefill)

    @pytest.mark.parametrize("drops", [False, True])
    def test_an_older_session_survives_pressure_only_after_the_drop(self, pair, drops):
        older, mover, newer = (prompt_of(6 * BLOCK + 1, seed=10 + 3 * drops + index) for index in range(3))
        session = {"session": {"session_id": f"mover-{drops}", "turn": 1}}
        complete(pair.prefill.url, older, 1)
        complete(pair.prefill.url, mover, 1, kv_transfer_params=session)
        params = session | pair.pull | {"drop_source": drops}
        assert checked(pair, pair.decode.url, mover, kv_transfer_params=params).cached_tokens == 6 * BLOCK
        eventually(lambda: not drops or plugin_figure(pair.prefill, "dropped_blocks_total") >= 11)
        assert_unpinned(pair.prefill)

        complete(pair.prefill.url, newer, 1)
        assert (complete(pair.prefill.url, older, 1).cached_tokens == 6 * BLOCK) == drops

    @pytest.mark.parametrize("params", [{"remote_port": "high"}, {"remote_port": 29999}])
    def test_a_source_that_is_none_costs_only_the_computing(self, pair, params):
        prompt = prompt_of(2 * BLOCK + 5, seed=repr(params))
        assert checked(pair, pair.decode.url, prompt, kv_transfer_params=pair.pull | params).cached_tokens == 0

    def test_requests_that_are_given_up_leave_nothing_pinned(self, pair):
        prompt = prompt_of(8 * BLOCK + 1, seed=20)
        complete(pair.prefill.url, prompt, 1)
        for attempt in range(20):
            assert call(f"{pair.decode.url}/reset_prefix_cache", b"").status == 200
            body = {"prompt": prompt, "max_tokens": 50, "stream": True, "kv_transfer_params": pair.pull}
            client = send(f"{pair.decode.url}/v1/completions", body)
            time.sleep(0.003 * attempt)
            client.close()
        assert_unpinned(pair.prefill)
        eventually(
            lambda: not MetricsPage(call(f"{pair.decode.url}/metrics").content).total("vllm:kv_cache_usage_perc")
        )
        checked(pair, pair.decode.url, prompt, kv_transfer_params=pair.pull)


def test_the_host_tier_restores_lends_and_drops(host, tmp_path):
    flags = ["--host-cache-bytes", 100 * BLOCK * KV_BYTES_PER_TOKEN]
    with served(tmp_path, "auto", *flags, cache_tokens=12 * BLOCK, context=1280) as fleet:
        old, new = fleet.prefill, fleet.decode
        router = host.router(direct=[old, new], policy="default")
        assert router.core.workers.specs["direct-0"].host_capacity_tokens == 100 * BLOCK
        staying, moving, seeds = prompt_of(3 * BLOCK + 5, seed=1), prompt_of(4 * BLOCK + 5, seed=2), iter(range(10, 20))

        def push_out():
            for _ in range(2):
                complete(old.url, prompt_of(9 * BLOCK, seed=next(seeds)), 1)
            assert_unpinned(old)

        complete(old.url, staying, 1)
        complete(router.url, moving, 1, session="mover")
        push_out()
        assert checked(fleet, old.url, staying).cached_tokens == 3 * BLOCK
        eventually(lambda: plugin_figure(old, "restored_blocks_total") == 3)

        moved = checked(fleet, router.url, [*moving, 77], session="mover")
        assert (moved.route, moved.cached_tokens) == ("move", 4 * BLOCK)
        assert_moved(new, 0, 4 * BLOCK * KV_BYTES_PER_TOKEN)
        eventually(lambda: plugin_figure(old, "dropped_host_blocks_total") == 4)
        assert complete(old.url, moving, 1).cached_tokens == 0
        assert_unpinned(old, new)


@pytest.mark.skipif(ON_GPU, reason="vLLM wants a GPU for each rank")
def test_two_ranks_hand_off_to_one_and_pull_back(host, tmp_path):
    flags = ["--model-path", GPT2, "--prefill-tp-size", 2, "--host-cache-bytes", "512MiB"]
    with served(tmp_path, "tcp", *flags, cache_tokens=4096, context=1024) as fleet:
        router = host.router([fleet.prefill], [fleet.decode], mechanism="pd-disaggregation")
        prompt = prompt_of(4 * BLOCK + 124, seed=1)
        first = checked(fleet, router.url, prompt, session="s")
        assert_moved(fleet.decode, 0, 4 * BLOCK * GPT2_BYTES_PER_TOKEN)

        checked(fleet, router.url, prompt + first.token_ids + prompt_of(150, seed=2), session="s")
        assert_moved(fleet.prefill, 0, BLOCK * GPT2_BYTES_PER_TOKEN)
        assert_moved(fleet.decode, 0, 5 * BLOCK * GPT2_BYTES_PER_TOKEN)
        assert_unpinned(fleet.prefill, fleet.decode)


def test_no_side_call_costs_a_conversation_its_cache_and_a_replaced_one_is_freed(host, tmp_path):
    with served(tmp_path, "auto", cache_tokens=96 * BLOCK, context=2048) as fleet:
        workers = [fleet.prefill, fleet.decode]
        router = host.router(direct=workers)

        def ask(session, prompt, worker=None):
            aimed = {} if worker is None else {"x-smg-target-worker": str(worker)}
            return complete(router.url, prompt, 2, session=session, headers=aimed)

        prompts = {name: prompt_of(6 * BLOCK, seed=name) for name in "ab"}
        for turn in range(4):
            for name, prompt in prompts.items():
                reply = ask(name, prompt)
                assert not turn or reply.cached_tokens >= len(prompt) - 2 * BLOCK
                prompt += reply.token_ids + prompt_of(60, seed=f"{name}{turn}")
                # As when its home is busy, the side call is answered elsewhere.
                elsewhere = 1 - int(worker_of(reply)[-1])
                assert ask(name, prompt_of(BLOCK + 9, seed=f"side {name}{turn}"), elsewhere).route == "direct"

        first = prompt_of(10 * BLOCK + 1, seed="first")
        for blocks in (3, 9, 11):
            ask("edited", first[: blocks * BLOCK], 0)
        dropped = plugin_figure(workers[0], "dropped_blocks_total")
        edited = first[: 7 * BLOCK] + prompt_of(3 * BLOCK, seed="edit")
        assert ask("edited", edited, 1).cached_tokens == 7 * BLOCK

        def is_freed():
            edited.append(77)
            ask("edited", edited, 1)
            ask("other", prompt_of(8, seed=len(edited)), 0)
            return plugin_figure(workers[0], "dropped_blocks_total") - dropped == 10

        eventually(is_freed, 120)
