"""Keys, TLS and limits."""

import json
import re
import socket
import ssl
import subprocess
import urllib.request
from itertools import count
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from support.gateways import ADMIN, engine, mock_worker, states
from support.http import call, complete, eventually
from support.teams import key_of, teams_file

from warmturn.common.errors import UsageError
from warmturn.common.network import free_port

BODY = {"prompt": "x", "max_tokens": 1}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_each_key_opens_its_own_routes_only(host):
    router = host.router(direct=[host.timed_worker()], api_key="client", admin_key="admin\n")
    offers = [{}, bearer("wrong"), bearer("é"), bearer("admin"), bearer("client"), {"x-api-key": "client"}]
    assert [call(f"{router.url}/v1/completions", BODY, each).status for each in offers] == [401] * 4 + [200] * 2
    assert [call(f"{router.url}/workers", None, each).status for each in offers] == [403] * 3 + [200] + [403] * 2
    assert [call(router.url + path).status for path in ("/v1/models", "/health", "/metrics")] == [401, 200, 200]


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP", "Via", "Origin"])
def test_without_an_admin_key_workers_is_closed_to_proxies_and_web_pages(host, header):
    router = host.router(direct=[host.timed_worker()])
    assert [call(f"{router.url}/workers", None, each).status for each in ({}, {header: "elsewhere"})] == [200, 403]


def test_workers_get_their_own_key_and_never_the_clients(host):
    seen = []

    async def remember(request):
        seen.append(dict(request.headers))
        return web.json_response({})

    router = host.router(direct=[mock_worker(host, host.timed_worker(), remember)], worker_api_key="inner")
    call(f"{router.url}/v1/messages", BODY, bearer("outer") | {"x-api-key": "outer", "anthropic-version": "2023-06-01"})
    assert (seen[0]["Authorization"], seen[0]["anthropic-version"]) == ("Bearer inner", "2023-06-01")
    assert "outer" not in str(seen)


@pytest.fixture
def files(tmp_path):
    """A certificate for this machine, and its key."""
    files = {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*make.split(), "-out", files["tls_cert"], "-keyout", files["tls_key"]], check=True, capture_output=True
    )
    return files


def test_tls_between_routers(host, files):
    ports = [free_port(), free_port()]
    urls = tuple(f"https://127.0.0.1:{port}" for port in ports)
    options = {"direct": [host.timed_worker()], "peer_url": urls, "admin_key": "admin", **files}
    doubting = host.router(port=ports[0], **options)
    assert "certificate is not trusted" in doubting.routers.links[urls[0]].trouble
    host.router(port=ports[1], worker_ca=files["tls_cert"], **options)
    trust = ssl.create_default_context(cafile=files["tls_cert"])

    def owner_of(number):
        request = urllib.request.Request(
            f"{urls[1]}/v1/completions", json.dumps(BODY).encode(), {"x-session-id": number}
        )
        with urllib.request.urlopen(request, context=trust) as reply:
            return reply.headers["x-warmturn-router"]

    assert doubting.routers.own_id in map(owner_of, range(40))


def test_tls_toward_clients_and_toward_workers(host, files):
    # One router serves as the other's worker.
    secure = SimpleNamespace(url=host.router(direct=[host.timed_worker()], **files).url.replace("http", "https"))
    trust = ssl.create_default_context(cafile=files["tls_cert"])
    with urllib.request.urlopen(f"{secure.url}/v1/completions", json.dumps(BODY).encode(), context=trust) as reply:
        assert reply.status == 200

    assert "certificate" in call(f"{host.router(direct=[secure]).url}/workers").json["workers"][0]["trouble"]
    assert call(f"{host.router(direct=[secure], worker_ca=files['tls_cert']).url}/v1/completions", BODY).status == 200
    with pytest.raises(UsageError, match="cannot be used"):
        host.router(direct=[secure], tls_cert=files["tls_key"])


def test_a_body_over_64_mib_is_a_413(host):
    router = host.router(direct=[host.timed_worker()])
    assert call(f"{router.url}/v1/completions", b" " * (64 * 2**20 + 1)).status == 413


def test_with_a_client_key_and_no_admin_key_workers_is_closed_even_here(host):
    router = host.router(direct=[host.timed_worker()], api_key="client")
    assert call(f"{router.url}/workers", None, bearer("client")).status == 403


def test_a_key_in_a_malformed_header_stays_out_of_the_log(host, caplog):
    with socket.create_connection(
        ("127.0.0.1", urlsplit(host.router(direct=[host.timed_worker()]).url).port)
    ) as client:
        client.sendall(b"GET /v1/models HTTP/1.1\r\nAuthorization: Bearer sk-secret\r\r\n\r\n")
        assert b" 400 " in client.recv(100)
    assert "not valid HTTP" in caplog.text and "sk-secret" not in caplog.text


@pytest.mark.parametrize("keys", [{}, {"worker_api_key": "inner"}])
def test_changing_workers_always_needs_the_admin_key(host, keys):
    """Behind a TCP forwarder every caller is local, and a worker that one adds is sent the key and every prompt."""
    like = host.timed_worker()
    stranger = engine(host, "vllm")
    router = host.router(direct=[like], **keys)
    attempts = [
        call(f"{router.url}/workers", {"url": stranger.url}),
        call(f"{router.url}/workers/direct-0/drain", b""),
        call(f"{router.url}/workers/direct-0", method="DELETE"),
        call(f"{router.url}/reset_prefix_cache", b""),
        call(f"{router.url}/flush_cache", b""),
    ]
    assert [reply.status for reply in attempts] == [403] * 5
    assert all("--admin-key or WARMTURN_ADMIN_KEY" in reply.json["error"]["message"] for reply in attempts)
    assert states(router.url) == {"direct-0": "up"}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/generate", "/tokenize"])
def test_no_client_can_name_a_host_jump_the_queue_or_name_anothers_request(host, path):
    worker = engine(host, "vllm")
    router = host.router(direct=[worker])
    names = ["kv_transfer_params", "ec_transfer_params", "bootstrap_host", "encoder_urls", "routed_dp_rank", "priority"]
    smuggled = dict.fromkeys([*names, "kv_hints", "rid", "request_id", "session_id", "session_params", "mm_hashes"], 1)
    body = json.dumps({"temperature": 0, "vllm_xargs": smuggled | {"mine": 2}} | smuggled)
    for spelling in (body, body.replace("_", "\\u005f")):
        assert call(router.url + path, spelling.encode()).status == 200
    assert worker.bodies == [{"temperature": 0, "vllm_xargs": {"mine": 2}}] * 2


@pytest.mark.parametrize("response_id", ["..", "../../reset_prefix_cache", "%2e%2e/health", "x?y#z"])
def test_a_response_id_names_no_other_route_of_a_worker(host, response_id):
    asked = []

    async def note(request):
        asked.append(request.raw_path)
        return web.json_response({}, status=404)

    router = host.router(direct=[mock_worker(host, host.timed_worker(), note)])
    call(f"{router.url}/v1/responses", {"input": "x", "previous_response_id": response_id})
    assert asked and all(re.fullmatch(r"/v1/responses(/[^/?]*[^./?][^/?]*)?", path) for path in asked)


def test_a_keyed_workers_kv_events_are_followed(host):
    worker = host.timed_worker(kv_events_port=0, worker_api_key="inner", kv_cache_bytes="256MiB")
    router = host.router(direct=[worker], worker_api_key="inner")
    call(f"{router.url}/v1/completions", {"prompt": [1] * 600, "max_tokens": 1}, {"x-session-id": "s"})
    numbers = count(2)

    def is_known_to_be_evicted():
        # Past the router, so that only the events can tell it.
        body = {"prompt": [next(numbers)] * 600, "max_tokens": 1}
        assert call(f"{worker.url}/v1/completions", body, {"Authorization": "Bearer inner"}).status == 200
        return router.core.conversations.get("s").is_lost

    eventually(is_known_to_be_evicted)


def test_no_client_can_name_an_attachments_place_in_a_cache_that_all_share(host):
    worker = engine(host, "vllm")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    used = {"type": "tool_use", "input": {"image": 1, "uuid": "mine"}}
    body = {"messages": [{"role": "user", "content": [image | {"uuid": "theirs"}, used]}]}
    call(f"{host.router(direct=[worker]).url}/v1/chat/completions", body)
    assert worker.bodies == [{"messages": [{"role": "user", "content": [image, used]}]}]


def test_only_the_admin_key_shows_teams_among_the_metrics(host, tmp_path):
    router = host.router(direct=[host.timed_worker()], teams=teams_file(tmp_path, "legal"), admin_key="admin")
    complete(router.url, "x", headers=key_of("legal"))
    pages = [call(f"{router.url}/metrics", None, headers).content for headers in (None, key_of("legal"), ADMIN)]
    assert [b"warmturn_gate_demand" in page for page in pages] == [True, True, True]
    assert [b"legal" in page for page in pages] == [False, False, True]


def test_with_a_metrics_key_clients_get_no_metrics_and_that_key_opens_nothing_else(host, tmp_path):
    teams = teams_file(tmp_path, "legal")
    router = host.router(direct=[host.timed_worker()], teams=teams, admin_key="admin", metrics_key="scraper")
    scraper = {"Authorization": "Bearer scraper"}
    complete(router.url, "x", headers=key_of("legal"))
    replies = [call(f"{router.url}/metrics", None, headers) for headers in (None, key_of("legal"), ADMIN, scraper)]
    assert [(each.status, b"legal" in each.content) for each in replies] == [(401, False)] * 2 + [(200, True)] * 2
    paths = ("/v1/models", "/workers", "/status", "/readyz")
    assert [call(router.url + path, None, scraper).status for path in paths] == [401, 403, 401, 200]


def test_the_metrics_key_may_be_no_clients_key(host, tmp_path):
    with pytest.raises(UsageError, match="--metrics-key must differ from --api-key"):
        host.router(admin_key="admin", api_key="same", metrics_key="same")
    with pytest.raises(UsageError, match="the metrics key"):
        host.router(admin_key="admin", teams=teams_file(tmp_path, "a"), metrics_key="key-a")
