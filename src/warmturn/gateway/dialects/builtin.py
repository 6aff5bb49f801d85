"""The built-in worker's dialect: vLLM's relayed hand-off, with pull and drop in the same field."""

import uuid
from dataclasses import dataclass, field

import msgspec

from warmturn.routing.model import Route
from warmturn.wire import headers
from warmturn.wire.bodies import Fields, split_fields
from warmturn.wire.errors import ApiError
from warmturn.wire.kv import HoldName, KvTransferParams

PARAMS_FIELD = "kv_transfer_params"
RELEASE_PATH = "/kv/release"

_STREAM_FIELDS = ("stream", "stream_options")
# What would make the prefill leg's reply large, or its one token an error.
_ANSWER_FIELDS = ("max_completion_tokens", "min_tokens", "min_new_tokens", "return_token_ids")


@dataclass(frozen=True)
class Legs:
    """The bodies of one turn's requests. Fields that no leg has to change keep their bytes."""

    route: Route
    path: str
    fields: Fields
    source_url: str | None
    hold_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def headers(self) -> dict[str, str]:
        session_id = self.route.session_id
        named = {headers.SESSION_ID: session_id, headers.TURN: str(self.route.turn)} if session_id else {}
        return named | {"Content-Type": "application/json"}

    def prefill_body(self) -> bytes:
        params = msgspec.structs.replace(self._pull(), do_remote_decode=True, transfer_id=self.hold_id)
        body = _without(self.fields, _STREAM_FIELDS + _ANSWER_FIELDS) | {PARAMS_FIELD: params}
        if self.path == "/generate":
            sampling = bytes(self.fields.get("sampling_params", b"null"))
            given = {} if sampling == b"null" else split_fields(sampling)
            return msgspec.json.encode(
                body | {"sampling_params": _without(given, _ANSWER_FIELDS) | {"max_new_tokens": 1}}
            )
        return msgspec.json.encode(body | {"max_tokens": 1})

    def answer_body(self, prefill_reply: bytes | None) -> bytes:
        if prefill_reply is not None:
            return msgspec.json.encode(self.fields | {PARAMS_FIELD: _ticket_in(prefill_reply)})
        return msgspec.json.encode(self.fields | {PARAMS_FIELD: self._pull()} if self.source_url else self.fields)

    def release_body(self) -> bytes:
        return msgspec.json.encode(HoldName(self.hold_id))

    def _pull(self) -> KvTransferParams:
        return KvTransferParams(remote_bootstrap_addr=self.source_url, drop_source=self.route.drop_source)


def _without(fields: Fields, names: tuple[str, ...]) -> dict[str, object]:
    return {name: raw for name, raw in fields.items() if name not in names}


def _ticket_in(prefill_reply: bytes) -> msgspec.Raw:
    try:
        return split_fields(prefill_reply)[PARAMS_FIELD]
    except (ApiError, KeyError) as error:
        raise ApiError(f"The prefill worker's reply has no {PARAMS_FIELD}", status=502) from error
