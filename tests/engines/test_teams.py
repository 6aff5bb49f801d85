"""Real vLLM and SGLang keep teams' caches and stored responses apart, on every API."""

import pytest
from support.engines import served
from support.http import call
from support.teams import key_of, teams_file

from warmturn.wire.apis import APIS
from warmturn.worker.settings import DEFAULT_MODEL

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module", params=["nixl", "sglang"])
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    flags = ["--teams", teams_file(folder, "a", "b"), "--model-alias", f"agent-*={DEFAULT_MODEL}"]
    flags += ["--direct-extra-server-args=--enable-response-store"] if request.param == "sglang" else []
    stores = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with served(folder, request.param, *flags, environment=stores, is_pair=False) as started:
        yield started


def body_for(path):
    text = f"{path} " + "Owls hunt at night. " * 60
    messages = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    return {"model": "agent-1"} | {
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/chat/completions": messages,
        "/v1/messages": messages,
        "/v1/responses": {"input": text, "max_output_tokens": 16},
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 1}},
    }[path]


@pytest.mark.parametrize("path", APIS)
def test_a_prompt_is_cached_for_its_team_alone(fleet, path):
    if path == "/generate" and fleet.kind != "sglang":
        pytest.skip("only SGLang has it")
    replies = [call(fleet.url + path, body_for(path), key_of(team)) for team in "aba"]
    assert [reply.status for reply in replies] == [200] * 3, replies
    _, others, own = (APIS[path].read_answer(reply.content).usage.cached_tokens or 0 for reply in replies)
    # A team's earlier prompts have the same chat template.
    assert others < 40
    assert own >= 256


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_response_is_stored_under_the_routers_id(fleet, is_streamed):
    url = f"{fleet.url}/v1/responses"
    reply = call(url, body_for("/v1/responses") | {"input": "Hi", "stream": is_streamed}, key_of("a"))
    stored = (reply.events[-1]["response"] if is_streamed else reply.json)["id"]
    following = body_for("/v1/responses") | {"input": "Go on", "previous_response_id": stored}
    assert [call(url, following, key_of(team)).status for team in "ab"] == [200, 404]
    assert [call(f"{url}/{stored}", None, key_of(team)).status for team in "ab"] == [200, 404]
