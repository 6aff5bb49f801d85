"""SmolLM2 in float32 behind a router, with the official client."""

import openai
import pytest
import torch
from support.http import assert_at_rest, call, info
from support.reference import Auditor, reference_model, zero_page
from transformers import AutoTokenizer

from warmturn.worker.settings import DEFAULT_MODEL

QUESTION = [{"role": "user", "content": "The secret word is marmalade. What is the secret word?"}]
CODE = "".join(f"def times_{factor}(value):\n    return {factor} * value\n\n" for factor in range(2, 12))
PAGE_BYTES = 30 * 2 * 3 * 64 * 4 * 16


@pytest.fixture(scope="module")
def workers(module_host):
    options = {"dtype": "float32", "device": "cpu", "kv_cache_bytes": "128MiB", "max_step_tokens": 64}
    return module_host.worker(**options), module_host.worker(transfer_backend="tcp", **options)


@pytest.fixture(scope="module")
def auditor(workers):
    return Auditor(DEFAULT_MODEL, *workers)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="module", params=["worker", "router"])
def client(request, module_host, workers):
    server = (
        workers[0] if request.param == "worker" else module_host.router(workers[:1], workers[1:], mechanism="pd-disagg")
    )
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def test_every_route_matches_transformers_until_a_page_is_zeroed(host, workers, auditor, tokenizer):
    prefill, decode = workers
    router, mover = (
        host.router([prefill], [decode], threshold=32),
        host.router(direct=[decode, prefill], policy="default"),
    )
    pulled_before = [sum(info(worker.url)["pulled_bytes"].values()) for worker in workers]

    prompt, routes = tokenizer.encode(CODE)[:100], []
    for url, appended in ((router.url, 0), (router.url, 10), (router.url, 50), (mover.url, 5), (mover.url, 5)):
        prompt += tokenizer.encode(CODE)[:appended]
        reply = auditor.check(url, prompt, max_tokens=12, session="s")
        prompt += reply.token_ids
        routes.append((reply.route, [leg["pulled_tokens"] // 16 for leg in reply.legs]))
    assert routes == [("prefill", [0, 6]), ("direct", [0]), ("prefill", [2, 3]), ("direct", [0]), ("move", [2])]
    pulled = [sum(info(worker.url)["pulled_bytes"].values()) for worker in workers]
    assert [after - before for before, after in zip(pulled_before, pulled, strict=True)] == [
        4 * PAGE_BYTES,
        9 * PAGE_BYTES,
    ]
    assert_at_rest(prefill.url, decode.url)

    assert call(f"{prefill.url}/flush_cache", b"").status == 200
    pool = prefill.core.model.memory.regions[0].reshape(-1, PAGE_BYTES)
    pool[:] = 0
    auditor.check(prefill.url, prompt[:50], max_tokens=1)
    zero_page(prefill, (pool != 0).sum(axis=1).argmax())
    with pytest.raises(AssertionError, match="the logits differ"):
        auditor.check(prefill.url, prompt[:50], max_tokens=1)
    assert call(f"{prefill.url}/reset_prefix_cache", b"").json == {"success": True}


def test_chat_gives_what_transformers_generates_streamed_or_not(client, tokenizer):
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    with torch.inference_mode():
        generated = reference_model(DEFAULT_MODEL).generate(**inputs, do_sample=False, max_new_tokens=40)
    answer_ids = generated[0, inputs["input_ids"].shape[1] :]
    expected = tokenizer.decode(answer_ids, skip_special_tokens=True)
    assert "marmalade" in expected

    model = client.models.list().data[0].id
    whole = client.chat.completions.create(model=model, messages=QUESTION, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "stop")
    assert whole.usage.completion_tokens == len(answer_ids)

    *chunks, last = client.chat.completions.create(
        model=model, messages=QUESTION, temperature=0, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_completions_stop_at_a_string_that_spans_tokens(client):
    request = {"model": DEFAULT_MODEL, "prompt": "1, 2, 3, 4,", "temperature": 0, "stop": ["never", "7, 8"]}
    whole = client.completions.create(**request).choices[0]
    assert (whole.text, whole.finish_reason) == (" 5, 6, ", "stop")
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == whole.text


def test_min_tokens_outlasts_the_end_token(client):
    answer = client.chat.completions.create(
        model=DEFAULT_MODEL, messages=QUESTION, temperature=0, max_completion_tokens=16, extra_body={"min_tokens": 16}
    )
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (16, "length")


def test_the_client_raises_its_own_errors(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as too_long:
        client.completions.create(model=DEFAULT_MODEL, prompt="word " * 9000)
    assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="another", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="template has no tools"):
        tools = [{"type": "function", "function": {"name": "f"}}]
        client.chat.completions.create(model=DEFAULT_MODEL, messages=QUESTION, tools=tools)


def test_tokenize_agrees_with_the_tokenizer(workers, tokenizer):
    url = f"{workers[0].url}/tokenize"
    assert call(url, {"prompt": "naïve 🙂"}).json["tokens"] == tokenizer.encode("naïve 🙂")
    for prompted in (True, False):
        expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=prompted)["input_ids"]
        assert call(url, {"messages": QUESTION, "add_generation_prompt": prompted}).json["tokens"] == expected
