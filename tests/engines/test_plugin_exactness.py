"""However our plug-in brings a prefix into vLLM, the answer has the same bits as a cache hit on the source.

A fresh prefill would not do as the reference: it sums in another order than a hit does.
"""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from support.checkpoints import random_prompt
from support.engines import ON_GPU, assert_unpinned, plugin_figure, served
from support.http import call, complete, eventually

from warmturn.wire.prometheus import MetricsPage

pytestmark = pytest.mark.timeout(1200)

BACKEND, DTYPE, ELEMENT_BYTES = ("cuda-ipc", "bfloat16", 2) if ON_GPU else ("auto", "float32", 4)
SHAPE = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
# With larger weights one token is certain, whatever the cache holds.
SHAPE |= {"initializer_range": 0.03}
# Of one layer. Each model has two of full attention.
TOKEN_BYTES = 2 * 2 * 128 * ELEMENT_BYTES
# Three rows of the convolution's 1,024 channels, and a matrix for each of four heads.
STATE_BYTES = (3 * 1024 + 4 * 128 * 128) * ELEMENT_BYTES
PROMPT_TOKENS = 1200


@dataclass(frozen=True)
class Model:
    family: str
    config: dict = field(default_factory=dict)
    full_layers: int = 2
    checkpoint_bytes: int = 0
    vllm_arguments: str = ""

    def bytes_of(self, tokens):
        return self.full_layers * TOKEN_BYTES * tokens + self.checkpoint_bytes


MODELS = {
    "dense": Model("qwen3"),
    "sliding-window": Model(
        "gemma3_text",
        {"num_hidden_layers": 6, "layer_types": 2 * ["sliding_attention", "sliding_attention", "full_attention"]}
        | {"sliding_window": 250, "query_pre_attn_scalar": 128, "tie_word_embeddings": True},
        # The window is rounded up to whole blocks.
        checkpoint_bytes=4 * 256 * TOKEN_BYTES,
    ),
    "gated-delta": Model(
        "qwen3_5_text",
        {"num_hidden_layers": 6, "layer_types": 2 * ["linear_attention", "linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        checkpoint_bytes=4 * STATE_BYTES,
        vllm_arguments="--gdn-prefill-backend triton",
    ),
    # The model drafts for itself, in layers of their own.
    "draft": Model("qwen3", full_layers=4),
}


@pytest.fixture(scope="module", params=MODELS)
def fleet(request, tmp_path_factory, checkpoint):
    model = MODELS[request.param]
    if request.param in ("gated-delta", "draft") and not ON_GPU:
        pytest.skip("vLLM's CPU build lacks its kernels")
    path = checkpoint(model.family, **SHAPE | model.config)
    arguments = f"{model.vllm_arguments} --worker-extension-cls support.page_zeroing.PageZeroing"
    if request.param == "draft":
        arguments += f" --speculative-config '{json.dumps({'model': path, 'num_speculative_tokens': 2})}'"
    flags = ["--model-path", path, "--mechanism", "pd-disaggregation", "--host-cache-bytes", "1GiB"]
    flags += ["--tool-call-parser", "none", "--reasoning-parser", "none"]
    sizes = {"dtype": DTYPE, "cache_tokens": 7000, "token_bytes": model.full_layers * TOKEN_BYTES, "context": 1536}
    environment = {"PYTHONPATH": f"{Path(__file__).parents[1]}:{os.environ.get('PYTHONPATH', '')}"}
    folder = tmp_path_factory.mktemp("exactness")
    with served(folder, BACKEND, *flags, **sizes, vllm_arguments=arguments, environment=environment) as started:
        started.model, started.source, started.reader = model, started.prefill, started.decode
        started.pull = {"remote_host": "127.0.0.1", "remote_port": started.bootstrap_port}
        yield started
        assert plugin_figure(started.reader, "failed_pulls_total") == 0


class Turn:
    """A prompt that the source has computed, with what a hit there answers."""

    def __init__(self, fleet):
        name = uuid.uuid4().hex
        self.fleet, self.session = fleet, {"session": {"session_id": name, "turn": 1}}
        self.prompt = random_prompt(PROMPT_TOKENS, seed=name)
        self.ask(fleet.source.url, max_tokens=1)
        hit = self.ask(fleet.source.url)
        self.expected, self.cached_tokens = bits_of(hit), hit.cached_tokens
        assert self.cached_tokens > PROMPT_TOKENS / 2
        assert_unpinned(fleet.source)

    def ask(self, url, max_tokens=8, **params):
        return complete(url, self.prompt, max_tokens, logprobs=0, kv_transfer_params=self.session | params)

    def hand_off(self):
        return complete(self.fleet.url, self.prompt, 8, logprobs=0)

    def move(self):
        return self.ask(self.fleet.reader.url, **self.fleet.pull, drop_source=True)

    def move_from_host(self):
        clear_device(self.fleet.source)
        return self.move()

    def restore(self):
        clear_device(self.fleet.source)
        return self.ask(self.fleet.source.url)


def bits_of(reply):
    return reply.token_ids, reply.json["choices"][0]["logprobs"]["token_logprobs"]


def clear_device(worker):
    eventually(lambda: call(f"{worker.url}/reset_prefix_cache", b"").json["success"])


def assert_grows(worker, name, before, growth):
    eventually(lambda: plugin_figure(worker, name) > before)
    assert plugin_figure(worker, name) - before == growth


@pytest.mark.parametrize("way", [Turn.hand_off, Turn.move, Turn.move_from_host])
def test_a_pull(fleet, way):
    turn, before = Turn(fleet), plugin_figure(fleet.reader, "pulled_bytes_total")
    assert bits_of(way(turn)) == turn.expected
    assert_grows(fleet.reader, "pulled_bytes_total", before, fleet.model.bytes_of(turn.cached_tokens))
    assert_unpinned(fleet.source, fleet.reader)
    # A move leaves nothing behind, in either tier.
    left_tokens = turn.ask(fleet.source.url, max_tokens=1).cached_tokens
    assert left_tokens == (turn.cached_tokens if way is Turn.hand_off else 0)


def test_a_restore(fleet):
    turn, before = Turn(fleet), plugin_figure(fleet.source, "restored_bytes_total")
    assert bits_of(turn.restore()) == turn.expected
    assert_grows(fleet.source, "restored_bytes_total", before, fleet.model.bytes_of(turn.cached_tokens))


@pytest.mark.parametrize("way", [Turn.hand_off, Turn.move, Turn.restore])
def test_a_zeroed_page_shows(fleet, way):
    worker = fleet.source if way is Turn.restore else fleet.reader
    for kind in ("full", "checkpointed") if fleet.model.checkpoint_bytes else ("full",):
        turn = Turn(fleet)
        assert call(f"{worker.url}/collective_rpc", {"method": "zero_next_load", "args": [kind]}).status == 200
        assert bits_of(way(turn)) != turn.expected
        assert_unpinned(fleet.source, fleet.reader)


def test_pulls_and_saves_while_both_workers_preempt(fleet):
    """In a batch the bits differ. So each prefix that arrived meanwhile is tried afterwards, alone, from the host."""
    turns, workers = [Turn(fleet) for _ in range(6)], [fleet.source, fleet.reader]
    before = plugin_figure(fleet.reader, "pulled_bytes_total")

    def preemptions():
        pages = [MetricsPage(call(f"{worker.url}/metrics").content) for worker in workers]
        return [page.total("vllm:num_preemptions_total") for page in pages]

    with ThreadPoolExecutor(64) as threads:
        crowd = [
            threads.submit(complete, worker.url, random_prompt(100, seed=index), 1000)
            for index in range(16)
            for worker in workers
        ]
        eventually(lambda: all(preemptions()), 300, 0.1)
        if not ON_GPU:
            # Behind the whole crowd, a pull would wait for its blocks for longer than its leases last.
            eventually(lambda: any(each.done() for each in crowd[1::2]), 300, 0.1)
        pulls = [threads.submit(turn.ask, fleet.reader.url, 1, **fleet.pull) for turn in turns]
        assert not all(each.done() for each in crowd)
    assert [pull.result().cached_tokens for pull in pulls] == [turn.cached_tokens for turn in turns]
    assert all(len(each.result().token_ids) == 1000 for each in crowd)
    moved_bytes = sum(fleet.model.bytes_of(turn.cached_tokens) for turn in turns)
    assert_grows(fleet.reader, "pulled_bytes_total", before, moved_bytes)
    assert_unpinned(*workers)

    clear_device(fleet.reader)
    for turn in turns:
        reply = turn.ask(fleet.reader.url)
        assert (reply.cached_tokens, bits_of(reply)) == (turn.cached_tokens, turn.expected)
