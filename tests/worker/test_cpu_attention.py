"""Each way that a CPU attends, against the definition, with NaN wherever a sequence has no token."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from warmturn.worker.model.cpu_attention import Decodes, attention_calls
from warmturn.worker.model.onednn import has_onednn
from warmturn.worker.page_layout import PageLayout
from warmturn.worker.runner import Work

KV_HEADS, GROUP, WIDTH, BLOCK = 2, 3, 16, 16
# Cached and new tokens: decodes of near and far lengths, and chunks of less and more than a tile.
BATCH = [(40, 1), (0, 300), (0, 1), (700, 1), (37, 129), (47, 1), (5, 2)]


@pytest.mark.parametrize(("dtype_name", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2), ("float16", 4e-3)])
def test_a_mixed_batch_on_scattered_pages(dtype_name, tolerance):
    torch.manual_seed(0)
    dtype, layout = getattr(torch, dtype_name), PageLayout(KV_HEADS, 1, BLOCK, WIDTH, dtype_name)
    pool = torch.full((200, KV_HEADS, 2, BLOCK, WIDTH), torch.nan, dtype=dtype)
    free, batch, queries, expected = iter(torch.randperm(199) + 1), [], [], []
    for cached, new in BATCH:
        positions = torch.arange(cached + new)
        pages = torch.stack([next(free) for _ in positions[::BLOCK]])
        context = torch.randn(cached + new, KV_HEADS, 2, WIDTH).to(dtype)
        pool[pages[positions // BLOCK], :, :, positions % BLOCK] = context
        batch.append(Work(np.zeros(new, np.int32), cached, pages.int().numpy(), None))
        queries.append(torch.randn(new, KV_HEADS * GROUP, WIDTH).to(dtype))
        keys, values = context.double().repeat_interleave(GROUP, 1).unbind(2)
        scores = torch.einsum("qhd,khd->hqk", queries[-1].double(), keys) / WIDTH**0.5
        shares = scores.masked_fill(positions > positions[cached:, None], -torch.inf).softmax(-1)
        expected.append(torch.einsum("hqk,khd->qhd", shares, values))

    queries, expected = torch.cat(queries), torch.cat(expected)
    attended, calls = torch.full_like(expected, torch.nan), list(attention_calls(batch, layout, dtype))
    for call in calls:
        attended[call.rows] = call.attend(queries[call.rows], pool.view(-1, BLOCK * WIDTH)).double()
    torch.testing.assert_close(attended, expected, rtol=0, atol=tolerance)
    assert [len(call.rows) for call in calls if isinstance(call, Decodes)] == [3, 1]


def test_the_kernels_of_ever_new_shapes_do_not_pile_up():
    script = """
import psutil, torch
from warmturn.worker.model.onednn import multiply
torch.set_num_threads(1)
before = psutil.Process().memory_info().rss
for tokens in range(100, 1100):
    multiply(torch.ones(2 + tokens % 127, 16), torch.ones(tokens, 16))
print((psutil.Process().memory_info().rss - before) >> 20)
"""
    if not has_onednn(torch.float32):
        pytest.skip("needs oneDNN")
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 200
