"""The one streaming client, behind replays and probes alike."""

import time
from collections.abc import Callable, Mapping
from typing import Self

import aiohttp
import msgspec

from warmturn.common.errors import UsageError
from warmturn.common.network import ENGINE_KEEP_ALIVE_S, checked_key
from warmturn.measure.exchange import Exchange
from warmturn.wire import sse
from warmturn.wire.apis import APIS, CHAT, COMPLETIONS, MESSAGES, Api

COMPLETIONS_PATH = COMPLETIONS.path
CHAT_PATH = CHAT.path
STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
# Every chunk then says how many tokens there have been. OpenAI's API lacks it.
COUNTED_STREAMING = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}

_MESSAGES_HEADERS = {"anthropic-version": "2023-06-01"}
_ERROR_CHARACTERS = 300
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=10)


class Client:
    def __init__(
        self,
        timeout_s: float = 600.0,
        idle_timeout_s: float | None = None,
        api_key: str | None = None,
        *,
        key_name: str = "api_key",
        unsent_key: str | None = None,
    ) -> None:
        """`key_name` is the setting that `api_key` came from. `unsent_key` is one that a router's errors may quote."""
        self.key_name = key_name
        self._api_key = checked_key(api_key or None, key_name)
        self._unsent_key = unsent_key
        self._timeout = aiohttp.ClientTimeout(total=timeout_s, sock_read=idle_timeout_s)

    async def __aenter__(self) -> Self:
        authorization = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=ENGINE_KEEP_ALIVE_S),
            headers={"Content-Type": "application/json", **authorization},
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._http.close()

    async def control(self, method: str, url: str) -> tuple[int, bytes]:
        """Sends a request that generates nothing, and returns its status and body."""
        try:
            async with self._http.request(method, url, timeout=_CONTROL_TIMEOUT, allow_redirects=False) as reply:
                return reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UsageError(f"no server answers at {url}: {self.printable(str(error) or 'timed out')}") from error

    async def generate(
        self,
        url: str,
        body: bytes,
        headers: Mapping[str, str] | None = None,
        on_first_token: Callable[[], None] | None = None,
    ) -> Exchange:
        """Never raises for what the server does. An answer without tokens or without an end is a failure."""
        api = _api_at(url)
        if api is MESSAGES:
            headers = {**_MESSAGES_HEADERS, **(headers or {})}
        exchange = Exchange(sent_s=time.monotonic(), api=api)
        try:
            post = self._http.post(url, data=body, headers=headers, timeout=self._timeout, allow_redirects=False)
            async with post as reply:
                exchange.status = reply.status
                exchange.headers = reply.headers
                await _receive(reply, exchange, on_first_token)
        except TimeoutError:
            exchange.error = "timed out"
        except (aiohttp.ClientError, msgspec.DecodeError, ValueError, RecursionError) as error:
            exchange.error = f"{type(error).__name__}: {error}"
        exchange.ended_s = time.monotonic()
        if error_text := exchange.error or _fault_in(exchange):
            exchange.error = self.printable(error_text)
        return exchange

    def printable(self, text: str) -> str:
        """Returns a server's words as one short line. Some servers quote the key that they refuse."""
        for key in filter(None, (self._api_key, self._unsent_key)):
            text = text.replace(key, "[key]")
        line = " ".join(text[: 4 * _ERROR_CHARACTERS].split())[:_ERROR_CHARACTERS]
        return "".join(filter(str.isprintable, line))


def _api_at(url: str) -> Api:
    """Some gateways serve the APIs without `/v1`. Chat's path ends like that of completions, so the longest wins."""
    paths = [path for path in APIS if url.endswith(path.removeprefix("/v1"))]
    return APIS[max(paths, key=len)]


async def _receive(
    reply: aiohttp.ClientResponse, exchange: Exchange, on_first_token: Callable[[], None] | None
) -> None:
    if reply.status != 200:
        exchange.error = f"HTTP {reply.status}: {(await reply.read()).decode(errors='replace')}"
    elif reply.content_type != sse.CONTENT_TYPE:
        exchange.take(await reply.read(), time.monotonic())
    else:
        exchange.is_streamed = True
        splitter = sse.EventSplitter()
        async for received in reply.content.iter_any():
            now_s = time.monotonic()
            for payload in splitter.feed(received):
                if payload and payload != sse.DONE:
                    exchange.take(payload, now_s)
            if on_first_token and exchange.first_token_s == now_s:
                on_first_token()


def _fault_in(exchange: Exchange) -> str | None:
    if exchange.first_token_s is None:
        return "the answer had no tokens"
    if exchange.finish_reason is None:
        return "the answer was cut short"
    return None
