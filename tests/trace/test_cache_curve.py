from collections import OrderedDict
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from warmturn.trace.cache_curve import reused_tokens_by_capacity
from warmturn.trace.calls import Call, link
from warmturn.trace.model import Trace


def reused_by_a_real_cache(prompts, capacity):
    cache, reused = OrderedDict(), 0
    for prompt in prompts:
        prefixes = [prompt[: length + 1] for length in range(len(prompt))]
        reused += sum(prefix in cache for prefix in prefixes)
        for prefix in reversed(prefixes):
            cache[prefix] = None
            cache.move_to_end(prefix)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return reused


@given(st.lists(st.text("ab", min_size=1, max_size=8), min_size=1, max_size=40))
def test_the_curve_is_what_an_lru_cache_of_each_size_would_hit(prompts):
    calls = [
        Call(
            request_id=str(index),
            arrival_s=index,
            input_length=len(prompt),
            output_length=1,
            keys=[prompt[: length + 1] for length in range(len(prompt))],
            block_tokens=1,
        )
        for index, prompt in enumerate(prompts)
    ]
    capacities = [1, 3, 8, 13, 30, 1000]
    with patch("warmturn.trace.cache_curve._FAN_OUT", 2):
        curve = reused_tokens_by_capacity(Trace(link(calls), True, False), capacities)
    assert curve == [reused_by_a_real_cache(prompts, capacity) for capacity in capacities]
