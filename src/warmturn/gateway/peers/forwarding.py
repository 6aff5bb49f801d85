"""Sending a turn on to the router that owns its session, and relaying the answer."""

from collections import Counter

from aiohttp import web

from warmturn.gateway.bodies import RequestBody
from warmturn.gateway.http_client import BrokenReply, HttpClient, NoConnection, Reply
from warmturn.gateway.limits import RequestPlace
from warmturn.gateway.model_pools import ModelPools
from warmturn.gateway.parsing import RequestParser
from warmturn.gateway.peers.group import RouterGroup
from warmturn.gateway.peers.link import PeerLink
from warmturn.gateway.request_ids import current_request_id
from warmturn.gateway.stored_responses import MAX_RESPONSE_ID_LENGTH
from warmturn.gateway.streaming import ClientAnswer
from warmturn.wire import headers, sse
from warmturn.wire.apis import APIS
from warmturn.wire.bodies import text_in
from warmturn.wire.errors import ApiError

# They are of one connection, or of a body that has since been decoded.
_NOT_PASSED = frozenset(
    {"host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
    | {"content-length", "content-encoding", "accept-encoding", "proxy-authorization", "proxy-connection"}
)


class Forwarder:
    def __init__(self, group: RouterGroup, pools: ModelPools, parser: RequestParser, client: HttpClient) -> None:
        self.group = group
        self.outcomes = Counter(relayed=0, failed=0)
        self._pools = pools
        self._parser = parser
        self._client = client

    async def forward(self, request: web.Request, body: RequestBody, place: RequestPlace) -> web.StreamResponse | None:
        """None if this router is to serve it. One that a peer has sent is never sent on."""
        await self.group.has_caught_up.wait()
        if self.group.is_from_peer(request):
            if request_id := request.headers.get(headers.PEER_REQUEST_ID):
                current_request_id.set(request_id)
            return None
        owners = await self._owners(request, body)
        owners = await self._with_its_model(owners, body)
        if not owners:
            return None
        place.step_aside()
        for link in owners:
            try:
                if (response := await self._relay(link, request, body)) is not None:
                    return response
            except BrokenReply as error:
                self.outcomes["failed"] += 1
                if isinstance(error, NoConnection):
                    link.set_trouble(str(error))
            if body.is_released:
                raise ApiError("The router that had this request has stopped; send it again", status=503)
        await place.step_back()
        return None

    async def _owners(self, request: web.Request, body: RequestBody) -> list[PeerLink]:
        """The routers to offer the turn to, in order. Empty if this one is its owner."""
        if not self.group.peers():
            return []
        if family := headers.named_family(request.headers):
            return self.group.owners_before_us(family.encode(errors="surrogateescape"))
        await self._parser.split(body)
        if response_id := text_in(body.fields, "previous_response_id"):
            return await self.group.peers_with_response(response_id[:MAX_RESPONSE_ID_LENGTH])
        return self.group.owners_before_us(await self._parser.opening_key(APIS[request.path], body))

    async def _with_its_model(self, owners: list[PeerLink], body: RequestBody) -> list[PeerLink]:
        """Leaves out the owners that have no worker for the turn's model, if this router has one."""
        own_models = self._pools.servable()
        if all(link.report and own_models <= link.report.models for link in owners):
            return owners
        await self._parser.split(body)
        asked = text_in(body.fields, "model") or ""
        pool = self._pools.named(asked) or self._pools.named(self._pools.alias_target(asked) or "")
        if pool is None or pool.name not in own_models:
            return owners
        return [link for link in owners if link.report and pool.name in link.report.models]

    async def _relay(self, link: PeerLink, request: web.Request, body: RequestBody) -> web.StreamResponse | None:
        """None if the peer takes no turns after all. Raises `BrokenReply` only before the answer begins."""
        if link.report is None:
            return None
        router_id = link.report.router_id
        answer = ClientAnswer(request, APIS[request.path], {}, hides_usage=False)
        request_headers = _passed_headers(request) | {
            headers.PEER_SIGNATURE: self.group.signer.sign("turn", router_id.encode()),
            headers.PEER_REQUEST_ID: current_request_id.get(),
        }
        content = body.encoded()
        sent: list[Reply] = []

        def note_sent(reply: Reply) -> None:
            sent.append(reply)
            link.relays[reply] = False

        # The owner's gate may hold it for minutes.
        body.release_when_needed([content], lambda: bool(sent) and sent[-1].is_sent)
        try:
            with await self._client.post(link.url, request.path, request_headers, content, note_sent) as reply:
                has_restarted = reply.passed_headers.get(headers.ROUTER) != router_id
                if has_restarted or headers.DRAINING in reply.passed_headers:
                    return None
                return await self._pass_on(link, reply, answer, body)
        except BrokenReply as error:
            if answer.stream is None:
                raise
            self.outcomes["failed"] += 1
            failure = ApiError(f"The router {router_id} failed: {error}", status=502)
        finally:
            body.cancel_early_release()
            for each in sent:
                link.relays.pop(each, None)
        return await answer.end_with(failure)

    async def _pass_on(
        self, link: PeerLink, reply: Reply, answer: ClientAnswer, body: RequestBody
    ) -> web.StreamResponse:
        if reply.status != 200 or reply.content_type != sse.CONTENT_TYPE:
            whole = answer.whole(reply, await reply.read())
            self.outcomes["relayed"] += 1
            return whole
        first = await answer.until_first_token(reply, on_generating=lambda: None)
        self.outcomes["relayed"] += 1
        link.relays[reply] = True
        body.release()
        return await answer.pass_on(first, reply)


def _passed_headers(request: web.Request) -> dict[str, str]:
    """The client's key among them, from which the owner knows its team."""
    passed = {}
    for name in {name.lower() for name in request.headers} - _NOT_PASSED:
        value = request.headers[name]
        passed[name] = value if value.isprintable() else headers.header_safe(value)
    return passed
