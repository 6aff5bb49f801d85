"""The soak's judges can fail. The soak itself takes minutes, and is a benchmark."""

import asyncio
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import soak_checks
from soak_clients import OUTPUT_TOKENS, one_turn

ANSWER = list(range(OUTPUT_TOKENS))


@pytest.mark.parametrize(
    ("token_ids", "outcome"),
    [(ANSWER, "right, small, move"), ([99, *ANSWER[1:]], "WRONG"), (ANSWER[:-1], "WRONG")],
    ids=["whole", "another token", "cut short"],
)
def test_an_answer_is_right_only_if_it_is_whole_and_as_expected(token_ids, outcome):
    async def answer(request):
        text = f'data: {{"choices": [{{"token_ids": {token_ids}}}]}}\n\n'
        return web.Response(text=text, headers={"x-warmturn-route": "move", "x-request-id": "1"})

    async def ask():
        app = web.Application()
        app.router.add_post("/v1/completions", answer)
        async with LocalServer(app) as server, aiohttp.ClientSession() as http:
            return await one_turn(http, f"http://{server.host}:{server.port}", "small", "session", [1], ANSWER[:4])

    assert asyncio.run(ask()) == outcome


@pytest.mark.parametrize(("megabytes", "is_amiss"), [(1, False), (2 * soak_checks.MOST_GROWTH_MB, True)])
def test_a_process_that_grows_is_noticed(megabytes, is_amiss):
    program = "print(); kept = b'x' * int(input()); print(); input()"
    command = [sys.executable, "-u", "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        memory = soak_checks.MemoryWatch({"worker": SimpleNamespace(process=process)})
        process.stdout.readline()
        memory.sample()
        print(megabytes * 10**6, file=process.stdin, flush=True)
        process.stdout.readline()
        memory.sample()
        process.kill()
    assert soak_checks.is_amiss(memory.judge()) == is_amiss


def test_a_run_that_left_something_untried_fails():
    outcomes = Counter(soak_checks.MUST_HAPPEN)
    assert not soak_checks.is_amiss(outcomes + soak_checks.never_tried(outcomes))
    del outcomes[soak_checks.ROUTERS_KILLED]
    assert soak_checks.is_amiss(outcomes + soak_checks.never_tried(outcomes))
