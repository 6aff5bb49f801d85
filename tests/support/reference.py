"""Holding a worker's tokens and logits against transformers' own."""

import itertools
from functools import cache

import torch
from support.http import complete
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-3


@cache
def reference_model(model_path):
    return AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32).eval()


def reference_logits(model, prompt, output_ids):
    """The logits before each output token. Where their argmax is that token throughout, the output is greedy."""
    with torch.inference_mode():
        tokens = torch.tensor([prompt + output_ids[:-1]], device=model.device)
        return model(tokens, logits_to_keep=len(output_ids)).logits[0].float().cpu()


class Auditor:
    """Taps the logits of hosted workers. A request's seed, which greedy decoding ignores, tells whose they are."""

    def __init__(self, model_path, *workers):
        self.batch_sizes = []
        self._model_path = model_path
        self._logits = {}
        self._seeds = itertools.count()
        for worker in workers:
            self._tap(worker.core.model.runner)

    def observe(self, url, prompt, max_tokens=6, **fields):
        seed = next(self._seeds)
        reply = complete(url, prompt, max_tokens, seed=seed, **fields)
        return reply, torch.stack([self._logits[seed, len(prompt) + step] for step in range(max_tokens)])

    def check(self, url, prompt, max_tokens=6, **fields):
        reply, logits = self.observe(url, prompt, max_tokens, **fields)
        expected = reference_logits(reference_model(self._model_path), prompt, reply.token_ids)
        assert (logits - expected).abs().max() < TOLERANCE, "the logits differ"
        assert reply.token_ids == expected.argmax(-1).tolist()
        return reply

    def _tap(self, runner):
        forward = runner.forward

        def tapped(batch, *token_ids):
            logits = forward(batch, *token_ids)
            self.batch_sizes.append([len(work.token_ids) for work in batch])
            for row, work in enumerate(batch):
                if work.sampling:
                    self._logits[work.sampling.seed, work.end_position] = logits[row].float().cpu().clone()
            return logits

        runner.forward = tapped


def zero_page(worker, page):
    model = worker.core.model
    pool = torch.as_tensor(model.memory.regions[0]).view(torch.uint8)
    pool.view(-1, model.layout.page_bytes)[page] = 0
    if torch.cuda.is_available():
        torch.cuda.synchronize()
