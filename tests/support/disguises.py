"""A timed worker behind the pages of vLLM or SGLang, for settings that need GPUs and for faults.

The pages have the fields of vLLM 0.36 and SGLang 1.0 that the probes read.
"""

import json

import aiohttp
from aiohttp import web
from support.mocks import fixed

MODEL = "Qwen/Qwen3-8B"
CONTEXT_TOKENS = 1024
CAPACITY_TOKENS = 4096


class Counts:
    def __init__(self):
        self.requests = 0
        self.prompt_tokens = 0
        self.running = 0
        self.pulled_tokens = 0
        self.keys = set()


def relaying(url, reports_hits=True):
    """A handler that passes a completion on, and takes out what only our workers say."""

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        body = await request.json() | {"model": MODEL}
        async with aiohttp.ClientSession() as http, http.post(f"{url}/v1/completions", json=body) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    event.pop("warmturn", None)
                    if event.get("usage") and not reports_hits:
                        event["usage"]["prompt_tokens_details"] = None
                    line = b"data: " + json.dumps(event).encode() + b"\n"
                await response.write(line)
        return response

    return answer


def vllm(host, completions=None, *, cache=None, config=None, card=None, ranks=1, line="", routes=None, key=None):
    """`config` is None outside development mode, and otherwise changes parts of `vllm_config`.

    `line` is added to its metrics.
    """
    counts = Counts()
    # Each rank's line has the blocks of them all.
    labels = {"block_size": 16, "cache_dtype": "auto", "num_gpu_blocks": ranks * CAPACITY_TOKENS // 16} | (cache or {})
    spelt = ",".join(f'{name}="{value}"' for name, value in labels.items())

    async def metrics(request):
        lines = [f'vllm:cache_config_info{{{spelt},engine="{rank}"}} 1.0' for rank in range(ranks)]
        lines += [
            f'vllm:num_requests_running{{engine="0"}} {counts.running}',
            'vllm:num_requests_waiting{engine="0"} 0',
            f'vllm:prompt_tokens_total{{engine="0"}} {counts.prompt_tokens}',
            f'vllm:prompt_tokens_by_source_total{{source="external_kv_transfer"}} {counts.pulled_tokens}',
            line,
        ]
        return web.Response(text="\n".join(lines))

    pages = {"/metrics": metrics, "/version": fixed({"version": "0.36.0"})}
    if config is not None:
        usual = {
            "model_config": {"dtype": "torch.bfloat16", "quantization": None},
            "parallel_config": {"tensor_parallel_size": 1},
            "scheduler_config": {"max_num_batched_tokens": 2048},
            "device_config": {"device": "cuda"},
        }
        whole = usual | {name: usual.get(name, {}) | part for name, part in config.items()}
        system = {"nvidia_gpu_models": "GPU 0: NVIDIA H200\nGPU 1: NVIDIA H200"}
        pages["/server_info"] = fixed({"vllm_config": whole, "system_env": system})
    return _serve(host, "vllm", counts, completions, card, pages | (routes or {}), key)


def sglang(host, completions=None, *, routes=None, **arguments):
    counts = Counts()
    info = {
        "model_path": MODEL,
        "device": "cuda",
        "dtype": "auto",
        "quantization": None,
        "kv_cache_dtype": "auto",
        "tp_size": 1,
        "page_size": 1,
        "chunked_prefill_size": 4096,
        "max_total_num_tokens": CAPACITY_TOKENS,
    }

    async def loads(request):
        load = {"num_running_reqs": counts.running, "num_waiting_reqs": 0}
        load |= {"num_used_tokens": 0, "max_total_num_tokens": CAPACITY_TOKENS}
        load |= {"total_received_reqs": counts.requests, "total_received_tokens": counts.prompt_tokens}
        return web.json_response({"accelerator": "NVIDIA H200", "loads": [load]})

    pages = {"/server_info": fixed(info | arguments), "/v1/loads": loads}
    return _serve(host, "sglang", counts, completions, None, pages | (routes or {}), None)


def _serve(host, engine, counts, completions, card, pages, key):
    completions = completions or relaying(host.timed_worker(model_path=MODEL).url)

    async def counted(request):
        counts.requests += 1
        counts.prompt_tokens += len((await request.json())["prompt"])
        return await completions(request)

    def guarded(handler):
        async def answer(request):
            given = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if given:
                counts.keys.add(given)
            if key and given != key and request.path.startswith("/v1"):
                return web.json_response({"error": "Unauthorized"}, status=401)
            return await handler(request)

        return answer

    listed = {"id": MODEL, "root": MODEL, "owned_by": engine, "max_model_len": CONTEXT_TOKENS} | (card or {})
    routes = {"/v1/models": fixed({"data": [listed]}), "/v1/completions": counted} | pages
    server = host.mock({path: guarded(handler) for path, handler in routes.items()})
    server.core = counts
    return server
