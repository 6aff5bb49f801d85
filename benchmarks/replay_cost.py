"""What replaying costs: the first 2,000 Mooncake requests at 20 times speed, against a mock that answers at once.

python benchmarks/replay_cost.py MOONCAKE_FILE [AIPERF_COMMAND]

CPU and memory cover each tool's whole process tree, start-up included. Lateness is seen from the mock: the n-th
arrival less the n-th scheduled time, with the least late request set to zero. aiperf needs the whole of the
default model's repository in the Hugging Face cache, which `hf download` fetches.
"""

import asyncio
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import uvloop

from warmturn.common.network import listen, port_of
from warmturn.worker.settings import DEFAULT_MODEL

REQUESTS, SPEED = 2000, 20
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(payload):
    event = b"data: %s\n\n" % (payload if isinstance(payload, bytes) else json.dumps(payload).encode())
    return b"%x\r\n%s\r\n" % (len(event), event)


def answer(is_chat, prompt_tokens, output_tokens):
    """One token in each chunk."""
    head = {"id": "1", "object": "chat.completion.chunk" if is_chat else "text_completion", "created": 1, "model": "m"}
    choice = {"index": 0, **({"delta": {"content": " the"}} if is_chat else {"text": " the", "token_ids": [260]})}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
    last = head | {"choices": [choice | {"finish_reason": "length"}], "usage": usage}
    return (
        HEAD + chunk(head | {"choices": [choice]}) * (output_tokens - 1) + chunk(last) + chunk(b"[DONE]") + b"0\r\n\r\n"
    )


def run_mock(listener, arrivals):
    async def serve(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                if not head.startswith(b"post"):
                    writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
                    continue
                body = await reader.readexactly(int(re.search(rb"content-length: *(\d+)", head)[1]))
                if b'"stream"' in body:
                    arrivals.send(time.monotonic())
                is_chat, output_tokens = b"/chat/" in head, int(re.search(rb'max_\w*tokens": ?(\d+)', body)[1])
                writer.write(answer(is_chat, body.count(b" " if is_chat else b","), output_tokens))

    async def main():
        await (await asyncio.start_server(serve, sock=listener, limit=2**22, backlog=4096)).serve_forever()

    uvloop.run(main())


def measure(name, command, arrivals, scheduled_s, log):
    started_s, cpu_s, peak_bytes, arrived_s = time.monotonic(), {}, 0, []
    process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    # A process that has ended still shows its times, until it is waited for.
    while True:
        has_ended, resident_bytes = process.status() == psutil.STATUS_ZOMBIE, 0
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                cpu_s[each.pid] = sum(each.cpu_times()[:2])
                resident_bytes += each.memory_info().rss
        peak_bytes = max(peak_bytes, resident_bytes)
        while arrivals.poll():
            arrived_s.append(arrivals.recv())
        if has_ended:
            break
        time.sleep(0.2)
    assert process.wait() == 0 and len(arrived_s) == REQUESTS, Path(log.name).read_text()[-3000:]
    lateness_s = np.array(arrived_s) - scheduled_s
    p50_ms, p99_ms = 1000 * np.percentile(lateness_s - lateness_s.min(), [50, 99])
    print(f"{name:15} {time.monotonic() - started_s:6.1f} s  {sum(cpu_s.values()):6.1f} CPU-s", end="  ")
    print(f"{peak_bytes / 1e6:5.0f} MB  lateness p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms", flush=True)


def main(mooncake, aiperf=None):
    rows = [json.loads(line) for line in Path(mooncake).read_text().splitlines()[:REQUESTS]]
    rows = [row | {"timestamp": round(row["timestamp"] / SPEED)} for row in rows]
    listener, (arrivals, sender) = listen("127.0.0.1", 0), multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("fork").Process(target=run_mock, args=(listener, sender), daemon=True).start()
    url = f"http://127.0.0.1:{port_of(listener)}"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        trace = Path(folder, "trace.jsonl")
        trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
        ours = [sys.executable, "-m", "warmturn", "replay", "--trace", trace, "--output", f"{folder}/out.jsonl"]
        ours += ["--router-url", url, "--model", "m", "--prompt-format"]
        commands = {"warmturn, ids": [*ours, "ids"], "warmturn, chat": [*ours, "chat"]}
        if aiperf:
            flags = "profile --model m --endpoint-type chat --streaming --no-gpu-telemetry --no-server-metrics"
            flags += (
                f" --ui-type none --custom-dataset-type mooncake_trace --fixed-schedule --tokenizer {DEFAULT_MODEL}"
            )
            commands["aiperf"] = [aiperf, *flags.split(), "--url", url, "--input-file", trace, "--artifact-dir", folder]
        for name, command in commands.items():
            measure(name, command, arrivals, np.array([row["timestamp"] / 1000 for row in rows]), log)


if __name__ == "__main__":
    main(*sys.argv[1:])
