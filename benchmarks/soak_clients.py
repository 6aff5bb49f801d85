"""The soak's clients: they spray turns over the routers, hang up at random, and count how each turn ended."""

import asyncio
import json
import random
import time

import aiohttp
from soak_fleet import HANG_S

CLIENTS, OUTPUT_TOKENS = 6, 24
DISCONNECTED_SHARE = 0.1
# A process takes a moment to die, and may accept a turn meanwhile.
DYING_S = 1


class ExplicitError(Exception):
    pass


async def one_turn(http, url, model, session, prompt, expected):
    """How it ended."""
    body = {"model": model, "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True, "cache_salt": session}
    token_ids = []
    async with http.post(f"{url}/v1/completions", json=body, headers={"x-session-id": session}) as reply:
        if reply.status != 200:
            text = await reply.text()
            if "fleet_full" in text:
                return "refused by the gate"
            raise ExplicitError(reply.status, text)
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if "error" in event:
                    raise ExplicitError("in the stream", event["error"])
                token_ids += [each for choice in event["choices"] for each in choice.get("token_ids") or ()]
        if len(token_ids) == OUTPUT_TOKENS and token_ids[: len(expected)] == expected:
            return f"right, {model}, {reply.headers['x-warmturn-route']}"
        print(f"Request {reply.headers['x-request-id']} got {token_ids}, and not {expected}", flush=True)
        return "WRONG"


class Clients:
    def __init__(self, http, fleet, scripts, outcomes):
        self._http = http
        self._fleet = fleet
        self._scripts = scripts
        self._outcomes = outcomes
        self._is_stopped = False

    async def run(self):
        await asyncio.gather(*(self._converse() for _ in range(CLIENTS)))

    def stop(self):
        self._is_stopped = True

    async def _converse(self):
        while not self._is_stopped:
            for model, session, turn in self._new_session():
                if self._is_stopped:
                    return
                outcome = await self._send(model, session, turn)
                self._outcomes[outcome] += 1
                await asyncio.sleep(random.expovariate(5))

    def _new_session(self):
        """It talks to one model and then the other, under one name and salt, and opens both with the same prompt."""
        session = f"{random.getrandbits(64):x}"
        number = random.randrange(min(map(len, self._scripts.values())))
        for model in random.sample(list(self._scripts), len(self._scripts)):
            for turn in self._scripts[model][number]:
                yield model, session, turn

    async def _send(self, model, session, turn):
        """Only a kill excuses an error, so a rollout may cause none. Only its own router's excuses a broken stream."""
        router = random.choice(self._fleet.routers)
        leaves = random.random() < DISCONNECTED_SHARE
        sent_s = time.monotonic()
        try:
            async with asyncio.timeout(random.uniform(0, 0.3) if leaves else HANG_S):
                return await one_turn(self._http, router.url, model, session, *turn)
        except TimeoutError:
            return "disconnected" if leaves else "HUNG"
        except aiohttp.ClientError as error:
            return "cut off with its router" if router.was_killed else f"BROKEN by {type(error).__name__}"
        except ExplicitError as error:
            place, message = error.args
            if sent_s < self._fleet.last_kill_s + DYING_S:
                return f"explicit error {place}, at a kill"
            print(f"{time.strftime('%X')} A turn of {model} failed: {message}", flush=True)
            return f"FAILED {place}, with no kill"
