"""The cost model beside timings that others have published. docs/benchmarks.md credits them.

python benchmarks/published_timings.py
"""

from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import find_profile
from warmturn.cost.steps import decode_seconds, intake_seconds, prefill_seconds

# The source says only that its contexts are those of chats.
CHAT_TOKENS = 1024
STEP_TOKENS = 8192
H20_PREFILLS_S = {2048: 0.143, 8192: 0.583, 32_768: 4.52, 65_536: 15.6, 131_072: 57.0}


def times_of(hardware, model, **types):
    return find_profile(hardware, model, ServerConfig(types=DataTypes(**types))).step_times


def ttft_s(times, tokens):
    return intake_seconds(times, tokens) + prefill_seconds(times, 0, tokens, STEP_TOKENS)


def busy_tpot_s(times, inputs, outputs, batch):
    """In a closed loop, each request also waits through the prefills of all the others."""
    decode_s = decode_seconds(times, batch, batch * (inputs + outputs // 2))
    return decode_s + (batch - 1) * (prefill_seconds(times, 0, inputs) - times.fixed_s) / outputs


def comparisons():
    """Each a title, and its points with their published and their modelled seconds."""
    times = times_of("h20", "Qwen/Qwen3-Coder-30B-A3B-Instruct")
    yield "Fitted: H20, Qwen3-Coder-30B-A3B, prefill", [(n, s, ttft_s(times, n)) for n, s in H20_PREFILLS_S.items()]
    for title, model, published in (
        ("H100, Qwen3-8B", "Qwen/Qwen3-8B", {8: 8.2, 32: 10.6, 64: 14.0, 128: 20.7, 256: 31.4}),
        ("H100, Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B", {8: 12.9, 16: 17.6, 32: 22.6, 64: 28.9}),
    ):
        times = times_of("h100", model)
        points = [(n, ms / 1000, decode_seconds(times, n, n * CHAT_TOKENS)) for n, ms in published.items()]
        yield f"{title}, decode step by batch", points
    for model, published in (("Qwen3-8B", (25.1, 27.7, 39.4, 111.7)), ("Qwen3-30B-A3B", (14.9, 16.7, 25.5, 94.6))):
        times, inputs = times_of("h20", f"Qwen/{model}"), (1, 6144, 30_720, 129_042)
        modelled = [ttft_s(times, n) + decode_seconds(times, 1, n, 2047) for n in inputs]
        yield f"H20, {model}, 2,048 outputs by input", list(zip(inputs, published, modelled, strict=True))
    times = times_of("h200", "meta-llama/Llama-3.1-8B-Instruct", quantization="fp8", kv_cache_dtype="fp8")
    published = {(2000, 100, 64): 9.7, (4000, 1000, 128): 22.0, (8000, 500, 48): 15.6}
    points = [(load, ms / 1000, busy_tpot_s(times, *load)) for load, ms in published.items()]
    yield "H200, Llama-3.1-8B in 8 bits, TPOT by input, output and batch", points


if __name__ == "__main__":
    for title, points in comparisons():
        print(title)
        for point, published_s, modelled_s in points:
            print(f"  {point!s:18}{published_s:9.4g} s{modelled_s:9.4g} s{modelled_s / published_s - 1:+7.0%}")
