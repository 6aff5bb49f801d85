"""What a dialect is: how one engine describes itself, and how a turn's legs are spelt for it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
from yarl import URL

from warmturn.common.errors import UsageError
from warmturn.common.network import url_of
from warmturn.gateway.bodies import RequestBody
from warmturn.routing.model import Role, Route, WorkerSpec
from warmturn.wire.apis import GENERATE, Api
from warmturn.wire.bodies import Buffers, Fields, decode_or_none, fields_within, split_fields
from warmturn.wire.errors import ApiError
from warmturn.wire.info import KvEventSource, ModelCard
from warmturn.wire.kv import Admission, SessionTurn, Taken

PARAMS_FIELD = "kv_transfer_params"
# For an engine that does not say. Too large costs memory, and too small costs hits and closes the gate early.
USUAL_CAPACITY_TOKENS = 2**20

_PAUSE_PER_WAITING_REQUEST_MS = 100
# What would make a one-token leg an error, or its reply large.
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "min_new_tokens")
# With `request_id`, under which it would store a second response.
_ANSWER_FIELDS = ("stream", "stream_options", "return_token_ids", "request_id", *_LENGTH_FIELDS)

# The body at a URL, or None where it answers with an error.
Fetch = Callable[[str], Awaitable[bytes | None]]


class Unreachable(UsageError):
    """The server may yet come up."""


class Unavailable(Unreachable):
    """The server itself says that it cannot serve."""


class Asleep(Unavailable):
    pass


@dataclass(frozen=True)
class ServerAddress:
    """A server as the user named it."""

    role: Role
    url: str
    bootstrap_port: int | None = None
    # Where vLLM serves its host tier to peers.
    host_tier_port: int | None = None
    # Its model, where that is known before it answers.
    model: str | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class RemoteWorker:
    """One worker: a server, or one of its data-parallel ranks."""

    spec: WorkerSpec
    url: str
    card: ModelCard
    # The model's other names, and its adapters.
    other_cards: tuple[ModelCard, ...] = ()
    dialect: "Dialect"
    # None where the server has only one.
    rank: int | None = None
    bootstrap_url: str | None = None
    engine_id: str | None = None
    events: KvEventSource | None = None
    # All that its server had computed when it was last asked, where the engine says.
    counted_tokens: int | None = None

    @property
    def names(self) -> frozenset[str]:
        return frozenset(card.id for card in (self.card, *self.other_cards))

    @property
    def flush_count(self) -> int:
        return self.card.warmturn_last_flush.number if self.card.warmturn_last_flush else 0


class Legs(msgspec.Struct, frozen=True, kw_only=True):
    """One attempt at a turn. Fields that no leg has to change keep their bytes."""

    route: Route
    api: Api
    body: RequestBody
    passed_headers: dict[str, str]
    is_streamed: bool
    worker: RemoteWorker
    prefill_worker: RemoteWorker | None
    source: RemoteWorker | None
    # Empty for a turn that moves nothing.
    transfer_id: str
    # Where each sample of a request has a hand-off of its own, which one this is.
    sample: int | None = None


@dataclass(frozen=True)
class WorkerCall:
    worker: RemoteWorker
    path: str
    body: Buffers


class Dialect(ABC):
    """A hand-off is spelt in the dialect of its prefill worker."""

    # Both legs go at once, and not the second with the first's reply.
    is_concurrent = False
    # The answering worker reports what it was handed as cache hits.
    counts_transfers_as_hits = False
    # It may fail a request whose KV it cannot read from a peer, with an error that does not say so.
    fails_with_its_lender = False
    # It leaves Claude Code's billing line in the prompt.
    shows_billing_line = False
    # It answers whatever `model` a request names.
    takes_any_model_name = False
    # It follows `cache_salt` on `/v1/embeddings` too.
    salts_embeddings = True
    flush_path = "/reset_prefix_cache"

    @abstractmethod
    async def describe(
        self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch
    ) -> list[RemoteWorker]: ...

    @abstractmethod
    async def admission(self, worker: RemoteWorker, conversation: str, tokens: int, fetch: Fetch) -> Admission | None:
        """How a worker stands for this turn. None if it does not say."""

    async def resident_sessions(self, worker: RemoteWorker, fetch: Fetch) -> dict[str, int]:
        """Tokens by session, where the engine can be asked."""
        return {}

    def take(self, worker: RemoteWorker, source: RemoteWorker, conversation: SessionTurn) -> WorkerCall:
        """The call that has `worker` fetch a conversation from `source`. Only for an engine that `takes`."""
        raise NotImplementedError

    def taken_in(self, reply: bytes) -> Taken | None:
        """None if the worker has ignored that call."""
        return decode_or_none(reply, Taken)

    def direct_body(self, legs: Legs) -> Buffers:
        return legs.body.encoded()

    def handoffs(self, legs: Legs) -> list[Legs]:
        """The hand-offs that the turn needs. Only a dialect that `is_concurrent` may return several."""
        return [legs]

    @abstractmethod
    def prefill_body(self, legs: Legs) -> Buffers: ...

    @abstractmethod
    def handoff_body(self, legs: Legs, prefill_reply: bytes) -> Buffers:
        """The answering leg. With concurrent legs there is no reply yet."""

    @abstractmethod
    def release(self, legs: Legs, unused_reply: bytes | None, other_reader: RemoteWorker | None) -> WorkerCall | None:
        """The call that frees a failed turn's blocks on its prefill worker.

        `unused_reply` is that worker's reply, if its ticket reached nobody.
        """


def one_token(legs: Legs) -> dict[str, object]:
    """The request's body for a leg that only prefills: not streamed, and with one token of output."""
    body = without(legs.body.fields, _ANSWER_FIELDS)
    limit = {legs.api.length_field: 1}
    if legs.api is not GENERATE:
        return body | limit
    given = fields_within(legs.body.fields, "sampling_params")
    return body | {"sampling_params": without(given, _LENGTH_FIELDS) | limit}


def without(fields: Fields | dict[str, object], names: tuple[str, ...]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in names}


def ticket_in(prefill_reply: bytes) -> msgspec.Raw:
    """The reply's `kv_transfer_params`. Without them the answering worker would quietly prefill again."""
    try:
        ticket = split_fields(prefill_reply)[PARAMS_FIELD]
    except (ApiError, KeyError):
        ticket = msgspec.Raw(b"null")
    if ticket == msgspec.Raw(b"null"):
        raise ApiError(f"its reply has no {PARAMS_FIELD}, so it has no connector or needs --bootstrap-port", status=502)
    return ticket


def admission_from_load(tokens: int, available_tokens: int, waiting_requests: int, transfers: int) -> Admission:
    """For an engine that tells only its load, and so recommends no pause itself."""
    has_room = not waiting_requests and tokens <= available_tokens
    pause_ms = 0 if has_room else _PAUSE_PER_WAITING_REQUEST_MS * max(1, waiting_requests)
    return Admission(has_room, available_tokens, None, transfers, pause_ms)


def event_source(server_url: str, port: int, replay_port: int | None, topic: str) -> KvEventSource:
    """The endpoints are on the server's own host, since the address that it has bound may be a wildcard."""
    host = URL(server_url).host or ""
    replay_endpoint = url_of(host, replay_port, "tcp") if replay_port else None
    return KvEventSource(url_of(host, port, "tcp"), replay_endpoint, topic)


def port_in(endpoint: str | None) -> int | None:
    """The port of a ZeroMQ endpoint, if that is on TCP."""
    if not (endpoint and endpoint.startswith("tcp://")):
        return None
    port = endpoint.rpartition(":")[2]
    return int(port) if port.isdecimal() else None


def rank_name(name: str, rank: int, rank_count: int) -> str:
    return f"{name}.{rank}" if rank_count > 1 else name
