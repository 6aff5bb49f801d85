"""What a dialect is: how one engine describes itself, and how a turn's legs are spelt for it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from warmturn.gateway.apis import GENERATE, Api
from warmturn.routing.model import Role, Route, WorkerSpec
from warmturn.wire.bodies import Fields, split_fields
from warmturn.wire.errors import ApiError
from warmturn.wire.info import ModelCard

PARAMS_FIELD = "kv_transfer_params"
# They name hosts for workers to contact, or choose a rank, so only the router may write them.
ROUTER_FIELDS = frozenset(
    {PARAMS_FIELD, "ec_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"}
    | {"routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank"}
)
# For an engine that does not say. Too large costs the router memory, and too small costs it hits.
USUAL_CAPACITY_TOKENS = 2**20

# What would make a one-token leg an error, or its reply large.
_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "min_new_tokens")
_ANSWER_FIELDS = ("stream", "stream_options", "return_token_ids", *_LENGTH_FIELDS)

# The body at a URL, or None where it answers with an error.
Fetch = Callable[[str], Awaitable[bytes | None]]


@dataclass(frozen=True)
class Address:
    """A server as the user named it."""

    role: Role
    url: str
    bootstrap_port: int | None = None


@dataclass(frozen=True, kw_only=True)
class Upstream:
    """One worker: a server, or one of its data-parallel ranks."""

    spec: WorkerSpec
    url: str
    card: ModelCard
    dialect: "Dialect"
    # None where the server has only one.
    rank: int | None = None
    bootstrap_url: str | None = None
    engine_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Legs:
    """One attempt at a turn. Fields that no leg has to change keep their bytes."""

    route: Route
    api: Api
    content: bytes
    fields: Fields
    worker: Upstream
    prefiller: Upstream | None
    source: Upstream | None
    transfer_id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Call:
    worker: Upstream
    path: str
    body: bytes


class Dialect(ABC):
    """A hand-off is spelt in the dialect of its prefill worker."""

    # Both legs go at once, and not the second with the first's reply.
    is_concurrent = False
    # The answering worker reports what it was handed as cache hits.
    counts_transfers_as_hits = False
    # A hand-off names the prefill worker's engine, so it is asked for at every health check.
    changes_at_restart = False

    @abstractmethod
    async def describe(self, name: str, address: Address, card: ModelCard, fetch: Fetch) -> list[Upstream]: ...

    def can_hand_off(self, fields: Fields) -> bool:
        return True

    def direct_body(self, legs: Legs) -> bytes:
        return legs.content

    @abstractmethod
    def prefill_body(self, legs: Legs) -> bytes: ...

    @abstractmethod
    def handoff_body(self, legs: Legs, prefill_reply: bytes) -> bytes:
        """The answering leg. With concurrent legs there is no reply yet."""

    @abstractmethod
    def release(self, legs: Legs, unused_reply: bytes | None, other_reader: Upstream | None) -> Call | None:
        """What frees the hold of a turn that never began. The reply is given only if its ticket reached nobody."""


def one_token(legs: Legs) -> dict[str, object]:
    body, limit = without(legs.fields, _ANSWER_FIELDS), {legs.api.length_field: 1}
    if legs.api is not GENERATE:
        return body | limit
    sampling = bytes(legs.fields.get("sampling_params", b"null"))
    given = {} if sampling == b"null" else split_fields(sampling)
    return body | {"sampling_params": without(given, _LENGTH_FIELDS) | limit}


def without(fields: Fields | dict[str, object], names: tuple[str, ...]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in names}


def ticket_in(prefill_reply: bytes) -> msgspec.Raw:
    """Without one the answering worker would quietly compute the prompt again."""
    try:
        ticket = split_fields(prefill_reply)[PARAMS_FIELD]
    except (ApiError, KeyError):
        ticket = msgspec.Raw(b"null")
    if ticket == msgspec.Raw(b"null"):
        raise ApiError(f"its reply has no {PARAMS_FIELD}, so it has no connector or needs --bootstrap-port", status=502)
    return ticket


def rank_name(name: str, rank: int, rank_count: int) -> str:
    return f"{name}.{rank}" if rank_count > 1 else name
