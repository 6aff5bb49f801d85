"""Moving KV between workers: a planner, a protocol and transports. Private: `warmturn.connector` is its public face."""
