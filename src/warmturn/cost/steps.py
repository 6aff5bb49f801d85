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
    decodes = prefills = prefill_tokens = 0
    decodes_own_s = prefills_own_s = longest_own_s = 0.0
    for cached, new in chunks:
        if new == 1:
            decodes += 1
            decodes_own_s += _decode_own_s(times, cached)
        else:
            own_s = _prefill_own_s(times, cached, new)
            prefills, prefill_tokens = prefills + 1, prefill_tokens + new
            prefills_own_s, longest_own_s = prefills_own_s + own_s, max(longest_own_s, own_s)
    own_s = decodes_own_s / times.dp_size + max(prefills_own_s / times.dp_size, longest_own_s)
    device_s = _shared_s(times, decodes, prefills, prefill_tokens) + own_s
    if decodes and times.draft_tokens:
        # The engine counts one token for each decode, so they take only that token's share of their time.
        decoding_s = _shared_s(times, decodes) + decodes_own_s / times.dp_size
        device_s -= decoding_s * (1 - 1 / times.tokens_per_step)
    launch_start_s = times.per_admitted_token_s * admitted_tokens - last_step_s * times.has_async_scheduling
    launch_s = times.least_prefill_s if prefills else 0.0
    return max(max(launch_start_s, 0.0) + device_s, launch_start_s + launch_s)


def decode_seconds(times: StepTimes, batch: int, context_tokens: int, steps: int = 1) -> float:
    """Passes of decodes alone, over so many tokens of context in all. Each adds a token to every sequence."""
    mean_context_tokens = context_tokens + batch * (steps - 1) / 2
    own_s = batch * _decode_own_s(times, mean_context_tokens / batch) / times.dp_size
    return steps * (_shared_s(times, batch) + own_s) / times.tokens_per_step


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


def _decode_own_s(times: StepTimes, cached: float) -> float:
    """A sequence's own part of a pass is chiefly its attention."""
    seconds = times.per_context_token_s * cached
    if times.window_tokens:
        seconds += times.per_window_token_s * min(cached, times.window_tokens)
    return seconds + times.per_own_token_s * (1 + times.draft_tokens)


def _prefill_own_s(times: StepTimes, cached: int, new: int) -> float:
    # Attention is bound by arithmetic or by memory, not by both.
    seconds = max(times.per_attended_pair_s * new * (cached + new / 2), times.per_context_token_s * cached)
    if times.window_tokens:
        filling = min(new, max(0, times.window_tokens - cached))
        seconds += times.per_window_pair_s * (filling * (cached + filling / 2) + (new - filling) * times.window_tokens)
    return seconds + times.per_own_token_s * new


def _shared_s(times: StepTimes, decodes: int, prefills: int = 0, prefill_tokens: int = 0) -> float:
    tokens = prefill_tokens + decodes * (1 + times.draft_tokens)
    reading_s = times.weights_s + times.experts_s * (1 - (1 - times.expert_share) ** tokens)
    # Reading weights and multiplying by them overlap, though not fully where they take about as long.
    layers_s = math.hypot(reading_s, times.per_token_s * tokens)
    return times.fixed_s + layers_s + times.per_sequence_s * (decodes + prefills) + times.drafting_s * bool(decodes)
