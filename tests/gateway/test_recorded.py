"""The router still says to each engine what the real one accepted, and understands what that one said."""

import json
from urllib.parse import urlsplit

import pytest
from support.exchanges import RECORDINGS, converse, replaying_server, use_other_apis
from support.gateways import assert_idle
from support.http import eventually


def comparable(exchanges):
    """Without what is drawn anew for each turn or each run."""

    def fixed(fields):
        drawn = ("transfer_id", "bootstrap_room", "remote_bootstrap_addr")
        return {name: "drawn" if name in drawn else value for name, value in fields.items()}

    return [
        (each["path"], json.loads(json.dumps(each["request"]), object_hook=fixed))
        for each in exchanges
        if each["request"]
    ]


@pytest.mark.parametrize("kind", ["nixl", "mooncake", "sglang"])
def test_a_conversation_in_every_api(host, kind):
    recorded = json.loads((RECORDINGS / f"{kind}.json").read_text())
    received = {role: [] for role in recorded}
    servers = {role: replaying_server(host, recorded[role], received[role]) for role in recorded}
    options = {"bootstrap_port": (urlsplit(servers["bootstrap"].url).port,)} if recorded["bootstrap"] else {}
    router = host.router([servers["prefill"]], [servers["decode"]], mechanism="pd-disaggregation", **options)
    replies = [*converse(router.url, "owls"), *use_other_apis(router.url)]

    for role in ("prefill", "decode"):
        eventually(lambda role=role: len(comparable(received[role])) == len(replies))
        assert comparable(received[role]) == comparable(recorded[role])
    assert [(reply.usage.cached_tokens or 0) >= 384 for reply in replies[:3]] == [False, True, True]
    assert all(reply.usage.prompt_tokens > 100 and reply.usage.output_tokens for reply in replies)
    assert_idle(router)
