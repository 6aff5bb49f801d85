"""The bfloat16 path on a GPU, with heads of Qwen3-8B's size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import random_prompt
from support.reference import Auditor, reference_logits
from transformers import AutoModelForCausalLM

WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 3000,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "initializer_range": 0.05,
}
FAMILIES = {
    "qwen3": {},
    # Every expert is chosen, since rounding that chose another would swamp the comparison.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "qwen3_5_text": {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 8},
}


def relative_error(logits, expected):
    return float((logits - expected).norm() / expected.norm())


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_graphs_are_as_close_to_float32_as_transformers_bfloat16_is(
    gpu, host, checkpoint, monkeypatch, family
):
    model_path = checkpoint(family, **WIDE | FAMILIES[family])
    worker = host.worker(model_path=model_path, device=gpu, kv_cache_bytes="1GiB", max_step_tokens=2048)
    auditor = Auditor(model_path, worker)
    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype).to(gpu)
        for dtype in (torch.float32, torch.bfloat16)
    )
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph)))

    prompts = [random_prompt(length, seed=length) for length in (1, 17, 500, 513, 3000, 5001)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        observed = list(threads.map(lambda prompt: auditor.observe(worker.url, prompt, max_tokens=64), prompts))
    # A short append to a long cached context, which splits the context among programs.
    prompts.append(prompts[-1] + observed[-1][0].token_ids + [5] * 20)
    observed.append(auditor.observe(worker.url, prompts[-1], max_tokens=8))

    assert len(replays) == sum(max(sizes) == 1 for sizes in auditor.batch_sizes) > 50
    assert observed[-1][0].cached_tokens > 5000
    for prompt, (reply, logits) in zip(prompts, observed, strict=True):
        expected = reference_logits(exact, prompt, reply.token_ids)
        allowed = 1.25 * relative_error(reference_logits(rounded, prompt, reply.token_ids), expected)
        assert relative_error(logits, expected) < min(allowed, 0.2)


@pytest.mark.parametrize(
    ("step_tokens", "lengths"), [(3000, (8192, 8720, 17_001, 18_000)), (8192, (8192, 16_200, 18_000))]
)
def test_long_appends_to_a_long_context_are_as_close_as_transformers_is(gpu, host, checkpoint, step_tokens, lengths):
    """The far context takes another path, in whole segments and whole pieces of the queries."""
    # Few heads, since the float32 reference keeps all their scores.
    long = {"max_position_embeddings": 32_768, "num_attention_heads": 4, "num_key_value_heads": 2}
    model_path = checkpoint("qwen3", **WIDE | long)
    worker = host.worker(model_path=model_path, device=gpu, kv_cache_bytes="1GiB", max_step_tokens=step_tokens)
    auditor, context = Auditor(model_path, worker), random_prompt(18_000, seed=0)
    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype).to(gpu)
        for dtype in (torch.float32, torch.bfloat16)
    )
    for prompt in (context[:length] for length in lengths):
        reply, logits = auditor.observe(worker.url, prompt, max_tokens=4)
        expected = reference_logits(exact, prompt, reply.token_ids)
        allowed = 1.25 * relative_error(reference_logits(rounded, prompt, reply.token_ids), expected)
        assert relative_error(logits, expected) < min(allowed, 0.2)
