"""The HTTP headers that we read and write."""

from collections.abc import Mapping

import xxhash

# Client to router, in order of preference. The first is also how the router names a session to a worker.
SESSION_ID = "x-session-id"
ROUTING_KEY = "x-smg-routing-key"
_THREAD_ID = "thread-id"
_THREADS_SESSION_ID = "session-id"
SESSION_HEADERS = (
    SESSION_ID,
    ROUTING_KEY,
    "x-claude-code-session-id",
    # Codex, whose sub-agents are threads of one session.
    _THREAD_ID,
    _THREADS_SESSION_ID,
    "session_id",
    "x-dynamo-session-id",
    "x-session-affinity",
)
# A sub-agent shares its parent's session, and has a history of its own.
AGENT_ID = "x-claude-code-agent-id"
# The sub-agent that started this one.
_PARENT_AGENT_ID = "x-claude-code-parent-agent-id"
_PARENT_THREAD_ID = "x-codex-parent-thread-id"
# The index of the worker that is to answer, for a client that runs the policy itself.
TARGET_WORKER = "x-smg-target-worker"
# `true` for a session that will have no other turn, and so is not worth seeding.
ONLY_TURN = "x-warmturn-only-turn"
# The session that started this one, for a sub-agent with a session of its own.
PARENT_SESSION = "x-parent-session-id"
# `true` for a request that is to be refused at once where it would have to wait at the gate.
NO_WAIT = "x-warmturn-no-wait"

# Both ways. The router makes one where the client has none.
REQUEST_ID = "x-request-id"

# Router to worker.
TURN = "x-warmturn-turn"
RANK = "x-data-parallel-rank"

# Router to router. The first proves the admin key, and the last marks a refusal that another router need not share.
PEER_SIGNATURE = "x-warmturn-peer-signature"
PEER_REQUEST_ID = "x-warmturn-peer-request-id"
DRAINING = "x-warmturn-draining"

# Router to client.
OWN_PREFIX = "x-warmturn-"
# Among several routers, the id of the one that served the request.
ROUTER = "x-warmturn-router"
ROUTE = "x-warmturn-route"
REASON = "x-warmturn-reason"
WORKER = "x-warmturn-worker"
PREFILL_WORKER = "x-warmturn-prefill-worker"
SOURCE_WORKER = "x-warmturn-source-worker"
PAUSE_MS = "x-warmturn-pause-ms"
# For how long the gate held the request, whether it was then answered or refused.
WAITED_MS = "x-warmturn-waited-ms"

_LONGEST_SAFE_VALUE = 256


def named_session(headers: Mapping[str, str]) -> str | None:
    """A sub-agent of Claude Code is a session of its own, as `session/agent`."""
    session = _given_session(headers)
    if session and (agent := headers.get(AGENT_ID)):
        return f"{session}/{agent}"
    return session


def named_parent(headers: Mapping[str, str]) -> str | None:
    """For a sub-agent: what `named_session` gives for the agent that started it."""
    if headers.get(AGENT_ID) and (session := _given_session(headers)):
        parent_agent = headers.get(_PARENT_AGENT_ID)
        return f"{session}/{parent_agent}" if parent_agent else session
    return headers.get(PARENT_SESSION) or headers.get(_PARENT_THREAD_ID) or None


def named_family(headers: Mapping[str, str]) -> str | None:
    """A name that an agent and its sub-agents share, so that one router serves them all."""
    session = _given_session(headers)
    if session and session == headers.get(_THREAD_ID):
        return headers.get(_THREADS_SESSION_ID) or headers.get(_PARENT_THREAD_ID) or session
    return headers.get(PARENT_SESSION) or session


def says_true(headers: Mapping[str, str], name: str) -> bool:
    return headers.get(name, "").lower() == "true"


def waited(waited_s: float) -> dict[str, str]:
    return {WAITED_MS: str(round(1000 * waited_s))}


def header_safe(value: str) -> str:
    """The value itself, or its digest if it is too long or odd to travel on in a header."""
    if len(value) <= _LONGEST_SAFE_VALUE and value.isascii() and value.isprintable():
        return value
    return xxhash.xxh3_128_hexdigest(value.encode(errors="surrogateescape"))


def _given_session(headers: Mapping[str, str]) -> str | None:
    return next((value for name in SESSION_HEADERS if (value := headers.get(name))), None)
