"""The routers, this one among them: which are up, which owns a session, and the exchange of their reports."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress

import aiohttp
import msgspec
import xxhash
from aiohttp import web

from warmturn.gateway.limits import Limits
from warmturn.gateway.peers.link import SILENCE_S, NoReport, PeerLink
from warmturn.gateway.peers.messages import Question, Report, Signer, encode, is_same
from warmturn.gateway.peers.sharing import Sharing
from warmturn.gateway.settings import MAX_ROUTERS
from warmturn.gateway.stored_responses import StoredResponses
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.wire import headers
from warmturn.wire.errors import ApiError

log = logging.getLogger(__name__)

# As often as the gate decides.
EXCHANGE_S = 0.25
_MAX_QUESTION_BYTES = 4096
# By then a pod that has started is listed.
_UNLISTED_S = 15.0


class RouterGroup:
    def __init__(
        self,
        admin_key: str,
        registry: WorkerRegistry,
        limits: Limits,
        stored_responses: StoredResponses,
        http: aiohttp.ClientSession,
        give_up_s: float,
    ) -> None:
        # Sessions are hashed to ids and not to URLs, which each router's list may spell in its own way.
        self.own_id = secrets.token_hex(6)
        self.signer = Signer(admin_key)
        self.sharing = Sharing(registry)
        self.links: dict[str, PeerLink] = {}
        # Each peer has been asked once, and has told all that it knows.
        self.has_caught_up = asyncio.Event()
        self._registry = registry
        self._limits = limits
        self._stored_responses = stored_responses
        self._http = http
        self._give_up_s = give_up_s
        self._own_signature = self.signer.sign("turn", self.own_id.encode())
        self._followers: dict[PeerLink, asyncio.Task[None]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._unasked: set[PeerLink] = set()
        self._has_list = False

    @property
    def is_listed(self) -> bool:
        return any(link.router_id == self.own_id for link in self.links.values())

    @property
    def takes_turns(self) -> bool:
        can_serve = any(pool.can_serve for pool in self._registry.pools)
        return can_serve and self.has_caught_up.is_set() and not self._limits.is_draining

    def peers(self) -> dict[str, PeerLink]:
        """The other routers that are up, by their ids. One may have two addresses."""
        up = {link.report.router_id: link for link in self.links.values() if link.report}
        up.pop(self.own_id, None)
        return up

    def owners_before_us(self, key: bytes) -> list[PeerLink]:
        """The peers that rank above this router for a key, the highest first. By rendezvous hashing."""

        def rank(router_id: str) -> int:
            return xxhash.xxh3_64_intdigest(router_id.encode() + key)

        # The peers do not count the load of a router that is not on their list.
        own_rank = rank(self.own_id) if self.is_listed and self.takes_turns else -1
        ranks = {link: rank(router_id) for router_id, link in self.peers().items() if link.takes_turns}
        higher = [link for link in ranks if ranks[link] > own_rank]
        return sorted(higher, key=ranks.__getitem__, reverse=True)

    async def peers_with_response(self, response_id: str) -> list[PeerLink]:
        """The peers that know a stored response. Empty if this router knows it itself."""
        if self._stored_responses.knows(response_id):
            return []
        peers = [link for link in self.peers().values() if link.takes_turns]
        answers = await asyncio.gather(*(link.knows_response(response_id) for link in peers))
        return [link for link, knows in zip(peers, answers, strict=True) if knows]

    def is_from_peer(self, request: web.Request) -> bool:
        if headers.PEER_SIGNATURE not in request.headers:
            return False
        if not is_same(request.headers[headers.PEER_SIGNATURE], self._own_signature):
            raise _not_a_peer()
        return True

    async def add_router_id(self, request: web.Request, response: web.StreamResponse) -> None:
        """A relayed answer has its owner's id already."""
        response.headers.setdefault(headers.ROUTER, self.own_id)

    async def answer_question(self, request: web.Request) -> web.Response:
        asked = await request.clone(client_max_size=_MAX_QUESTION_BYTES).read()
        if not is_same(request.headers.get(headers.PEER_SIGNATURE, ""), self.signer.sign("question", asked)):
            raise _not_a_peer()
        question = msgspec.msgpack.decode(asked, type=Question)
        content = encode(self._report_for(question))
        signed = {headers.PEER_SIGNATURE: self.signer.sign("report", question.nonce + content)}
        return web.Response(body=content, content_type="application/msgpack", headers=signed)

    async def start(self, lists: AsyncIterator[Collection[str]]) -> None:
        """`lists` gives every router's URL, at first and whenever they change. This router must be listening."""
        self._tasks = [asyncio.create_task(self._follow_lists(lists)), asyncio.create_task(self._warn_if_unlisted())]
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * SILENCE_S):
                await self.has_caught_up.wait()
        self.has_caught_up.set()
        log.info("this is the router %s, and %d other(s) are up", self.own_id, len(self.peers()))

    async def close(self) -> None:
        tasks = [*self._tasks, *self._followers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def linger(self) -> None:
        """Waits until the peers have read of this router's last turns."""
        if self.peers():
            await asyncio.sleep(3 * EXCHANGE_S)

    def _report_for(self, question: Question) -> Report:
        if question.router_id != self.own_id:
            # The asker has yet to learn our id, or means a router that had this address before.
            return Report(router_id=self.own_id)
        if question.response_id is not None:
            return Report(router_id=self.own_id, knows_response=self._stored_responses.knows(question.response_id))
        return self.sharing.report(question, self.own_id, self.takes_turns)

    async def _follow_lists(self, lists: AsyncIterator[Collection[str]]) -> None:
        async for listed in lists:
            if len(listed) > MAX_ROUTERS:
                log.warning("%d routers are listed, and only the first %d count", len(listed), MAX_ROUTERS)
            urls = sorted(listed)[:MAX_ROUTERS]
            for url in self.links.keys() - urls:
                self._remove(self.links.pop(url))
            for url in set(urls) - self.links.keys():
                link = PeerLink(url, self._http, self.signer)
                self.links[url] = link
                self._unasked.add(link)
                self._followers[link] = asyncio.create_task(self._follow(link))
            self._has_list = True
            self._check_caught_up()

    def _remove(self, link: PeerLink) -> None:
        self._followers.pop(link).cancel()
        self._unasked.discard(link)
        link.give_up_relays(even_begun=False)
        self._take_loads()

    async def _follow(self, link: PeerLink) -> None:
        """Reads a listed router's reports, unless it turns out to be this one."""
        while link.router_id != self.own_id:
            try:
                report = await link.read_report()
                self.sharing.take_news(report)
                if report.has_more:
                    continue
            except NoReport as error:
                link.set_trouble(str(error))
                silent_s = time.monotonic() - link.heard_s
                if silent_s >= SILENCE_S:
                    link.give_up_relays(even_begun=silent_s >= self._give_up_s)
            except Exception:
                # Its last report would otherwise stand for ever.
                log.exception("a report from %s could not be taken in", link.url)
            self._take_loads()
            self._unasked.discard(link)
            self._check_caught_up()
            await asyncio.sleep(EXCHANGE_S)

    def _check_caught_up(self) -> None:
        if self._has_list and not self._unasked:
            self.has_caught_up.set()

    def _take_loads(self) -> None:
        self.sharing.take_loads([link.report for link in self.peers().values() if link.report])

    async def _warn_if_unlisted(self) -> None:
        await asyncio.sleep(_UNLISTED_S)
        if not self.is_listed:
            log.warning("this router is not among the listed ones, so it serves turns only when none of them is up")


def _not_a_peer() -> ApiError:
    return ApiError(f"{headers.PEER_SIGNATURE} is missing or wrong: it is for routers alone", status=403)
