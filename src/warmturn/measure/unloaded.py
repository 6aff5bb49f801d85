"""How fast workers are with nothing else to do."""

import asyncio
import random
from collections.abc import Sequence
from statistics import median

import msgspec

from warmturn.common.errors import RunError
from warmturn.measure.client import COMPLETIONS_PATH, Client
from warmturn.measure.exchange import Exchange
from warmturn.measure.prompts import IdPrompts
from warmturn.measure.records import UnloadedSpeed
from warmturn.measure.servers import describe_server

_PROMPT_TOKENS = 48
_OUTPUT_TOKENS = 5
_TIMED_PROBES = 3


async def measure_unloaded_speed(client: Client, worker_urls: Sequence[str]) -> UnloadedSpeed:
    """The workers are timed side by side, since that is how they will share the machine's memory and cooling."""
    by_worker = await asyncio.gather(*(_probe(client, url) for url in worker_urls))
    probes = [exchange for exchanges in by_worker for exchange in exchanges]
    return UnloadedSpeed(
        prefill_token_s=median(exchange.ttft_s or 0.0 for exchange in probes) / _PROMPT_TOKENS,
        decode_step_s=median(exchange.tpot_s or 0.0 for exchange in probes),
        probe_s=median(exchange.latency_s for exchange in probes),
    )


async def _probe(client: Client, url: str) -> list[Exchange]:
    """Sends prompts that no cache has seen, one at a time."""
    server = await describe_server(client, url)
    prompts = IdPrompts(server.vocab_size)
    exchanges = []
    for _ in range(1 + _TIMED_PROBES):
        prompt = prompts.filler(random.getrandbits(63), _PROMPT_TOKENS)
        body = {"model": server.model.id, "prompt": prompt, **prompts.output_fields(_OUTPUT_TOKENS, stream=True)}
        exchange = await client.generate(server.url_of(COMPLETIONS_PATH), msgspec.json.encode(body))
        if exchange.error:
            raise RunError(f"timing the idle worker at {url} failed: {exchange.error}")
        exchanges.append(exchange)
    # The first pays for lazy initialisation.
    return exchanges[1:]
