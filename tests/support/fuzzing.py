"""Spoilt input for each parser of ours, under caps on memory and time. Each may refuse only in its own way.

python -m support.fuzzing TARGET ROUNDS [SEED]
"""

import base64
import json
import logging
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from support.peers import Shelf
from support.samples import SAMPLES, json_lines
from support.traces import claude_code_session, session, trace_file, trace_of

from warmturn import api
from warmturn.common.network import listen
from warmturn.connector import BlockTable, HostMemory, Rank, Reader, Source, Terms, TransferError
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import find_profile
from warmturn.fleet.commands import launch_script
from warmturn.fleet.file import load_fleet
from warmturn.fleet.settings import PrintSettings
from warmturn.gateway.cached_tokens import with_cached_tokens_capped
from warmturn.gateway.streaming import read_leniently
from warmturn.measure.exchange import Exchange
from warmturn.trace.profile import profile_of
from warmturn.transfer.protocol.channel import Channel
from warmturn.wire import sse
from warmturn.wire.apis import APIS
from warmturn.wire.apis.prompts import PromptReader
from warmturn.wire.bodies import split_fields
from warmturn.wire.errors import ApiError
from warmturn.wire.prometheus import MetricsPage
from warmturn.worker.page_layout import PageLayout

MOST_BYTES, MOST_CPU_S = 2 * 2**30, 5
NUMBERS = [0, -1, 1, 2, 17, 255, 2**20, 2**31 - 1, 2**31, 2**40, 2**63, 2**64 - 1, 0.5, 1e-300, 1e300]
WORDS = [str(each).encode() for each in NUMBERS] + [
    *(b"null", b"true", b"nan", b"inf", b"1e999", b"[]", b"{}", b'""', b'"\\ud800"', b'"\\u0000"', b'"a\\nb"', b"\xff"),
    *(b"9" * 5000, b"[" * 5000, b'"%b"' % (b"x" * 5000), b"9999-12-31", b"0001-01-01 00:00:00+23:59"),
]
SEND = Channel.send
TOKEN = re.compile(rb'"[^"\n]*"|[\w.+-]+')


def spoilt(content, generator):
    for _ in range(generator.choice((1, 1, 2, 3))):
        tokens, lines = list(TOKEN.finditer(content)), content.splitlines(keepends=True)
        if not tokens:
            break
        at, token = generator.randrange(len(content)), generator.choice(tokens)
        match generator.randrange(10):
            case 0:
                content = content[:at] + generator.randbytes(1) + content[at + 1 :]
            case 1:
                content = content[:at] + content[at + generator.choice((1, 5, 10**6)) :]
            case 2:
                content = b"".join(generator.choices(lines, k=len(lines) + 1))
            case 3 | 4:
                content = content[: token.start()] + generator.choice(tokens)[0] + content[token.end() :]
            case _:
                content = content[: token.start()] + generator.choice(WORDS) + content[token.end() :]
    return content


def files(folder, generator, samples, use):
    for sample in samples:
        (folder / "input").write_text(sample)
        use(folder / "input")
    while True:
        (folder / "input").write_bytes(content := spoilt(generator.choice(samples).encode(), generator))
        yield content
        with suppress(api.UsageError):
            use(folder / "input")


def traces(folder, generator):
    keys = base64.b64encode(bytes(range(24))).decode()
    turn = {"format": "turn", "arrival_unix": 5.0, "duration_s": 1.0, "session": "s", "input_length": 99}
    turn |= {"output_length": 4, "block_count": 3.5, "first_block": 0, "keys": keys}
    logged = {"timestamp": "2026-01-02T03:04:05Z", "messages": [{"role": "user", "content": "hi there"}]}
    samples = [*SAMPLES.values(), json.dumps(claude_code_session(), indent=1)]
    samples += [trace_file(folder, session("a", [10, 30, 50]), session("b", [7])).read_text()]
    samples += [json_lines({"format": "warmturn-served", "format_version": 1}, turn, turn | {"first_block": 2})]
    samples += [json_lines(logged, logged | {"response": {"usage": {"prompt_tokens": 13, "completion_tokens": 2}}})]
    return files(folder, generator, samples, lambda path: profile_of(api.load_trace(path), 2048))


def fleets(folder, generator):
    shared = 'engine = "vllm"\nmodel-path = "Qwen/Qwen3-8B"\nkv-cache-bytes = "8GiB"\nextra-server-args = "--a 1"\n'
    hosts = '[[hosts]]\nhost = "10.0.0.1"\nprefill-workers = 2\nprefill-tp-size = 2\nprefill-gpu-ids = [0, 1, 2, 3]\n'
    hosts += '[[hosts]]\nhost = "10.0.0.2"\ndecode-workers = 3\ndecode-port-base = 31000\ngpu-budget = 8\n'
    alone = 'direct-workers = 2\ndirect-tp-size = 2\ngpu-budget = 8\npolicy = "cost"\npolicy-weights = "queue=2"\n'
    samples = [shared + hosts, shared + alone, (shared + hosts).replace("vllm", "sglang")]
    return files(folder, generator, samples, lambda path: launch_script(load_fleet(path), PrintSettings()))


def calibrations(folder, generator):
    profile, trace = find_profile("h100", "Qwen/Qwen3.5-0.8B", ServerConfig()), trace_of(session("a", [300, 500]))
    sample = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(profile, block_tokens=16))).decode()
    return files(folder, generator, [sample], lambda path: api.simulate(trace, hardware=str(path), policy="kv-aware"))


def streams(folder, generator):
    usage = {"prompt_tokens": 40, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 32}}
    events = [{"choices": [{"delta": {"content": "a"}, "token_ids": [1]}]}, {"choices": [], "usage": usage}]
    events += [{"output_ids": [1, 2], "meta_info": {"completion_tokens": 2, "cached_tokens": 3}}]
    events += [{"usage": {"input_tokens": 8, "cache_read_input_tokens": 32, "output_tokens": 2}}]
    stream = b"".join(map(sse.encode_event, events)) + sse.DONE_EVENT
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2000}}
    bodies = [{"messages": [{"role": "user", "content": [image]}], "tools": [{}], "max_tokens": 5}, {"prompt": [1, 2]}]
    while True:
        content, body = spoilt(stream, generator), spoilt(json.dumps(generator.choice(bodies)).encode(), generator)
        page = spoilt(b'load{engine="0",kind="a"} 3.0\nload{engine="1"} 4 17\n', generator)
        yield content, body, page
        with_cached_tokens_capped(content, 16)
        for each in APIS.values():
            read_leniently(each.read_answer, body)
            for payload in sse.EventSplitter().feed(content):
                read_leniently(each.read_event, payload)
            with suppress(ApiError):
                PromptReader().read(each, split_fields(body))
                each.max_output_tokens(split_fields(body))
        MetricsPage(page).total("load", engine="0")
        splitter = sse.EventSplitter()
        exchange = Exchange(0, is_streamed=True)
        cut = generator.randrange(len(content) + 1)
        payloads = splitter.feed(content[:cut]) + splitter.feed(content[cut:])
        assert payloads == sse.EventSplitter().feed(content)
        with suppress(ValueError, RecursionError):
            for payload in payloads:
                exchange.take(payload, 1.0)


def with_a_field_spoilt(value, generator):
    if isinstance(value, dict | list) and value and generator.random() < 0.93:
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = with_a_field_spoilt(value[key], generator)
        return value
    if isinstance(value, bytes):
        return generator.choice([value[1:], value[:-8], value * 2, b"", generator.randbytes(len(value))])
    return generator.choice([[], value * 2]) if isinstance(value, list) else generator.choice([*NUMBERS, None, "x"])


def transfers(folder, generator):
    """A real pull, in which one message has one field wrong."""
    layout, terms = PageLayout(2, 2, 16, 32, "float16").of_pool(12), Terms("weights", timeout_s=0.2)
    tables, sent = {"attention": BlockTable(np.arange(8)[::-1].copy())}, []

    def sometimes_spoilt(channel, message):
        sent.append(message)
        if len(sent) > 1 and type(message).__name__ == sent[0]:
            message = sent[0] = with_a_field_spoilt(msgspec.msgpack.decode(msgspec.msgpack.encode(message)), generator)
        SEND(channel, message)

    Channel.send = sometimes_spoilt
    while True:
        sent[:] = [generator.choice(["Ranks"] * 6 + ["Offer", "Read"] * 2 + ["Hello", "Challenge", "Ask", "Release"])]
        yield sent
        backend, listener = generator.choice(["tcp", "auto"]), listen("127.0.0.1", 0)
        with (
            Source(terms, listener, lend=Shelf(128, tables).lend, rank=Rank(HostMemory(layout), backend)) as source,
            Reader(terms, Rank(HostMemory(layout), backend)) as reader,
            suppress(TransferError),
        ):
            reader.pull(source.address, b"", tables)


TARGETS = {each.__name__: each for each in (traces, fleets, calibrations, streams, transfers)}


class TooSlow(BaseException):
    pass


def give_up(*_):
    raise TooSlow


def main(target, rounds, seed="0"):
    """Prints each distinct fault with its input."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, give_up)
    logging.disable(logging.WARNING)
    generator, places, cases, case = random.Random(seed), set(), None, None
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(int(rounds)):
            signal.setitimer(signal.ITIMER_PROF, MOST_CPU_S)
            try:
                case = next(cases := cases or TARGETS[target](Path(folder), generator))
            except (Exception, TooSlow) as error:
                cases, frames = None, traceback.extract_tb(error.__traceback__)
                place = next(
                    (f"{each.filename}:{each.lineno}" for each in frames[::-1] if "/warmturn/" in each.filename), ""
                )
                if place not in places:
                    shown = re.sub(r"(.)\1{40,}", r"\1...", repr(case[0] if target == "transfers" else case))
                    print(f"{place}: {error!r:.200}\n    {shown:.1500}")
                places.add(place)
        signal.setitimer(signal.ITIMER_PROF, 0)
    return bool(places)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
