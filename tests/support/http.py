"""A plain blocking client, and waiting for things to settle."""

import http.client
import json
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

JSON = {"Content-Type": "application/json"}


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def events(self):
        payloads = [line[5:].strip() for line in self.content.splitlines() if line.startswith(b"data:")]
        return [json.loads(payload) for payload in payloads if payload != b"[DONE]"]

    @property
    def token_ids(self):
        return self.json["choices"][0]["token_ids"]

    @property
    def legs(self):
        return self.json["warmturn"]["legs"]

    @property
    def route(self):
        return self.headers["x-warmturn-route"]

    @property
    def cached_tokens(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def send(url, body=None, headers=None, method=None):
    """Start a request and return its connection. Closing that is a disconnect."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=120)
    content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    path = parts.path + (f"?{parts.query}" if parts.query else "")
    connection.request(method or ("GET" if body is None else "POST"), path, content, JSON | (headers or {}))
    return connection


def call(url, body=None, headers=None, method=None):
    connection = send(url, body, headers, method)
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def complete(url, prompt, max_tokens=4, session=None, headers=None, **fields):
    """A greedy completion of exactly this length, which must succeed."""
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    named = {"x-session-id": session} if session else {}
    reply = call(f"{url}/v1/completions", body | fields, named | (headers or {}))
    assert reply.status == 200, reply.content
    return reply


def info(url):
    return call(f"{url}/server_info").json


def eventually(condition, timeout_s=20, interval_s=0.01):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(interval_s)
    return result


def assert_at_rest(*urls):
    """Well within a lease's length, no page is pinned and free plus cached pages equal the total."""
    for url in urls:
        eventually(lambda url=url: info(url)["pages"]["pinned"] == 0 and not any(info(url)["load"].values()), 10)
        pages = info(url)["pages"]
        assert pages["free"] + pages["cached"] == pages["total"]
        host_pages = info(url)["host_pages"]
        assert not host_pages or host_pages["free"] + host_pages["cached"] == host_pages["total"]
