"""A request's id, in its answer and in the log."""

import json
import re
from contextlib import closing

import pytest
from support.http import call, send
from support.scripted import ScriptedWorker
from support.threads import AgentThread


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("roles", [["direct"], ["prefill", "decode"]])
def test_an_answer_and_its_log_line_have_one_id(host, logged, roles, is_streamed):
    router = host.router(**{role: [ScriptedWorker(host, "sglang", role)] for role in roles})
    given = [{"x-request-id": "trace-1:a"}, {}, {"x-request-id": '<b> "'}, {"x-request-id": "x" * 129}]
    replies = [AgentThread("t", headers=headers, stream=is_streamed).ask(router.url) for headers in given]
    kept, *made = ids = [reply.headers["x-request-id"] for reply in replies]
    assert [entry["request_id"] for entry in logged(4)] == ids
    assert kept == "trace-1:a"
    assert all(re.fullmatch("[0-9a-f]{32}", each) for each in made)


def test_errors_have_ids_and_each_request_on_a_connection_its_own(host):
    router = host.router(direct=[ScriptedWorker(host)], api_key="key")
    assert call(f"{router.url}/absent", None, {"x-request-id": "mine"}).headers["x-request-id"] == "mine"
    with closing(send(f"{router.url}/v1/completions", {"prompt": "x"})) as connection:
        first = connection.getresponse()
        assert json.load(first)["error"]["code"] == "invalid_api_key"
        connection.request("GET", "/livez")
        assert connection.getresponse().headers["x-request-id"] != first.headers["x-request-id"]
