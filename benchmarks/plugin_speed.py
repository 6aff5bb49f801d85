"""What a pull costs inside vLLM, and what our plug-in adds to a decode step. docs/benchmarks.md starts the servers.

python benchmarks/plugin_speed.py SOURCE_URL READER_URL STOCK_URL
"""

import asyncio
import sys
import time
from functools import partial
from urllib.parse import urlsplit
from urllib.request import urlopen

import msgspec
from step_timing import decode_steps_s, generate, medians, new_prompt

from warmturn.measure.client import Client
from warmturn.wire.prometheus import MetricsPage


def figure(url, name):
    with urlopen(f"{url}/metrics") as page:
        return MetricsPage(page.read()).total(f"vllm:warmturn_{name}")


def clear(url, with_host):
    """It fails until the last request's copies have ended."""
    while True:
        with urlopen(f"{url}/reset_prefix_cache?reset_external={with_host}", b"") as answer:
            if msgspec.json.decode(answer.read())["success"]:
                return
        time.sleep(0.02)


def wait_for_copies(url):
    while figure(url, "pinned_blocks"):
        time.sleep(0.02)


async def first_token_s(client, source, reader, prompt, way):
    """Each way starts with the prompt in both of the source's tiers, and in neither of the reader's."""
    await generate(client, source, prompt)
    clear(reader, with_host=True)
    if "host" in way:
        clear(source, with_host=False)
    wait_for_copies(source)
    pull = {"remote_host": urlsplit(source).hostname, "remote_port": int(figure(source, "kv_port"))}
    url = source if way in ("a local hit", "its own host tier") else reader
    exchange = await generate(client, url, prompt, kv_transfer_params=pull if "peer" in way else None)
    assert exchange.cached_tokens == (0 if way == "computing" else len(prompt) - 1)
    return exchange.ttft_s


async def time_pulls(client, source, reader):
    ways = ("computing", "a local hit", "a peer's GPU", "its own host tier", "a peer's host tier")
    print("ms to one token. Targets: 80 from a peer's host tier at 8,192, and 72 from a peer's GPU at 32,768")
    print(f"{'tokens':>8}" + "".join(f"{way:>20}" for way in ways))
    for tokens in (1024, 8192, 32_768):
        times_s = await medians(ways, partial(first_token_s, client, source, reader, new_prompt(tokens + 1)))
        print(f"{tokens:8}" + "".join(f"{1000 * each:20.1f}" for each in times_s), flush=True)


async def time_decodes(client, plugin, stock):
    print("ms a decode step at 512 tokens of context. Target: the plug-in adds 1%")
    for batch in (8, 64):
        ours_s, theirs_s = await decode_steps_s(client, (plugin, stock), batch, 512)
        print(
            f"batch {batch:2}: {1000 * ours_s:.3f} with it, {1000 * theirs_s:.3f} without, {ours_s / theirs_s - 1:+.1%}"
        )


async def main(source, reader, stock):
    async with Client() as client:
        await time_pulls(client, source, reader)
        await time_decodes(client, reader, stock)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
