"""`n` above 1 on an SGLang pair, which hands off one sample of a prompt and refuses more."""

import json

import pytest
from support.gateways import assert_idle
from support.http import call, eventually, send
from support.scripted import MODEL, Fault, ScriptedWorker
from support.threads import is_whole

CHAT = "/v1/chat/completions"
BODY = {"model": MODEL, "messages": [{"role": "user", "content": "Name one river."}], "n": 3, "seed": 0}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
ANSWERS = ["The Nile", "The Amazon, or else the Congo", "The Po"]
REFUSAL = {
    "object": "error",
    "message": "Parallel sampling (n > 1) is not supported under PD disaggregation; send n separate requests instead.",
    "type": "BadRequestError",
    "param": None,
    "code": 400,
}


def refusing_samples(turn):
    return {"status": 400, "type": "application/json", "reply": json.dumps(REFUSAL)} if turn.body["n"] > 1 else None


@pytest.fixture
def pair(host):
    options = {"script": lambda turn: ANSWERS[turn.body["seed"]], "fault_for": refusing_samples}
    prefill = ScriptedWorker(host, "sglang", "prefill", **options)
    decode = ScriptedWorker(host, "sglang", "decode", prefill_s=0.05, token_s=0.005, **options)
    return host.router([prefill], [decode], mechanism="pd-disaggregation"), prefill, decode


def texts_in(answers):
    texts = {}
    for choice in (choice for answer in answers for choice in answer["choices"]):
        said = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        texts[choice["index"]] = texts.get(choice["index"], "") + (said.get("content") or "")
    return texts


@pytest.mark.parametrize("manner", [{}, STREAMED], ids=["whole", "streamed"])
@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {}), ("/v1/completions", {"prompt": "Name one river."})])
def test_each_sample_has_a_room_of_its_own_and_the_client_gets_one_answer(pair, logged, path, prompt, manner):
    router, prefill, decode = pair
    reply = call(router.url + path, BODY | prompt | manner)
    answers = reply.events or [reply.json]
    assert is_whole(reply)
    assert texts_in(answers) == dict(enumerate(ANSWERS))
    assert len({answer["id"] for answer in answers}) == 1
    assert reply.content.count(b"[DONE]") == bool(manner)

    (usage,) = [answer["usage"] for answer in answers if answer.get("usage")]
    prompt_tokens = decode.turns[0].prompt_tokens
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (prompt_tokens, 12)
    assert usage["total_tokens"] == prompt_tokens + 12
    assert [(entry["outcome"], entry["usage"]["output_tokens"]) for entry in logged(1)] == [("ok", 12)]

    rooms = [{turn.body["bootstrap_room"]: turn.body["seed"] for turn in leg.turns} for leg in (prefill, decode)]
    assert rooms[0] == rooms[1]
    assert len(rooms[0]) == 3
    assert_idle(router)


def test_a_client_that_did_not_ask_for_the_usage_gets_none(pair):
    reply = call(pair[0].url + CHAT, BODY | {"stream": True})
    assert is_whole(reply)
    assert all(event["choices"] for event in reply.events)


@pytest.mark.parametrize("manner", [{}, STREAMED], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("leg", "fault"), [(1, 400), (2, 500), (2, Fault.ERROR_BEFORE_TOKEN), (2, Fault.ERROR_AFTER_TOKEN)]
)
def test_a_sample_that_fails_ends_the_others(pair, logged, leg, fault, manner):
    router, _, decode = pair
    decode.token_s = 0.3
    decode.script = lambda turn: "word" * 200
    pair[leg].fault_for = lambda turn: fault if turn.body["seed"] == 1 else None
    assert not is_whole(call(router.url + CHAT, BODY | manner))
    assert [entry["outcome"] for entry in logged(1)] == ["refused" if fault == 400 else "failed"]
    eventually(lambda: decode.running == 0, 5)
    assert_idle(router)


def test_a_client_that_leaves_ends_every_sample(pair):
    router, _, decode = pair
    decode.token_s = 60
    connection = send(router.url + CHAT, BODY | STREAMED)
    eventually(lambda: decode.running == 3)
    connection.close()
    eventually(lambda: decode.running == 0, 5)
    assert_idle(router)


def test_too_many_samples_reach_no_worker(pair):
    router, prefill, decode = pair
    reply = call(router.url + CHAT, BODY | {"n": 17})
    assert (reply.status, reply.json["error"]["param"], prefill.turns + decode.turns) == (400, "n", [])
    assert_idle(router)


def test_a_direct_worker_samples_for_itself(host):
    worker = ScriptedWorker(host, "sglang")
    assert call(host.router(direct=[worker]).url + CHAT, BODY).status == 200
    assert [turn.body for turn in worker.turns] == [BODY]
