"""The id by which a request is known in its answer and in the log."""

import random
import re
from contextvars import ContextVar

from aiohttp import web

from warmturn.wire.headers import REQUEST_ID

# Of the request that this task serves.
current_request_id: ContextVar[str] = ContextVar("request_id", default="")

_VALID_ID = re.compile(r"[\w.:=+/@-]{1,128}", re.ASCII)


def assign_request_id(request: web.Request) -> None:
    given = request.headers.get(REQUEST_ID, "")
    # It grants nothing, so it need not be secret.
    current_request_id.set(given if _VALID_ID.fullmatch(given) else f"{random.getrandbits(128):032x}")


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if request_id := current_request_id.get():
        response.headers[REQUEST_ID] = request_id
