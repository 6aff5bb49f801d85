"""One address at which a router should be, and what it last said."""

import asyncio
import logging
import secrets
import time

import aiohttp
import msgspec

from warmturn.gateway.http_client import Reply
from warmturn.gateway.peers.messages import REPORT_PATH, Question, Report, Signer, encode, is_same
from warmturn.wire import headers

log = logging.getLogger(__name__)

# A router that is silent for this long loses its sessions, and its load no longer counts.
SILENCE_S = 3.0


class NoReport(Exception):
    pass


class PeerLink:
    def __init__(self, url: str, http: aiohttp.ClientSession, signer: Signer) -> None:
        self.url = url
        self.router_id: str | None = None
        # None while it is down.
        self.report: Report | None = None
        self.trouble: str | None = "it has not answered yet"
        self.heard_s = time.monotonic()
        # Turns that it has been sent, and whether the client has had any of each one's answer.
        self.relays: dict[Reply, bool] = {}
        self._http = http
        self._signer = signer
        self._read_through = 0
        self._is_catching_up = True

    @property
    def takes_turns(self) -> bool:
        return self.report is not None and self.report.takes_turns

    async def read_report(self) -> Report:
        """Raises `NoReport`. The first question to a router, or to its successor, only finds out its id."""
        report = await self._ask()
        if report.router_id != self.router_id:
            self.router_id = report.router_id
            self._read_through = 0
            self._is_catching_up = True
            report = await self._ask()
        self._read_through = report.through
        self._is_catching_up = self._is_catching_up and report.has_more
        if self.trouble:
            log.info("the router %s is up, at %s", self.router_id, self.url)
        self.report = report
        self.trouble = None
        self.heard_s = time.monotonic()
        return report

    async def knows_response(self, response_id: str) -> bool:
        try:
            return (await self._ask(response_id)).knows_response
        except NoReport:
            return False

    def set_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("the router at %s is down: %s", self.url, trouble)
        self.trouble = trouble
        self.report = None

    def give_up_relays(self, even_begun: bool) -> None:
        for reply, has_begun in list(self.relays.items()):
            if even_begun or not has_begun:
                reply.give_up()

    async def _ask(self, response_id: str | None = None) -> Report:
        question = Question(
            nonce=secrets.token_bytes(16),
            router_id=self.router_id,
            after=self._read_through,
            is_catching_up=self._is_catching_up,
            response_id=response_id,
        )
        asked = encode(question)
        signed = {headers.PEER_SIGNATURE: self._signer.sign("question", asked)}
        try:
            async with (
                asyncio.timeout(SILENCE_S),
                self._http.post(self.url + REPORT_PATH, data=asked, headers=signed, allow_redirects=False) as reply,
            ):
                content = await reply.read()
        except aiohttp.ClientSSLError as error:
            raise NoReport("its certificate is not trusted, or it does not serve TLS") from error
        except aiohttp.ClientError as error:
            raise NoReport("it takes no connection, or breaks it off") from error
        except TimeoutError as error:
            raise NoReport(f"it is silent for {SILENCE_S:g} s") from error
        if headers.ROUTER not in reply.headers:
            raise NoReport("it is no warmturn router, or has no --peer-url or --peer-selector")
        signature = self._signer.sign("report", question.nonce + content)
        if not is_same(reply.headers.get(headers.PEER_SIGNATURE, ""), signature):
            if reply.status in (200, 403):
                raise NoReport("it has another admin key")
            raise NoReport(f"it answers {reply.status}")
        try:
            return msgspec.msgpack.decode(content, type=Report)
        except msgspec.DecodeError as error:
            raise NoReport(f"its report cannot be read: {error}") from error
