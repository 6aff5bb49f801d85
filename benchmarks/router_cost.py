"""What a router costs: ours beside the Rust routers in their cache-aware modes, each alone on one core.

python benchmarks/router_cost.py [SGLANG_ROUTER VLLM_ROUTER SMG]      (the three commands)

Two mock vLLM workers and the client share another core. Requests are 32 conversations of 200 KB with a common
20 KB system prompt, and every answer's events are counted. The routers take turns, and each figure is the median of
its rounds. Ours keeps its log of turns on. The others log warnings only.
"""

import asyncio
import json
import logging
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import aiohttp
import psutil
import uvloop
from aiohttp import web

from warmturn.common.network import allow_many_connections, listen, port_of

ROUNDS, CHUNKS, PACE_S, CONNECTIONS, PACED_STREAMS, OPEN_STREAMS = 5, 200, 0.01, 32, 64, 1000
ROUTER_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
MODEL = "mock"
CHOICE = {"index": 0, "delta": {"content": " the"}, "logprobs": None, "finish_reason": None}
HEAD = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
EVENT = b"data: %s\n\n" % json.dumps(HEAD | {"choices": [CHOICE]}).encode()


def conversations():
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=generator.randint(2, 9))) for _ in range(5000)]

    def message(role, size):
        return {"role": role, "content": " ".join(generator.choices(words, k=size // 6))[:size]}

    system = message("system", 20_000)
    return [[system, *(message(("user", "assistant")[turn % 2], 2250) for turn in range(79))] for _ in range(32)]


def body(messages, pace="now", chunks=CHUNKS):
    """The last message tells the mock how to answer, since some routers drop fields that they do not know."""
    told = {"role": "user", "content": f"answer={pace}:{chunks};"}
    return json.dumps({"model": MODEL, "stream": True, "max_tokens": chunks, "messages": [*messages, told]}).encode()


def run_mocks(listeners):
    gathered, waiting = [asyncio.Event()], count(1)

    async def chat(request):
        pace, chunks = (await request.read()).rpartition(b"answer=")[2].partition(b";")[0].split(b":")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for index in range(int(chunks)):
            await response.write(EVENT)
            if pace == b"paced":
                await asyncio.sleep(PACE_S)
            elif pace == b"together" and index == 0:
                everyone = gathered[-1]
                if next(waiting) % OPEN_STREAMS == 0:
                    everyone.set()
                    gathered.append(asyncio.Event())
                await everyone.wait()
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def render(request):
        """vllm-router asks for token ids. These cost a worker nothing, and are equal where the bodies are."""
        content = await request.read()
        if content not in rendered:
            rendered[content] = json.dumps({"token_ids": list(content[::4])}).encode()
        return web.Response(body=rendered[content], content_type="application/json")

    async def describe(request):
        card = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL, "max_model_len": 10**6}
        return web.json_response({"object": "list", "data": [card], "model_path": MODEL, "version": "0.33.0"})

    async def serve():
        app = web.Application(client_max_size=2**26)
        app.add_routes([web.post("/v1/chat/completions", chat), web.post("/v1/chat/completions/render", render)])
        app.add_routes(web.get(path, describe) for path in ("/health", "/v1/models", "/version", "/get_model_info"))
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        for listener in listeners:
            await web.SockSite(runner, listener, backlog=4096).start()
        await asyncio.Event().wait()

    rendered = {}
    # Some routers try gRPC first.
    logging.disable()
    uvloop.run(serve())


def free_port():
    with listen("127.0.0.1", 0) as listener:
        return port_of(listener)


@contextmanager
def router(name, program, workers):
    port = free_port()
    if name == "warmturn":
        flags = ["route", *(f"--direct-url={url}" for url in workers)]
    else:
        flags = [*["launch"] * (name != "vllm-router"), "--worker-urls", *workers, "--policy", "cache_aware"]
        flags += ["--log-level", "warning" if name == "vllm-router" else "warn"]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    command = ["taskset", "-c", str(ROUTER_CORE), *program, *flags, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.kill()


async def ask(http, url, content):
    """The seconds that a whole answer takes."""
    started_s, received = time.perf_counter(), []
    async with http.post(f"{url}/v1/chat/completions", data=content, raise_for_status=True) as reply:
        while chunk := await reply.content.readany():
            received.append(chunk)
            # Without this, sglang-router's last write waits 40 ms for a delayed acknowledgement.
            if reply.connection and b"=now:" in content[-40:]:
                reply.connection.transport.get_extra_info("socket").setsockopt(6, socket.TCP_QUICKACK, 1)
    assert b"".join(received).count(b'" the"') == int(content[-40:].rpartition(b":")[2].partition(b";")[0])
    return time.perf_counter() - started_s


async def cpu_s_of(process, works):
    before = sum(process.cpu_times()[:2])
    await asyncio.gather(*works)
    return sum(process.cpu_times()[:2]) - before


async def one_round(http, url, process, direct_url, bodies):
    async def in_turn(target, contents):
        return [await ask(http, target, content) for content in contents]

    per_request_s = await cpu_s_of(process, [in_turn(url, [each] * 12) for each in bodies]) / (12 * CONNECTIONS)
    pairs = [(await ask(http, url, each), await ask(http, direct_url, each)) for each in bodies * 3]
    added_s = statistics.median(each[0] for each in pairs) - statistics.median(each[1] for each in pairs)
    paced = [ask(http, url, body([], "paced")) for _ in range(PACED_STREAMS)]
    return 1e3 * per_request_s, 1e6 * await cpu_s_of(process, paced) / (PACED_STREAMS * CHUNKS), 1e3 * added_s


async def holds_streams(http, url):
    """No stream gets its second chunk until all have had their first."""
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(30):
            return all(await asyncio.gather(*(ask(http, url, body([], "together", 2)) for _ in range(OPEN_STREAMS))))
    return False


async def compare(routers, direct_url):
    bodies, rounds = list(map(body, conversations())), {name: [] for name in routers}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers={"Content-Type": "application/json"}) as http:
        for url, process in routers.values():
            for _ in range(600):
                assert process.status() != psutil.STATUS_ZOMBIE, "a router has exited"
                with suppress(aiohttp.ClientError):
                    await asyncio.gather(*(ask(http, url, each) for each in bodies))
                    break
                await asyncio.sleep(0.2)
        for _ in range(ROUNDS):
            for name, (url, process) in routers.items():
                rounds[name].append(await one_round(http, url, process, direct_url, bodies))
        print(f"{'':14} CPU ms a request  CPU us a chunk  added ms  {OPEN_STREAMS} streams  MB")
        for name, (url, process) in routers.items():
            request_ms, chunk_us, added_ms = map(statistics.median, zip(*rounds[name], strict=True))
            held, megabytes = await holds_streams(http, url), process.memory_info().rss / 1e6
            print(f"{name:14} {request_ms:16.2f} {chunk_us:15.1f} {added_ms:9.2f} {held!s:>13} {megabytes:4.0f}")


def main():
    allow_many_connections()
    os.sched_setaffinity(0, {LOAD_CORE})
    listeners = [listen("127.0.0.1", 0) for _ in range(2)]
    workers = [f"http://127.0.0.1:{port_of(each)}" for each in listeners]
    multiprocessing.get_context("fork").Process(target=run_mocks, args=(listeners,), daemon=True).start()
    programs = {"warmturn": [sys.executable, "-m", "warmturn"]}
    programs |= {
        name: [path] for name, path in zip(("sglang-router", "vllm-router", "smg"), sys.argv[1:], strict=False)
    }
    with ExitStack() as stack:
        routers = {name: stack.enter_context(router(name, program, workers)) for name, program in programs.items()}
        uvloop.run(compare(routers, workers[0]))


if __name__ == "__main__":
    main()
