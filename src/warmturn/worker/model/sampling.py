"""Choosing tokens from logits."""

from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from warmturn.worker.runner import History, Sampled, SamplingRule, Work

# Below this, dividing by the temperature would overflow before it made a difference.
_GREEDY_TEMPERATURE = 1e-5


@torch.inference_mode()
def sample(logits: Tensor, batch: Sequence[Work]) -> list[Sampled]:
    """One token for each work that samples. Returns only once the device has finished the batch."""
    token_ids = choose(logits, batch).tolist()
    return [_with_logprobs(token_ids[row], logits, row, rule.logprobs) for row, rule in _rules_of(batch).items()]


def choose(logits: Tensor, batch: Sequence[Work]) -> Tensor:
    """A token for each row. With plain rules it waits for nothing."""
    rules = _rules_of(batch)
    allowed = logits
    if any(rule.banned_ids or rule.history for rule in rules.values()):
        allowed = logits.to(torch.float32, copy=True)
        for row, rule in rules.items():
            if rule.history:
                _penalise(allowed[row], rule, rule.history)
            allowed[row, list(rule.banned_ids)] = -torch.inf
    # On a CPU `argmax` takes four times as long.
    chosen = allowed.max(dim=-1).indices
    if drawn := [row for row, rule in rules.items() if rule.temperature > _GREEDY_TEMPERATURE]:
        rows = _upload(drawn, logits.device)
        chosen[rows] = _draw(allowed[rows], [(rules[row], batch[row].end_position) for row in drawn])
    return chosen


def _rules_of(batch: Sequence[Work]) -> dict[int, SamplingRule]:
    return {row: work.sampling for row, work in enumerate(batch) if work.sampling}


def _upload(values: Sequence[object], device: torch.device) -> Tensor:
    return torch.tensor(values, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def _penalise(logits: Tensor, rule: SamplingRule, history: History) -> None:
    token_ids = torch.from_numpy(history.token_ids).to(logits.device)
    if rule.repetition_penalty != 1:
        seen = logits[token_ids]
        logits[token_ids] = torch.where(seen > 0, seen / rule.repetition_penalty, seen * rule.repetition_penalty)
    if rule.presence_penalty or rule.frequency_penalty:
        counts = torch.bincount(token_ids[history.prompt_tokens :], minlength=len(logits))
        logits -= rule.frequency_penalty * counts + rule.presence_penalty * (counts > 0)


def _draw(logits: Tensor, draws: list[tuple[SamplingRule, int]]) -> Tensor:
    vocab_size = logits.shape[1]
    options = [
        (rule.temperature, rule.min_p, rule.top_p, rule.top_k or vocab_size, _uniform(rule.seed, at))
        for rule, at in draws
    ]
    temperature, min_p, top_p, top_k, uniform = _upload(options, logits.device).T[:, :, None]
    shares, token_ids = (logits.float() / temperature).softmax(dim=-1).sort(dim=-1, descending=True, stable=True)
    # In vLLM's order: min-p, top-k, top-p.
    shares *= shares >= min_p * shares[:, :1]
    shares *= torch.arange(vocab_size, device=logits.device) < top_k
    cumulative = shares.cumsum(dim=-1)
    # The nucleus ends with the token that takes it to top-p.
    last = torch.searchsorted(cumulative, top_p * cumulative[:, -1:])
    ranks = torch.searchsorted(cumulative, uniform * cumulative.gather(1, last.clamp(max=vocab_size - 1)))
    return torch.gather(token_ids, 1, ranks.clamp(max=vocab_size - 1))[:, 0]


def _uniform(seed: int, position: int) -> float:
    """A function of seed and position alone, so batching, preemption and the route cannot change a draw."""
    return xxhash.xxh3_64_intdigest(seed.to_bytes(8, "little", signed=True), seed=position) / 2**64


def _with_logprobs(token_id: int, logits: Tensor, row: int, alternatives: int | None) -> Sampled:
    if alternatives is None:
        return Sampled(token_id)
    logprobs = logits[row].float().log_softmax(dim=-1)
    likeliest = logprobs.topk(alternatives)
    pairs = list(zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True))
    return Sampled(token_id, float(logprobs[token_id]), pairs)
