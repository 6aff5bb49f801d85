"""Names of the HTTP headers that we read and write."""

# Client to router, in order of preference. The first is also how the router names a session to a worker.
SESSION_ID = "x-session-id"
ROUTING_KEY = "x-smg-routing-key"
SESSION_HEADERS = (SESSION_ID, ROUTING_KEY, "x-session-affinity")

# Router to worker.
TURN = "x-warmturn-turn"

# Router to client.
ROUTE = "x-warmturn-route"
REASON = "x-warmturn-reason"
WORKER = "x-warmturn-worker"
PREFILL_WORKER = "x-warmturn-prefill-worker"
SOURCE_WORKER = "x-warmturn-source-worker"
