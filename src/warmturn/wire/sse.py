"""Server-sent events, as far as completion streams use them."""

import msgspec

CONTENT_TYPE = "text/event-stream"
# An event may echo the ids of the longest prompt.
MAX_EVENT_BYTES = 128 * 2**20
DATA = b"data:"
JSON_EVENT = b"data: {"
DONE = b"[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"


def encode_event(payload: object) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


class EventSplitter:
    """Turns a stream's bytes, however they are cut, into the payload of each `data:` line."""

    def __init__(self) -> None:
        self._unfinished_line: list[bytes] = []
        self._unfinished_bytes = 0

    def feed(self, received: bytes) -> list[bytes]:
        self._unfinished_line.append(received)
        if b"\n" not in received:
            self._unfinished_bytes += len(received)
            if self._unfinished_bytes > MAX_EVENT_BYTES:
                raise ValueError(f"an event is over the limit of {MAX_EVENT_BYTES >> 20} MiB")
            return []
        *lines, rest = b"".join(self._unfinished_line).split(b"\n")
        self._unfinished_line = [rest]
        self._unfinished_bytes = len(rest)
        return [line.removeprefix(DATA).strip() for line in lines if line.startswith(DATA)]
