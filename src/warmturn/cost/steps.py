"""How long forward passes take, from their coefficients."""

import math
from collections.abc import Iterable

from warmturn.wire.info import StepTimes


def step_seconds(
    times: StepTimes, chunks: Iterable[tuple[int, int]], admitted_tokens: int = 0, last_step_s: float = 0.0
) -> float:
    """A pass over pairs of cached and new token counts, from the end of one that took `last_step_s`.

    `admitted_tokens` are the whole prompts of the requests that have their first pass in it.
    """
    tokens = sequences = 0
    attention_s = 0.0
    for cached, new in chunks:
        tokens, sequences = tokens + new, sequences + 1
        # Attention is bound by arithmetic or by memory, not by both.
        arithmetic_s = times.per_attended_pair_s * new * (cached + new / 2) if new > 1 else 0.0
        attention_s += max(arithmetic_s, times.per_context_token_s * cached)
    device_s = _without_attention_s(times, tokens, sequences) + attention_s
    launch_start_s = times.per_admitted_token_s * admitted_tokens - last_step_s * times.has_async_scheduling
    launch_s = times.least_prefill_s if tokens > sequences else 0.0
    return max(max(launch_start_s, 0.0) + device_s, launch_start_s + launch_s)


def decode_seconds(times: StepTimes, batch: int, context_tokens: int, steps: int = 1) -> float:
    """Passes of decodes alone, over so many tokens of context in all. Each adds a token to every sequence."""
    mean_context_tokens = context_tokens + batch * (steps - 1) / 2
    return steps * (_without_attention_s(times, batch, batch) + times.per_context_token_s * mean_context_tokens)


def decode_share_seconds(times: StepTimes, batch: int, prompt_tokens: int, output_tokens: int) -> float:
    """One turn's share of a worker's time, in a batch of turns like it. Its first token comes with the prefill."""
    return decode_seconds(times, batch, batch * prompt_tokens, output_tokens - 1) / batch


def prefill_seconds(times: StepTimes, cached_tokens: int, new_tokens: int, step_tokens: int | None = None) -> float:
    """Alone on a worker: in one pass, or in chunks."""
    end, step = cached_tokens + new_tokens, step_tokens or max(new_tokens, 1)
    return sum(step_seconds(times, [(start, min(step, end - start))]) for start in range(cached_tokens, end, step))


def intake_seconds(times: StepTimes, prompt_tokens: int) -> float:
    """On an idle worker, all of a TTFT but its passes."""
    return front_end_seconds(times, prompt_tokens) + times.per_admitted_token_s * prompt_tokens


def front_end_seconds(times: StepTimes, prompt_tokens: int) -> float:
    return times.request_s + times.per_prompt_token_s * prompt_tokens


def _without_attention_s(times: StepTimes, tokens: int, sequences: int) -> float:
    reading_s = times.weights_s + times.experts_s * (1 - (1 - times.expert_share) ** tokens)
    # Reading weights and multiplying by them overlap, though not fully where they take about as long.
    return times.fixed_s + math.hypot(reading_s, times.per_token_s * tokens) + times.per_sequence_s * sequences
