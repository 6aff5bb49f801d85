"""How long forward passes take, from their coefficients.

A pass has a part that its sequences share, which is the weights, and each sequence's own part, which is chiefly its
attention. Under data parallelism the own parts run side by side. docs/planning.md has the formulas.
"""

import math
from collections.abc import Iterable

from warmturn.wire.info import StepTimes


def step_seconds(
    times: StepTimes, chunks: Iterable[tuple[int, int]], admitted_tokens: int = 0, last_step_s: float = 0.0
) -> float:
    """One pass, from the end of the last, which took `last_step_s`. A chunk is a sequence's cached and new tokens.

    `admitted_tokens` are the whole prompts of the requests for which this is the first pass.
    """
    decodes = prefills = prefill_tokens = 0
    decodes_own_s = prefills_own_s = longest_own_s = 0.0
    for cached, new in chunks:
        if new == 1:
            decodes += 1
            decodes_own_s += _decode_own_s(times, cached)
        else:
            own_s = _prefill_own_s(times, cached, new)
            prefills += 1
            prefill_tokens += new
            prefills_own_s += own_s
            longest_own_s = max(longest_own_s, own_s)
    # One prefill cannot be divided among data-parallel ranks.
    own_s = decodes_own_s / times.dp_size + max(prefills_own_s / times.dp_size, longest_own_s)
    device_s = _shared_s(times, decodes, prefills, prefill_tokens) + own_s
    if decodes and times.draft_tokens:
        # The engine counts one token for each decode, so they take only that token's share of their time.
        decoding_s = _shared_s(times, decodes) + decodes_own_s / times.dp_size
        device_s -= decoding_s * (1 - 1 / times.tokens_per_step)
    launch_start_s = times.per_admitted_token_s * admitted_tokens
    if times.has_async_scheduling:
        # The host began on this pass when the device began the last.
        launch_start_s -= last_step_s
    launch_s = times.least_prefill_s if prefills else 0.0
    device_end_s = max(launch_start_s, 0.0) + device_s
    host_end_s = launch_start_s + launch_s
    return max(device_end_s, host_end_s)


def decode_seconds(times: StepTimes, batch: int, context_tokens: int, steps: int = 1) -> float:
    """Passes of decodes alone, over `context_tokens` in all. Each pass adds a token to every sequence."""
    mean_context_tokens = context_tokens + batch * (steps - 1) / 2
    own_s = batch * _decode_own_s(times, mean_context_tokens / batch) / times.dp_size
    return steps * (_shared_s(times, batch) + own_s) / times.tokens_per_step


def decode_share_seconds(times: StepTimes, batch: int, prompt_tokens: int, output_tokens: int) -> float:
    """One turn's share of a worker's time, in a batch of turns like it. Its first token comes with the prefill."""
    return decode_seconds(times, batch, batch * prompt_tokens, output_tokens - 1) / batch


def prefill_seconds(times: StepTimes, cached_tokens: int, new_tokens: int, step_tokens: int | None = None) -> float:
    """Alone on a worker: in one pass, or in chunks."""
    end = cached_tokens + new_tokens
    chunk_tokens = step_tokens or max(new_tokens, 1)
    starts = range(cached_tokens, end, chunk_tokens)
    return sum(step_seconds(times, [(start, min(chunk_tokens, end - start))]) for start in starts)


def intake_seconds(times: StepTimes, prompt_tokens: int) -> float:
    """On an idle worker, all of a TTFT but its passes."""
    return front_end_seconds(times, prompt_tokens) + times.per_admitted_token_s * prompt_tokens


def front_end_seconds(times: StepTimes, prompt_tokens: int) -> float:
    return times.request_s + times.per_prompt_token_s * prompt_tokens


def _decode_own_s(times: StepTimes, cached: float) -> float:
    seconds = times.per_context_token_s * cached
    if times.window_tokens:
        seconds += times.per_window_token_s * min(cached, times.window_tokens)
    return seconds + times.per_own_token_s * (1 + times.draft_tokens)


def _prefill_own_s(times: StepTimes, cached: int, new: int) -> float:
    # Attention is bound by arithmetic or by memory, not by both.
    pairs = new * (cached + new / 2)
    seconds = max(times.per_attended_pair_s * pairs, times.per_context_token_s * cached)
    if times.window_tokens:
        # These come before the window is full. Each of the others attends to a whole window.
        filling = min(new, max(0, times.window_tokens - cached))
        window_pairs = filling * (cached + filling / 2) + (new - filling) * times.window_tokens
        seconds += times.per_window_pair_s * window_pairs
    return seconds + times.per_own_token_s * new


def _shared_s(times: StepTimes, decodes: int, prefills: int = 0, prefill_tokens: int = 0) -> float:
    tokens = prefill_tokens + decodes * (1 + times.draft_tokens)
    share_of_experts_read = 1 - (1 - times.expert_share) ** tokens
    reading_s = times.weights_s + times.experts_s * share_of_experts_read
    # Reading weights and multiplying by them overlap, though not fully where they take about as long.
    layers_s = math.hypot(reading_s, times.per_token_s * tokens)
    drafting_s = times.drafting_s if decodes else 0.0
    return times.fixed_s + layers_s + times.per_sequence_s * (decodes + prefills) + drafting_s
